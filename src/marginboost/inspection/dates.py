"""Conversion of a column of dates to period numbers, and of those to names."""

from typing import Any

import numpy as np

from marginboost.sources.columns import read_categories, read_column
from marginboost.utils.arrays import Array, Ints
from marginboost.utils.errors import InputError, Parameter

FREQUENCIES = {"day": "D", "week": "W", "month": "M", "quarter": "Q", "year": "Y"}  # As in pandas.
_COMPACT_FORMATS = {4: "%Y", 6: "%Y%m", 8: "%Y%m%d"}  # By the number of digits.
_YEARS = range(1900, 2200)


def read_periods(values: Any, name: str, period: str) -> Ints:
    """Return each row's period as a number that increases with time."""
    import pandas as pd

    dates = _read_dates(values, name)
    if np.isnat(dates).any():
        raise InputError(Parameter("time"), f" needs a date in every row, but {name!r} lacks some.")
    days, inverse = np.unique(dates.astype("M8[D]"), return_inverse=True)
    return np.asarray(
        pd.PeriodIndex(pd.DatetimeIndex(days), freq=FREQUENCIES[period]).asi8[inverse]
    )


def format_period(number: int, period: str) -> str:
    import pandas as pd

    value = pd.Period(ordinal=number, freq=FREQUENCIES[period])
    return str(value.start_time.strftime("%G-W%V") if period == "week" else value)


def _read_dates(values: Any, name: str) -> Array:
    """Read dates, ISO 8601 text, or numbers such as 202403. A time zone's own date is kept."""
    import narwhals as nw
    import pandas as pd

    series = nw.from_native(values, series_only=True, pass_through=True)
    if getattr(series.dtype, "time_zone", None):
        values = series.dt.replace_time_zone(None).to_native()
    elif isinstance(getattr(values, "dtype", None), pd.PeriodDtype):
        values = values.dt.start_time
    column = read_column(values, name)
    if isinstance(column, np.ndarray) and column.dtype.kind == "M":
        return column
    encoded = read_categories(column, name)
    return encoded.recode([_parse_date(item, name) for item in encoded.categories], None, "M8[s]")


def _parse_date(value: Any, name: str) -> Any:
    import pandas as pd

    text = str(value).strip().removesuffix(".0")
    date_format = _COMPACT_FORMATS.get(len(text), "%Y") if text.isdecimal() else "ISO8601"
    date = pd.to_datetime(text, format=date_format, errors="coerce")
    if date is pd.NaT or date.year not in _YEARS:
        problem = f" needs dates, such as 2025-03-31 or 202503, but {name!r} holds {value!r}."
        raise InputError(Parameter("time"), problem)
    return date.tz_localize(None).to_datetime64()
