"""Generated monthly data for the tests of a review over time. The date column is `date`."""

import numpy as np
import pandas as pd
from review_data import make_data

MONTHS = [f"2024-{month:02}" for month in range(1, 13)]


def add_dates(frame, rows_per_month):
    """Assign consecutive blocks of rows to consecutive months, from January 2024."""
    month, position = np.divmod(np.arange(len(frame)), rows_per_month)
    dates = (np.datetime64("2024-01") + month).astype("M8[D]") + position * 28 // rows_per_month
    return frame.reset_index(drop=True).assign(date=dates.astype("M8[s]"))


def make_months(n_months=12, n_rows=400, start=0, **changes):
    """Return monthly rows. `make_data` gets `changes` from the 0-based month `start` on."""
    months = [
        make_data(100 + month, n_rows, **changes if month >= start else {})
        for month in range(n_months)
    ]
    return add_dates(pd.concat(months), n_rows)


def list_dated_causes(result):
    return [(cause.code, cause.start) for cause in result.causes]
