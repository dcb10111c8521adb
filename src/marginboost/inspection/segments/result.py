"""`WeakSegment`, and the sequence of them that a search returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy.special import logit

from marginboost.inspection.segments.binning import Condition
from marginboost.sources.batches import Batch
from marginboost.sources.factory import open_source
from marginboost.sources.schema import Schema
from marginboost.sources.table import Table, as_table
from marginboost.utils.arrays import Bools
from marginboost.utils.formatting import format_count, format_p_value, format_percent
from marginboost.utils.text_table import Grid, Printable, TextTable


@dataclass(frozen=True)
class WeakSegment:
    """Rows whose outcomes differ significantly from the model's probabilities.

    The event is the second of two classes. With more, it is that the prediction is right.

    Attributes
    ----------
    rule : str
        The conditions that select the rows, as text. It omits the values of an identifier that
        the model does not use.
    n_rows : int
        The number of rows.
    share : float
        Their fraction of the sample's weight.
    observed : float
        The event's rate among them.
    predicted : float
        The model's own mean probability among them.
    expected : float
        The same, after the model's overall miscalibration is removed.
    p_value : float
        From rows that were not used to find the rule, corrected for the number of rules tried.
    size : float
        The typical change in log-odds that would calibrate the segment. It can be large where the
        rates agree, if the model ranks these rows badly.
    slope : float
        The calibration slope in the segment, relative to 1 for the whole sample.
    """

    rule: str
    n_rows: int
    share: float
    observed: float
    expected: float
    p_value: float
    size: float
    slope: float
    conditions: tuple[Condition, ...] = field(default=(), repr=False)
    schema: Schema | None = field(default=None, repr=False)
    predicted: float | None = None  # None in pickles up to version 0.3.

    def mask(self, X: Any) -> Bools:
        """Return which rows of `X` satisfy the rule.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix, path, DataFile or Dask collection
            With the columns that the rule names.

        Returns
        -------
        ndarray of bool, of shape (n_samples,)
        """
        source = open_source(X, schema=self.schema, all_columns=True)
        masks = source.map_batches(partial(_compute_batch_mask, self.conditions), 1)
        return np.concatenate(list(masks))

    def describe(self) -> str:
        """Describe the miscalibration, as the final clause of a sentence."""
        predicted = self.expected if self.predicted is None else self.predicted
        percentages = map(format_percent, (self.observed, predicted))
        rates = "the rate is {} where the model predicts {}".format(*percentages)
        if abs(self.observed - predicted) < abs(self.observed - self.expected) / 2 or (
            (self.observed > predicted) != (self.observed > self.expected)
        ):
            rates += f", but its error on the other rows implies {format_percent(self.expected)}"
        observed, expected = logit(np.clip([self.observed, self.expected], 1e-9, 1 - 1e-9))
        if abs(observed - expected) >= self.size / 2:
            return rates
        comparison = "worse" if self.slope < 1 else "better"
        return f"the scores tell outcomes apart {comparison} than elsewhere, and {rates}"


@dataclass(frozen=True, eq=False, repr=False)
class WeakSegments(Printable, Sequence[WeakSegment]):
    """The result of `weak_segments`: a sequence, worst first. It is empty if there are none.

    Attributes
    ----------
    n_rows : int
        The number of rows used.
    n_rows_given : int
        The number of rows passed. If it is larger, the rows used were drawn at random.
    """

    segments: tuple[WeakSegment, ...]
    event: str
    n_rows: int
    n_rows_given: int

    def __len__(self) -> int:
        return len(self.segments)

    def __getitem__(self, index: Any) -> Any:
        return self.segments[index]

    def to_frame(self) -> Any:
        """Return the segments' attributes.

        Returns
        -------
        pandas.DataFrame
            With a row for each segment.
        """
        import pandas as pd

        rows = [[getattr(segment, name) for name in FIELDS] for segment in self]
        return pd.DataFrame(rows, columns=FIELDS)

    def build_table(self) -> TextTable:
        rows = format_count(self.n_rows, "row")
        if self.n_rows < self.n_rows_given:
            rows += f" drawn at random from {self.n_rows_given:,}"
        if not self:
            return TextTable(f"No weak segment was found in {rows}.", [])
        notes = [
            f"The rates are of {self.event}. Expected is what the model promises, once its overall "
            "miscalibration is taken out. Size is the typical change in log-odds that would put a "
            "segment right. Rules were sought on half of the rows and tested on the others."
            + " Predicted is the model's own figure."
            * (self[0].predicted is not None)
        ]
        title = f"{format_count(len(self), 'weak segment')} in {rows}, worst first"
        return TextTable(title, [build_segment_grid(self)], notes)


FIELDS = [
    "rule",
    "n_rows",
    "share",
    "observed",
    "expected",
    "size",
    "slope",
    "p_value",
    "predicted",
]


def build_segment_grid(segments: Sequence[WeakSegment], caption: str = "") -> Grid:
    """Tabulate each segment's rule, row count, rates, effect size and p-value."""
    has_predicted = segments[0].predicted is not None
    rate_names = ["observed", *["predicted"] * has_predicted, "expected"]
    rows = []
    for segment in segments:
        rates = (format_percent(getattr(segment, name)) for name in rate_names)
        p_value = format_p_value(segment.p_value)
        rows.append([segment.rule, f"{segment.n_rows:,}", *rates, f"{segment.size:.2f}", p_value])
    return Grid(["rule", "rows", *rate_names, "size", "p-value"], rows, caption)


def compute_rule_mask(conditions: Sequence[Condition], table: Table) -> Bools:
    masks = [condition.compute_mask(table) for condition in conditions]
    return np.asarray(np.logical_and.reduce(masks))


def _compute_batch_mask(conditions: Sequence[Condition], batch: Batch, _n_threads: int) -> Bools:
    return compute_rule_mask(conditions, as_table(batch.X))
