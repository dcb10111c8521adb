"""`trace` and `Trace`: a model's margins and losses on a sample, summarized for every round."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from types import MappingProxyType
from typing import Any

import numpy as np

from marginboost.ensemble.info import ModelInfo, resolve_round
from marginboost.sources.columns import Category
from marginboost.tracking.conventions import (
    DEFAULT_QUANTILES,
    Baseline,
    Conventions,
    ConventionsMixin,
    Role,
    Ties,
    find_class_index,
    zero_ties,
)
from marginboost.tracking.histogram import Histogram, build_histogram
from marginboost.tracking.metrics import (
    Series,
    compute_class_weighted_log_exp_loss,
    compute_class_weighted_loss,
    find_best_round,
    list_columns,
)
from marginboost.tracking.scales import (
    Scale,
    check_fragile_threshold,
    check_quantiles,
    find_traced_index,
    get_main_threshold,
    mirror_thresholds,
)
from marginboost.tracking.statistics import (
    Estimate,
    Outcomes,
    compute_variance_from_sums,
    compute_wilson_interval,
)
from marginboost.tracking.tables import trace_table
from marginboost.utils.arrays import Array, Floats, Ints, as_readonly, compute_effective_size
from marginboost.utils.errors import InputError, require_choice
from marginboost.utils.formatting import format_segment_name
from marginboost.utils.parallel import resolve_n_threads
from marginboost.utils.text_table import Printable, TextTable

_CRITERIA = ("log_loss", "auc", "cost", "error", "exp_loss", "tail", "fragile")


def trace(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    role: Role | None = None,
    name: str | None = None,
    thresholds: Iterable[float] | None = None,
    quantiles: Iterable[float] = DEFAULT_QUANTILES,
    sample_weight: Any = None,
    weights_are_counts: bool = False,
    ties: Ties = "error",
    scale: str | None = None,
    cutoff: float | str | None = None,
    by: Any = None,
    offset: Any = None,
    n_jobs: int | None = None,
) -> Trace:
    """Compute a model's margins and losses on a sample after every round.

    Where `X` has named columns, `y`, `sample_weight`, `by` and `offset` may each name one.

    Parameters
    ----------
    model : classifier, path, Votes or StagedScores
        A fitted model that `import_model` accepts.
    X : array-like, data frame, sparse matrix, path, DataFile or Dask collection
        The rows.
    y : array-like of shape (n_samples,) or str
        The true labels.
    role : {"train", "validation", "held-out"}, optional
        How the sample was used.
    name : str, optional
        The sample's name in tables and figures.
    thresholds : list of float, optional
        The margins at which to count tails and fragile rows. They may be negative. By default
        0.5 on the log-odds scale, and 0.1 on the others.
    quantiles : list of float, default (0.05, 0.5, 0.95)
        The levels of the exact quantiles. They require a second pass over the rows.
    sample_weight : array-like of shape (n_samples,) or str, optional
        In every metric, weight k is equivalent to k repeated rows.
    weights_are_counts : bool, default False
        Whether it also applies in intervals and tests. If not, they use the effective sample size.
    ties : {"error", "correct"}, default "error"
        Whether a margin of 0 is an error or correct.
    scale : {"normalized", "raw", "log-odds"}, optional
        The scale of thresholds, quantiles and histograms. By default log-odds for real-valued
        models such as gradient boosters, and normalized for models that vote.
    cutoff : float or "base-rate", optional
        For two classes, the probability of the second from which to measure margins.
        `"base-rate"` is that class's frequency in these rows, under the model's class weights.
    by : array-like of shape (n_samples,) or str, optional
        A segment for each row, or `"class"`. Each is also traced alone, in the same pass.
    offset : array-like or str, optional
        An initial score for each row, in the units of the model's library.
    n_jobs : int, optional
        The number of threads; all cores by default. Results do not depend on it.

    Returns
    -------
    Trace
        An array for each metric, with one value per round.

    Examples
    --------
    >>> import marginboost as mb
    >>> votes = [[1, 1, -1], [-1, 1, -1], [1, -1, -1], [1, 1, -1]]
    >>> mb.trace(mb.Votes([0.5, 0.7, 0.4]), votes, [1, -1, 1, -1]).error
    array([0.25, 0.75, 0.5 ])
    """
    from marginboost.tracking.engine.accumulator import read_outcomes
    from marginboost.tracking.engine.inputs import ModelOnSample
    from marginboost.tracking.engine.passes import TraceRequest, measure_span

    conventions = Conventions(ties, role, name, None, weights_are_counts)
    quantiles = check_quantiles(quantiles)
    n_threads = resolve_n_threads(n_jobs)
    sample = ModelOnSample(model, X, y, sample_weight, offset, cutoff, n_threads, by=by)
    conventions = replace(conventions, cutoff=sample.cutoff)
    scale = sample.resolve_scale(scale)
    thresholds = scale.resolve_thresholds(thresholds)
    deployed_round = sample.info.deployed_round
    request = TraceRequest(conventions, scale, thresholds, quantiles, n_threads, deployed_round)

    series_by_span: list[list[Series]] = []
    outcomes: dict[Category | None, Outcomes] = {}
    for span in sample.iter_spans():
        overall, segments = measure_span(span, request)
        series_by_span.append([group.series for group in (overall, *segments.values())])
        for key, (accumulator, _) in segments.items():
            if np.ndim(accumulator.outcome_sums):
                outcomes[key] = read_outcomes(accumulator.outcome_sums)
    names = [name, *(f"{conventions.label}: {format_segment_name(key)}" for key in segments)]
    groups = zip(names, (overall, *segments.values()), *series_by_span, strict=True)
    overall_trace, *segment_traces = (
        Trace(
            conventions=replace(conventions, name=group_name),
            model=sample.info,
            classes=span.model.classes,
            scale=scale,
            thresholds=thresholds,
            quantiles=quantiles,
            n_rows=accumulator.n_rows,
            weight=accumulator.weight,
            effective_size=compute_effective_size(accumulator.weight, accumulator.variance_weight),
            class_totals=as_readonly(accumulator.class_totals),
            series=_concatenate_series(series),
        )
        for group_name, (accumulator, _), *series in groups
    )
    column = by if isinstance(by, str) else getattr(by, "name", None)
    return replace(
        overall_trace,
        segment_column=column if isinstance(column, str) else sample.source.metadata.segment_column,
        segment_outcomes=outcomes,
        segments=dict(zip(segments, segment_traces, strict=True)),
    )


def _concatenate_series(parts: Iterable[Series]) -> Series:
    columns: Iterable[tuple[Array, ...]] = zip(*parts, strict=True)
    arrays = (np.concatenate(column) if column[1:] else column[0] for column in columns)
    return Series(*map(as_readonly, arrays))


@dataclass(frozen=True, eq=False, repr=False)
class Trace(ConventionsMixin, Printable):
    """The result of `trace`. Each metric is a read-only array with one value per round.

    Attributes
    ----------
    model : ModelInfo
        The type of the traced model, and its caveats.
    classes : tuple
        The model's labels. Of two, the second is the positive class.
    scale : {"normalized", "raw", "log-odds"}
        The scale of thresholds, margins, quantiles and histograms.
    n_rows : int
        The number of rows with nonzero weight.
    weight : float
        Their total weight; `n_rows` without `sample_weight`.
    effective_size : float
        The sample size for intervals and tests: Kish's, or `weight` if weights are counts.
    class_totals : ndarray of shape (n_classes,)
        The total weight of each class's rows.
    segment_column : str or None
        The column name of `by`, if it had one.
    segments : dict
        With `by`, a trace for each segment. The key None holds rows with no segment.
    """

    # Pickles store the fields in this order.
    conventions: Conventions
    model: ModelInfo
    classes: tuple[Category, ...]
    scale: Scale
    thresholds: tuple[float, ...]
    quantiles: tuple[float, ...]
    n_rows: int
    weight: float
    effective_size: float
    class_totals: Floats
    series: Series
    segment_column: str | None = None
    segment_outcomes: Mapping[Category | None, Outcomes] = field(default_factory=dict)
    segments: Mapping[Category | None, Trace] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "segments", MappingProxyType(dict(self.segments)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Trace, (*(getattr(self, item.name) for item in fields(self)[:-1]), {**self.segments})

    @property
    def n_rounds(self) -> int:
        """The number of rounds."""
        return len(self.series.sums)

    @property
    def deployed_round(self) -> int:
        """The round with which the model predicts, and the default of every `at_round`."""
        return self.model.deployed_round or self.n_rounds

    @property
    def rounds(self) -> Ints:
        """The round numbers, from 1 to `n_rounds`."""
        return as_readonly(np.arange(1, self.n_rounds + 1))

    @property
    def can_normalize(self) -> bool:
        """Whether the model has a total weight."""
        return not np.isnan(self.series.total_weight[0])

    @property
    def total_weight(self) -> Floats:
        """The normalizer: the sum of the rounds' weights so far."""
        if not self.can_normalize:
            raise InputError(
                "This trace has no total weight. Trace without per-row offsets, or pass "
                "total_weight to StagedScores."
            )
        return self.series.total_weight

    @property
    def error(self) -> Floats:
        """The fraction of margins at or below 0; below 0 with `ties="correct"`."""
        return self._to_fraction(self.count())

    def class_error(self, label: Category) -> Floats:
        """Return the error among the rows whose true class is `label`, or NaN if there are none.

        Returns
        -------
        ndarray of shape (n_rounds,)
        """
        index = find_class_index(label, self.classes)
        with np.errstate(invalid="ignore"):
            return as_readonly(self.series.by_class["errors"][:, index] / self.class_totals[index])

    @property
    def cost(self) -> Floats:
        """2 ((1 - p) FN + p FP) / n at the cutoff p. With no cutoff, it is the error."""
        if self.cutoff is None:
            return self.error
        return as_readonly(self.series.by_class["errors"] @ self._error_costs / self.weight)

    @property
    def has_log_loss(self) -> bool:
        """Whether the model predicts probabilities."""
        return self.model.has_probabilities

    @property
    def log_loss(self) -> Floats:
        """The log loss of the model's probabilities, as in scikit-learn. It ignores the cutoff."""
        if not self.has_log_loss:
            raise InputError(f"A log loss needs probabilities, and {self.model.kind} has none.")
        return as_readonly(self.series.by_class["log_loss"].sum(axis=1) / self.weight)

    @property
    def has_auc(self) -> bool:
        """Whether there are two classes."""
        return len(self.classes) == 2

    @property
    def auc(self) -> Floats:
        """The area under the ROC curve, within 0.001. It is NaN if the rows are of one class."""
        if not self.has_auc:
            raise InputError(f"The AUC needs two classes, but the model has {len(self.classes)}.")
        return self.series.auc

    @property
    def baseline(self) -> Baseline:
        """The error, cost and log loss of the best constant prediction on these rows."""
        return Baseline.from_class_totals(self.class_totals, self._error_costs)

    def fragile(self, threshold: float | None = None) -> Floats:
        """Return the fraction of margins in (-threshold, threshold], which a refit could flip.

        Parameters
        ----------
        threshold : float, optional
            A traced threshold. By default, the smallest non-negative one.

        Returns
        -------
        ndarray of shape (n_rounds,)
        """
        threshold = check_fragile_threshold(self._resolve_threshold(threshold))
        return self._to_fraction(np.maximum(self.count(threshold) - self.count(-threshold), 0))

    def tail(self, threshold: float | None = None) -> Floats:
        """Return the fraction of margins at or below a traced threshold or its negation.

        Parameters
        ----------
        threshold : float, optional
            A traced threshold. By default, the smallest non-negative one.

        Returns
        -------
        ndarray of shape (n_rounds,)
        """
        return self._to_fraction(self.count(self._resolve_threshold(threshold)))

    def near_boundary(self, threshold: float | None = None) -> Floats:
        """Return the fraction of rows that are in the tail but are not errors.

        Parameters
        ----------
        threshold : float, optional
            A traced threshold. By default, the smallest non-negative one.

        Returns
        -------
        ndarray of shape (n_rounds,)
        """
        return self._to_fraction(self.near_boundary_count(threshold))

    def near_boundary_count(self, threshold: float | None = None) -> Floats:
        """Return the number or weight of rows that are in the tail but are not errors."""
        in_tail = self.count(self._resolve_threshold(threshold))
        return as_readonly(np.maximum(in_tail - self.count(), 0))

    def count(self, threshold: float | None = None) -> Floats:
        """Return the number or weight of rows in a tail, or in error.

        Parameters
        ----------
        threshold : float, optional
            The tail's threshold. By default, errors are counted.

        Returns
        -------
        ndarray of shape (n_rounds,)
        """
        if threshold is None:
            return self.series.tail_weights[:, 0]
        candidates = mirror_thresholds(self.thresholds)
        index = find_traced_index(threshold, candidates, "thresholds", self.thresholds)
        return self.series.tail_weights[:, 1 + index]

    def interval(
        self, threshold: float | None = None, level: float = 0.95
    ) -> tuple[Floats, Floats]:
        """Return Wilson's interval in each round for a tail, or for the error.

        Parameters
        ----------
        threshold : float, optional
            The tail's threshold. By default, the interval is for the error.
        level : float, default 0.95
            The confidence level.

        Returns
        -------
        low, high : ndarray of shape (n_rounds,)
        """
        fraction = self._to_fraction(self.count(threshold))
        return compute_wilson_interval(fraction, self.effective_size, level)

    @property
    def log_exp_loss(self) -> Floats:
        """The log of `exp_loss`. It is finite even where the loss overflows or underflows."""
        min_margin = self.series.sums["min_margin"]
        return as_readonly(np.log(self._scaled_exp_loss / self.weight) - min_margin)

    @property
    def exp_loss(self) -> Floats:
        """The mean of exp(-raw margin). It bounds the error; the bound is vacuous from 1 up."""
        with np.errstate(over="ignore"):
            return as_readonly(np.exp(self.log_exp_loss))

    @property
    def error_loss_share(self) -> Floats:
        """The fraction of the exponential loss that is due to errors."""
        return as_readonly(self.series.sums["error_exp_loss"] / self._scaled_exp_loss)

    @property
    def min_margin(self) -> Floats:
        """The minimum margin."""
        return self._to_scale(self.series.sums["min_margin"], self.scale)

    @property
    def max_margin(self) -> Floats:
        """The maximum margin."""
        return self._to_scale(self.series.sums["max_margin"], self.scale)

    @property
    def mean_margin(self) -> Floats:
        """The mean margin, on the trace's scale."""
        return self._to_scale(self._mean_raw, self.scale)

    @property
    def mean_raw_margin(self) -> Floats:
        """The mean raw margin, which can rise while the normalized one falls."""
        return self._to_scale(self._mean_raw, Scale.RAW)

    @property
    def mean_normalized_margin(self) -> Floats:
        """The mean of the margins divided by the total weight."""
        return self._to_scale(self._mean_raw, Scale.NORMALIZED)

    def quantile(self, level: float, scale: str | None = None) -> Floats:
        """Return an exact quantile of the margins in each round.

        Parameters
        ----------
        level : float
            One of the traced `quantiles`.
        scale : {"normalized", "raw", "log-odds"}, optional
            By default, the result's scale.

        Returns
        -------
        ndarray of shape (n_rounds,)
        """
        index = find_traced_index(level, self.quantiles, "quantiles", self.quantiles)
        return self._to_scale(self.series.quantiles[:, index], Scale.from_name(scale or self.scale))

    def round_index(self, at_round: int | None = None) -> int:
        """Return the array index of `at_round`, by default the deployed round."""
        round_number = self.deployed_round if at_round is None else at_round
        return resolve_round(round_number, self.n_rounds) - 1

    def histogram(self, at_round: int | None = None, bins: int | None = None) -> Histogram:
        """Return the histogram of one round's margins.

        Parameters
        ----------
        at_round : int, optional
            By default, the deployed round.
        bins : int, optional
            The approximate maximum number of bins.

        Returns
        -------
        Histogram
            With exact edges at 0 and at the thresholds.
        """
        index = self.round_index(at_round)
        counts = {threshold: float(self.count(threshold)[index]) for threshold in self.thresholds}
        counts[0.0] = float(self.count()[index])
        width = float(self.series.bin_width[index])
        return build_histogram(self.series.bins[index], width, counts, bins)

    def best_round(self, by: str | None = None, threshold: float | None = None) -> int:
        """Return the first round at which a metric is best. A held-out trace raises an error.

        Parameters
        ----------
        by : {"log_loss", "auc", "cost", "error", "exp_loss", "tail", "fragile"}, optional
            By default the log loss on the log-odds scale, and else the cost. The default and the
            two losses use the class weights of training. The losses ignore the cutoff.
        threshold : float, optional
            For `"tail"` and `"fragile"`.

        Returns
        -------
        int
            The round, counted from 1.
        """
        criterion = self.compute_criterion(by, threshold)
        if self.role == "held-out":
            raise InputError(
                "Choosing a round on a held-out sample would make it part of the fit, and its "
                'metrics optimistic. Choose on a separate sample with role="validation".'
            )
        return find_best_round(criterion)

    def compute_criterion(self, by: str | None = None, threshold: float | None = None) -> Floats:
        """Return the per-round values that `best_round(by, threshold)` minimizes."""
        if by is not None:
            require_choice("by", by, _CRITERIA)
        if by in ("tail", "fragile"):
            return self.tail(threshold) if by == "tail" else self.fragile(threshold)
        if by in ("error", "cost"):
            return self.error if by == "error" else self.cost
        if by == "auc":
            if np.isnan(self.auc).any():
                raise InputError("The AUC needs rows of both classes.")
            return -self.auc
        if by == "exp_loss":
            return compute_class_weighted_log_exp_loss(self)
        is_log_loss = by == "log_loss" or self.scale is Scale.LOG_ODDS
        return compute_class_weighted_loss(self, is_log_loss).values

    @property
    def criterion_name(self) -> str:
        """The display name of the default criterion."""
        return compute_class_weighted_loss(self, self.scale is Scale.LOG_ODDS).name

    def estimate_metric(self, metric: str, at_round: int | None = None) -> Estimate:
        """Return the `"log_loss"`, `"auc"` or `"cost"` of one round, with its variance."""
        index = self.round_index(at_round)
        value = float(getattr(self, metric)[index])
        size = self.effective_size
        if metric == "auc":
            minority_fraction = self.class_totals.min() / self.weight
            return Estimate(value, float(self.series.auc_variance[index]), size * minority_fraction)
        if metric == "cost":
            mean_square = self.series.by_class["errors"][index] @ self._error_costs**2 / self.weight
            return Estimate.from_biased(value, (mean_square - value**2) / size, size)
        sums = self.series.sums[index]
        moments = sums["var_log_loss"], sums["var_log_loss_squared"]
        # A trace does not store the sum of the variance weights, so that term comes from `size`.
        variance = compute_variance_from_sums(value, self.weight, 0.0, *moments) + value**2 / size
        return Estimate.from_biased(value, variance, size)

    def to_columns(self) -> dict[str, Array]:
        """Return every metric by name, such as `log_loss`, `tail_0.5` and `quantile_0.05`.

        Returns
        -------
        dict of str to ndarray
            The first key is `round`.
        """
        columns = {column.name: column.values for column in list_columns(self)}
        return {"round": self.rounds} | columns

    def to_frame(self) -> Any:
        """Return `to_columns` as a data frame.

        Returns
        -------
        pandas.DataFrame
            With a row for each round.
        """
        import pandas as pd

        return pd.DataFrame(self.to_columns())

    def build_table(self) -> TextTable:
        return trace_table(self)

    @property
    def _nonnegative_thresholds(self) -> list[float]:
        return [threshold for threshold in self.thresholds if threshold >= 0]

    @property
    def _error_costs(self) -> Floats:
        return self.conventions.get_error_costs(len(self.classes))

    @property
    def _scaled_exp_loss(self) -> Floats:
        return np.asarray(self.series.by_class["exp_loss"].sum(axis=1))

    @property
    def _mean_raw(self) -> Floats:
        return np.asarray(self.series.sums["margin_sum"] / self.weight)

    def _resolve_threshold(self, threshold: float | None) -> float:
        threshold = get_main_threshold(self.thresholds) if threshold is None else threshold
        if threshold is None:
            raise InputError("No threshold was traced. Pass thresholds=[0.1] to trace.")
        return threshold

    def _to_fraction(self, weights: Floats) -> Floats:
        return as_readonly(np.minimum(weights / self.weight, 1.0))

    def _to_scale(self, raw: Floats, scale: Scale) -> Floats:
        total_weight = self.total_weight if scale.needs_total_weight else None
        scale.require_defined(self.can_normalize, self.model.is_log_odds)
        return as_readonly(scale.convert_raw(zero_ties(raw, self.series.tolerance), total_weight))
