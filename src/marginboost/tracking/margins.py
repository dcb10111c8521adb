"""`margins` and `Margins`: each row's margin after one round. `crossings`: across one round.

The engine is imported inside the functions that use it, so that `Margins.from_raw` and
`marginboost explain` need only NumPy.
"""

import math
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from marginboost.sources.batches import Batch, are_exact_integers, make_no_rows_error
from marginboost.sources.columns import Category
from marginboost.tracking.conventions import (
    Baseline,
    Conventions,
    ConventionsMixin,
    Role,
    Ties,
    compute_error_limit,
    compute_quantile_weight,
    compute_tolerance,
    compute_upper_limit,
    find_class_index,
    zero_ties,
)
from marginboost.tracking.histogram import BINS, Histogram, build_histogram, compute_bin_width
from marginboost.tracking.scales import Scale, check_fragile_threshold, check_quantiles
from marginboost.tracking.statistics import (
    Estimate,
    Outcomes,
    compute_placements,
    compute_wilson_interval,
    estimate_auc,
    estimate_mean,
)
from marginboost.tracking.tables import tabulate_crossings, tabulate_margins
from marginboost.utils.arrays import Bools, Floats, Ints, as_readonly, compute_effective_size
from marginboost.utils.errors import InputError, Parameter, make_parameter_error
from marginboost.utils.parallel import resolve_n_threads
from marginboost.utils.text_table import Printable, TextTable

if TYPE_CHECKING:
    from marginboost.ensemble.info import ModelInfo
    from marginboost.tracking.engine.inputs import ModelOnSample
    from marginboost.tracking.engine.rounds import ScoredRound


def margins(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    at_round: int | None = None,
    role: Role | None = None,
    name: str | None = None,
    sample_weight: Any = None,
    weights_are_counts: bool = False,
    ties: Ties = "error",
    scale: str | None = None,
    cutoff: float | str | None = None,
    offset: Any = None,
    n_jobs: int | None = None,
) -> Margins:
    """Compute each row's margin, score and probability after one round.

    Parameters
    ----------
    model, X, y
        As in `trace`. Without `y`, a row's margin is that of its predicted class.
    at_round : int, optional
        By default, the round with which the model predicts, and any calibrator is applied. With
        a round, the result is the booster's, before calibration.
    role, name, sample_weight, weights_are_counts, ties, scale, cutoff, offset, n_jobs
        As in `trace`.

    Returns
    -------
    Margins
        With the round's error, losses, AUC, calibration and confusion matrix.

    Examples
    --------
    >>> import marginboost as mb
    >>> mb.margins(mb.Votes([0.5, 0.7]), [[1, 1], [1, -1]], [1, 1]).raw
    array([ 1.2, -0.2])
    """
    from marginboost.tracking.engine.inputs import ModelOnSample
    from marginboost.tracking.engine.rounds import score_calibrated, score_rounds

    conventions = Conventions(ties, role, name, None, weights_are_counts)
    n_threads = resolve_n_threads(n_jobs)
    sample = ModelOnSample(model, X, y, sample_weight, offset, cutoff, n_threads)
    if at_round is None and sample.model.live.calibrator is not None:
        scale = Scale.from_name(scale or Scale.LOG_ODDS)
        if scale.needs_total_weight:
            message = "Calibrated margins cannot be normalized. For the booster's, pass "
            raise InputError(message, Parameter("at_round"), ".")
        info = replace(sample.model.info, is_log_odds=True)
        return _build_margins(sample, info, score_calibrated(sample, n_threads), conventions, scale)
    scale = sample.resolve_scale(scale)
    (scored_round,) = score_rounds(sample, at_round, 1, n_threads)
    return _build_margins(sample, sample.info, scored_round, conventions, scale)


def crossings(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    at_round: int | None = None,
    threshold: float | None = None,
    tight: bool = False,
    sample_weight: Any = None,
    scale: str | None = None,
    cutoff: float | str | None = None,
    n_jobs: int | None = None,
) -> Crossings:
    """Find the rows that could cross a threshold in a round, and those that did.

    Parameters
    ----------
    model, X, y
        As in `trace`.
    at_round : int, optional
        By default, the round with which the model predicts.
    threshold : float, optional
        By default 0.5 on the log-odds scale, and 0.1 on the others.
    tight : bool, default False
        Whether to use the exact window, as in `Margins.crossing_window`.
    sample_weight, scale, cutoff, n_jobs
        As in `trace`.

    Returns
    -------
    Crossings
        With the margins before and after the round.
    """
    from marginboost.tracking.engine.inputs import ModelOnSample
    from marginboost.tracking.engine.rounds import score_rounds

    n_threads = resolve_n_threads(n_jobs)
    sample = ModelOnSample(model, X, y, sample_weight, cutoff=cutoff, n_threads=n_threads)
    scale = sample.resolve_scale(scale)
    if not sample.can_normalize:
        raise InputError("Crossings need each round's weight, and this model has no total_weight.")
    (threshold,) = scale.resolve_thresholds(threshold)
    before, after = (
        _build_margins(sample, sample.info, scored_round, Conventions(), scale)
        for scored_round in score_rounds(sample, at_round, 2, n_threads)
    )
    was_in_tail, is_in_tail = before.in_tail(threshold), after.in_tail(threshold)
    weight = (after.total_weight or 0.0) - (before.total_weight or 0.0)
    window = before.crossing_window(threshold, weight, tight)
    could_cross = before.can_cross(threshold, weight, tight)
    entered, left = as_readonly(is_in_tail & ~was_in_tail), as_readonly(was_in_tail & ~is_in_tail)
    return Crossings(before, after, threshold, weight, window, could_cross, entered, left)


def _build_margins(
    sample: ModelOnSample,
    info: ModelInfo,
    scored_round: ScoredRound,
    conventions: Conventions,
    scale: Scale,
) -> Margins:
    """Wrap a scored round as `Margins`, omitting probabilities and losses if unavailable."""
    has_probabilities = info.has_probabilities
    has_losses = has_probabilities and scored_round.labels is not None
    predictions = Predictions(
        model=info,
        classes=scored_round.classes,
        index=sample.index,
        predicted=scored_round.columns["predicted"],
        score=scored_round.columns["score"],
        log_odds=scored_round.columns["log_odds"],
        labels=scored_round.labels,
        probability=scored_round.columns["probability"] if has_probabilities else None,
        log_losses=scored_round.columns["log_loss"] if has_losses else None,
        squared_errors=scored_round.columns["squared_error"] if has_losses else None,
        expected_weights=scored_round.expected_weights if has_probabilities else None,
    )
    return Margins(
        scored_round.columns["raw"],
        True,
        scored_round.tolerance,
        scored_round.total_weight,
        scored_round.weights,
        replace(conventions, cutoff=sample.cutoff),
        round=scored_round.round,
        _scale=scale,
        _is_log_odds=info.is_log_odds,
        has_labels=scored_round.labels is not None,
        predictions=predictions,
        notes=info.list_caveats(),
        sample_key=scored_round.sample_key,
    )


@dataclass(frozen=True)
class Predictions:
    """A model's predictions for each row. Classes are stored as indices into `classes`.

    With two classes, `score`, `log_odds` and `probability` are the second's. With more, they are
    the predicted class's. Fields that require labels or probabilities are None without them.
    """

    model: ModelInfo
    classes: tuple[Category, ...]
    index: Any
    predicted: Ints
    score: Floats
    log_odds: Floats
    labels: Ints | None
    probability: Floats | None
    log_losses: Floats | None
    squared_errors: Floats | None
    expected_weights: Floats | None  # For each class, the weighted sum of its probabilities.


class LossBound(NamedTuple):
    """The check that the error is at most the exponential loss."""

    error: float
    exp_loss: float

    @property
    def holds(self) -> bool:
        return self.error <= self.exp_loss * (1 + 1e-12)

    @property
    def is_informative(self) -> bool:
        """Whether the loss is below 1. No error exceeds 1, so a larger bound is vacuous."""
        return self.exp_loss < 1

    def __str__(self) -> str:
        check = f"error {self.error:.4f} <= exponential loss {self.exp_loss:.4f}"
        caveat = "" if self.is_informative else ", which says nothing: the loss is 1 or more"
        return check + caveat


@dataclass(frozen=True, eq=False, repr=False)
class Margins(ConventionsMixin, Printable):
    """The margins of a sample after one round, as returned by `margins` or a `from_` method.

    Attributes
    ----------
    total_weight : float or None
        The normalizer, if it is known.
    weights : ndarray of shape (n_samples,)
        Each row's weight; ones without `sample_weight`.
    round : int or None
        The round, if it is known.
    has_labels : bool
        Whether the true labels are known. If not, a row's margin is that of its predicted class.
    notes : tuple of str
        Caveats about the model.
    """

    _values: Floats  # Raw margins if `_has_raw`, else normalized margins.
    _has_raw: bool
    _tolerance: float  # A bound on the rounding error of `_values`.
    total_weight: float | None
    weights: Floats
    conventions: Conventions
    round: int | None = None
    _scale: Scale = Scale.NORMALIZED  # The default of every `scale` parameter.
    _is_log_odds: bool = True
    has_labels: bool = True
    predictions: Predictions | None = None  # None unless the margins came from a model.
    notes: tuple[str, ...] = ()
    sample_key: str = field(default_factory=lambda: uuid.uuid4().hex)  # Equal for the same rows.

    def __post_init__(self) -> None:
        if not self.weights.any():
            raise make_no_rows_error()
        object.__setattr__(self, "_values", as_readonly(zero_ties(self._values, self._tolerance)))
        object.__setattr__(self, "weights", as_readonly(np.array(self.weights)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_slack" in state:  # The field's name in pickles up to version 0.3.
            vars(self)["_tolerance"] = vars(self).pop("_slack")

    def __len__(self) -> int:
        return len(self._values)

    @classmethod
    def from_raw(
        cls,
        margins: Iterable[float],
        total_weight: float | None = None,
        *,
        sample_weight: Any = None,
        weights_are_counts: bool = False,
        ties: Ties = "error",
        role: Role | None = None,
        name: str | None = None,
    ) -> Margins:
        """Create a `Margins` from raw margins.

        Parameters
        ----------
        margins : array-like of shape (n_samples,)
            Each row's label, 1 or -1, times its score.
        total_weight : float, optional
            The sum of the rounds' weights. Normalized margins need it.
        sample_weight : array-like of shape (n_samples,), optional
            As in `trace`.
        weights_are_counts : bool, default False
            As in `trace`.
        ties : {"error", "correct"}, default "error"
            Whether a margin of 0 is an error or correct.
        role : {"train", "validation", "held-out"}, optional
            How the sample was used.
        name : str, optional
            The sample's name in tables and figures.

        Returns
        -------
        Margins
            Its methods use normalized margins unless they are passed a `scale`.

        Examples
        --------
        >>> Margins.from_raw([0.45, -0.30, 1.05], total_weight=1.5).normalized
        array([ 0.3, -0.2,  0.7])
        """
        values = _as_finite_vector(margins, "margins")
        magnitude = min(float(np.abs(values).max()), 1.0)
        if total_weight is not None:
            magnitude = total_weight = _check_weight(total_weight, "total_weight")
            message = f"A raw margin cannot exceed the total weight {magnitude:g}"
            _require_within(values, magnitude, message)
        weights = _read_sample_weight(sample_weight, len(values))
        conventions = Conventions(ties, role, name, None, weights_are_counts)
        return cls(values, True, _bound_rounding(magnitude), total_weight, weights, conventions)

    @classmethod
    def from_normalized(
        cls,
        margins: Iterable[float],
        total_weight: float | None = None,
        *,
        sample_weight: Any = None,
        weights_are_counts: bool = False,
        ties: Ties = "error",
        role: Role | None = None,
        name: str | None = None,
    ) -> Margins:
        """Create a `Margins` from normalized margins.

        Parameters
        ----------
        margins : array-like of shape (n_samples,)
            Each from -1 to 1.
        total_weight : float, optional
            The sum of the rounds' weights. Raw margins and losses need it.
        sample_weight : array-like of shape (n_samples,), optional
            As in `trace`.
        weights_are_counts : bool, default False
            As in `trace`.
        ties : {"error", "correct"}, default "error"
            Whether a margin of 0 is an error or correct.
        role : {"train", "validation", "held-out"}, optional
            How the sample was used.
        name : str, optional
            The sample's name in tables and figures.

        Returns
        -------
        Margins
            Its methods use normalized margins unless they are passed a `scale`.
        """
        values = _as_finite_vector(margins, "margins")
        _require_within(values, 1.0, "A normalized margin must be from -1 to 1")
        weights = _read_sample_weight(sample_weight, len(values))
        conventions = Conventions(ties, role, name, None, weights_are_counts)
        if total_weight is None:
            return cls(values, False, _bound_rounding(1.0), None, weights, conventions)
        total = _check_weight(total_weight, "total_weight")
        if total == 0 and values.any():
            raise InputError("With total_weight=0, every normalized margin must be 0.")
        return cls(values * total, True, _bound_rounding(total), total, weights, conventions)

    # The distribution of the margins.

    @property
    def has_raw(self) -> bool:
        """Whether raw margins, and therefore losses, are known."""
        return self._has_raw

    @property
    def can_normalize(self) -> bool:
        """Whether normalized margins are known."""
        return self.total_weight is not None or not self._has_raw

    @property
    def scale(self) -> Scale:
        """The model's default scale. Methods use it unless they are passed another."""
        is_available = self.can_normalize or not self._scale.needs_total_weight
        return self._scale if is_available else Scale.RAW

    @property
    def variance_weights(self) -> Floats:
        """Each row's weight in the variance of a weighted sum."""
        return self.conventions.get_variance_weights(self.weights)

    @property
    def effective_size(self) -> float:
        """The sample size for intervals and tests: Kish's, or the total weight of counts."""
        return float(compute_effective_size(self.weights.sum(), self.variance_weights.sum()))

    @property
    def raw(self) -> Floats:
        """Each row's raw margin."""
        return self.values(Scale.RAW)

    @property
    def normalized(self) -> Floats:
        """Each row's raw margin divided by the total weight."""
        return self.values(Scale.NORMALIZED)

    def values(self, scale: str | None = None) -> Floats:
        """Return each row's margin on `scale`. Without labels, it is the predicted class's.

        Parameters
        ----------
        scale : {"normalized", "raw", "log-odds"}, optional
            By default, the result's scale.

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        limit = self._resolve_scale(scale).max_margin
        return as_readonly((self._values / self._get_unit(scale)).clip(-limit, limit))

    @property
    def losses(self) -> Floats:
        """exp(-raw margin) for each row. It is not a probability."""
        self._require_labels()
        with np.errstate(over="ignore"):
            return as_readonly(np.exp(-self.raw))

    @property
    def loss_shares(self) -> Floats:
        """Each row's fraction of the loss, which is its weight in AdaBoost's next round."""
        scaled_losses = self._compute_scaled_losses()[0]
        return as_readonly(scaled_losses / scaled_losses.sum())

    @property
    def log_exp_loss(self) -> float:
        """The log of `exp_loss`. It is finite even where the loss overflows or underflows."""
        scaled_losses, min_raw = self._compute_scaled_losses()
        return math.log(scaled_losses.sum() / self.weights.sum()) - min_raw

    @property
    def exp_loss(self) -> float:
        """The mean of `losses`."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_exp_loss))

    @property
    def bound(self) -> LossBound:
        """The check `error <= exp_loss`."""
        return LossBound(self.error, self.exp_loss)

    @property
    def is_error(self) -> Bools:
        """A mask of the rows that are errors under the tie rule."""
        self._require_labels()
        return as_readonly(self._values <= compute_error_limit(self._tolerance, self.ties))

    def in_tail(self, threshold: float, scale: str | None = None) -> Bools:
        """Return a mask of the rows whose margin is at or below `threshold`.

        Parameters
        ----------
        threshold : float
            A margin on `scale`.
        scale : {"normalized", "raw", "log-odds"}, optional
            By default, the result's scale.

        Returns
        -------
        ndarray of bool, of shape (n_samples,)
        """
        self._require_labels()
        return self._is_at_or_below(threshold, scale)

    def is_fragile(self, threshold: float | None = None, scale: str | None = None) -> Bools:
        """Return a mask of the rows whose margin is in (-threshold, threshold].

        Parameters
        ----------
        threshold : float, optional
            By default 0.5 on the log-odds scale, and 0.1 on the others.
        scale : {"normalized", "raw", "log-odds"}, optional
            By default, the result's scale.

        Returns
        -------
        ndarray of bool, of shape (n_samples,)
        """
        threshold = check_fragile_threshold(self._resolve_threshold(threshold, scale))
        is_below_upper = self._is_at_or_below(threshold, scale)
        return as_readonly(is_below_upper & ~self._is_at_or_below(-threshold, scale))

    @property
    def error(self) -> float:
        """The fraction of margins at or below 0; below 0 with `ties="correct"`."""
        return self.compute_fraction(self.is_error)

    def ecdf(self, margin: float, scale: str | None = None) -> float:
        """Return the fraction of margins at or below `margin`.

        Parameters
        ----------
        margin : float
            Any value on `scale`.
        scale : {"normalized", "raw", "log-odds"}, optional
            By default, the result's scale.

        Returns
        -------
        float
        """
        return self.compute_fraction(self._is_at_or_below(margin, scale))

    def tail(self, threshold: float | None = None, scale: str | None = None) -> float:
        """Return the fraction of margins at or below `threshold`: `error` plus `near_boundary`.

        Parameters
        ----------
        threshold : float, optional
            By default 0.5 on the log-odds scale, and 0.1 on the others. If it is negative, the
            tail holds the confident errors.
        scale : {"normalized", "raw", "log-odds"}, optional
            By default, the result's scale.

        Returns
        -------
        float
            A fraction of the rows, or of their weight.
        """
        return self.compute_fraction(self.in_tail(self._resolve_threshold(threshold, scale), scale))

    def near_boundary(self, threshold: float | None = None, scale: str | None = None) -> float:
        """Return the fraction of rows that are in the tail but are not errors.

        Parameters
        ----------
        threshold : float, optional
            By default 0.5 on the log-odds scale, and 0.1 on the others.
        scale : {"normalized", "raw", "log-odds"}, optional
            By default, the result's scale.

        Returns
        -------
        float
        """
        in_tail = self.in_tail(self._resolve_threshold(threshold, scale), scale)
        return self.compute_fraction(in_tail & ~self.is_error)

    def fragile(self, threshold: float | None = None, scale: str | None = None) -> float:
        """Return the fraction of decisions that a refit could flip. It does not need labels.

        Parameters
        ----------
        threshold : float, optional
            By default 0.5 on the log-odds scale, and 0.1 on the others.
        scale : {"normalized", "raw", "log-odds"}, optional
            By default, the result's scale.

        Returns
        -------
        float
        """
        return self.compute_fraction(self.is_fragile(threshold, scale))

    def compute_fraction(self, mask: Bools) -> float:
        """Return the fraction of the sample's weight that is in the rows of `mask`."""
        return float(self.weights[mask].sum() / self.weights.sum())

    def interval(
        self, threshold: float | None = None, level: float = 0.95, scale: str | None = None
    ) -> tuple[float, float]:
        """Return Wilson's interval for a tail, or for the error.

        Parameters
        ----------
        threshold : float, optional
            The tail's threshold. By default, the interval is for the error.
        level : float, default 0.95
            The confidence level.
        scale : {"normalized", "raw", "log-odds"}, optional
            By default, the result's scale.

        Returns
        -------
        low, high : float
        """
        fraction = self.error if threshold is None else self.tail(threshold, scale)
        low, high = compute_wilson_interval(fraction, self.effective_size, level)
        return float(low), float(high)

    def quantile(self, level: float, scale: str | None = None) -> float:
        """Return the smallest margin at which the distribution function reaches `level`.

        Parameters
        ----------
        level : float
            From 0 to 1.
        scale : {"normalized", "raw", "log-odds"}, optional
            By default, the result's scale.

        Returns
        -------
        float
        """
        check_quantiles(level)
        values = self.values(scale)[self.weights > 0]
        weights = self.weights[self.weights > 0]
        order = np.argsort(values)
        target_weight = compute_quantile_weight(level, weights.sum(), are_exact_integers(weights))
        index = np.searchsorted(np.cumsum(weights[order]), target_weight)
        return float(values[order[min(int(index), len(order) - 1)]])

    def histogram(
        self,
        thresholds: Iterable[float] | None = None,
        bins: int | None = None,
        scale: str | None = None,
    ) -> Histogram:
        """Return a histogram of the margins, with edges at 0 and at `thresholds`.

        Parameters
        ----------
        thresholds : list of float, optional
            By default 0.5 on the log-odds scale, and 0.1 on the others.
        bins : int, optional
            The approximate maximum number of bins.
        scale : {"normalized", "raw", "log-odds"}, optional
            By default, the result's scale.

        Returns
        -------
        Histogram
        """
        scale = self._resolve_scale(scale)
        thresholds = scale.resolve_thresholds(thresholds)
        unit, tolerance = self._get_unit(scale), self._tolerance
        has_weight = self.weights > 0
        values = self._values[has_weight]
        max_abs = max(values.max() - tolerance, tolerance - values.min()) / unit
        width = compute_bin_width(min(max_abs, scale.max_margin))
        edges = compute_upper_limit(np.arange(1 - BINS // 2, BINS // 2) * width, unit, tolerance)
        grid = np.bincount(np.searchsorted(edges, values), self.weights[has_weight], BINS)
        masks = {threshold: self._is_at_or_below(threshold, scale) for threshold in thresholds}
        masks[0.0] = self._values <= compute_error_limit(tolerance, self.ties)
        exact_counts = {threshold: self.weights[mask].sum() for threshold, mask in masks.items()}
        return build_histogram(grid.astype(np.float64), width, exact_counts, bins)

    # Metrics that need the model's predictions.

    @property
    def classes(self) -> tuple[Category, ...]:
        """The model's labels. Of two, the second is the positive class."""
        return self._predictions.classes

    @property
    def labels(self) -> Ints:
        """Each row's true class, as an index into `classes`."""
        self._require_labels()
        assert self._predictions.labels is not None
        return self._predictions.labels

    @property
    def class_totals(self) -> Floats:
        """The total weight of each class's rows."""
        return as_readonly(np.bincount(self.labels, self.weights, len(self.classes)), np.float64)

    @property
    def probability(self) -> Floats:
        """Each row's probability: of the second of two classes, or else of the predicted one."""
        return self._require_probabilities(self._predictions.probability)

    @property
    def has_log_loss(self) -> bool:
        """Whether there are labels and probabilities."""
        return self.predictions is not None and self.predictions.log_losses is not None

    @property
    def log_losses(self) -> Floats:
        """The negative log of each row's probability of its true class."""
        self._require_labels()
        return self._require_probabilities(self._predictions.log_losses)

    @property
    def log_loss(self) -> float:
        """The log loss of the model's probabilities, as in scikit-learn. It ignores the cutoff."""
        return float(np.average(self.log_losses, weights=self.weights))

    @property
    def brier(self) -> float:
        """The mean squared error of the probabilities, as scikit-learn's `brier_score_loss`."""
        self._require_labels()
        errors = self._require_probabilities(self._predictions.squared_errors)
        return float(np.average(errors, weights=self.weights))

    @property
    def has_auc(self) -> bool:
        """Whether the model has two classes, and the rows have both."""
        has_classes = self.predictions is not None and self.has_labels
        return has_classes and len(self.classes) == 2 and bool(self.class_totals.all())

    @cached_property
    def placements(self) -> Floats:
        """For each row, the fraction of the other class that it is ranked correctly against."""
        if len(self.classes) != 2:
            raise InputError(f"The AUC needs two classes, but the model has {len(self.classes)}.")
        scores = self._predictions.score
        with np.errstate(invalid="ignore"):
            return as_readonly(compute_placements(scores, self.labels == 1, self.weights))

    @property
    def auc(self) -> float:
        """The exact area under the ROC curve. Ties count half. It is NaN for rows of one class."""
        return float(np.average(self.placements, weights=self.weights))

    @property
    def costs(self) -> Floats:
        """The cost of each row, which is 0 unless it is an error."""
        if self.cutoff is None:
            return as_readonly(self.is_error, np.float64)
        return as_readonly(self.conventions.get_error_costs(2)[self.labels] * self.is_error)

    @property
    def cost(self) -> float:
        """2 ((1 - p) FN + p FP) / n at the cutoff p. With no cutoff, it is the error."""
        if self.cutoff is None:
            return self.error
        return float(np.average(self.costs, weights=self.weights))

    @property
    def baseline(self) -> Baseline:
        """The error, cost and log loss of the best constant prediction on these rows."""
        error_costs = self.conventions.get_error_costs(len(self.classes))
        return Baseline.from_class_totals(self.class_totals, error_costs)

    def class_error(self, label: Category) -> float:
        """Return the error among the rows whose true class is `label`, or NaN if there are none.

        Parameters
        ----------
        label : str or int
            One of `classes`.

        Returns
        -------
        float
        """
        weights = self.weights * (self.labels == find_class_index(label, self.classes))
        return float(weights[self.is_error].sum() / weights.sum()) if weights.any() else math.nan

    def estimate_metric(self, metric: str) -> Estimate:
        """Return the `"log_loss"`, `"auc"` or `"cost"`, with its variance."""
        weights = self.weights, self.variance_weights
        if metric == "auc":
            return estimate_auc(self.placements, self.labels == 1, *weights)
        return estimate_mean(self.costs if metric == "cost" else self.log_losses, *weights)

    @property
    def outcomes(self) -> Outcomes:
        """For each row, the log-odds of the event that `probability` predicts, and its outcome."""
        predictions = self._predictions
        is_event = self.labels == (1 if len(self.classes) == 2 else predictions.predicted)
        observed = is_event.astype(np.float64)
        return Outcomes(predictions.log_odds, observed, self.weights, self.variance_weights)

    def calibration(self, bins: int = 10) -> Any:
        """Return the observed frequency of the event in bins of `probability`.

        Parameters
        ----------
        bins : int, default 10
            The maximum number of bins. They have about equal weight, and rows of equal
            probability are in the same bin.

        Returns
        -------
        pandas.DataFrame
            A row for each bin: its minimum and maximum probability (`low`, `high`), `n_rows`,
            `weight`, the mean probability (`expected`), the event's frequency (`observed`), and
            that frequency's 95% interval (`observed_low`, `observed_high`).
        """
        import pandas as pd

        if not isinstance(bins, Integral) or bins < 1:
            raise make_parameter_error("bins", "a positive integer", bins)
        has_weight = self.weights > 0
        weights = self.weights[has_weight]
        values, inverse = np.unique(self.probability[has_weight], return_inverse=True)
        value_weights = np.bincount(inverse, weights)
        midpoints = (np.cumsum(value_weights) - value_weights / 2) / value_weights.sum()
        value_bins = np.floor(midpoints * bins)
        _, start_indices, groups = np.unique(value_bins, return_index=True, return_inverse=True)
        groups = groups[inverse]
        weight = np.bincount(groups, weights)
        observed = np.bincount(groups, weights * self.outcomes.observed[has_weight]) / weight
        variance_weight = np.bincount(groups, self.variance_weights[has_weight])
        size = compute_effective_size(weight, variance_weight)
        observed_low, observed_high = compute_wilson_interval(observed.clip(0, 1), size)
        columns = {
            "low": values[start_indices],
            "high": values[np.append(start_indices[1:], len(values)) - 1],
            "n_rows": np.bincount(groups),
            "weight": weight,
            "expected": np.bincount(groups, weights * values[inverse]) / weight,
            "observed": observed,
            "observed_low": observed_low,
            "observed_high": observed_high,
        }
        return pd.DataFrame(columns)

    def confusion(self) -> Any:
        """Return the number or weight of rows by true class and predicted class at the cutoff.

        A tie selects the lower class index, as in `predict`, regardless of the tie rule.

        Returns
        -------
        pandas.DataFrame
            With a row for each true class and a column for each predicted one.
        """
        import pandas as pd

        n_classes = len(self.classes)
        pairs = self.labels * n_classes + self._predictions.predicted
        counts = np.bincount(pairs, self.weights, n_classes**2).reshape(n_classes, n_classes)
        return pd.DataFrame(
            counts.astype(np.int64) if are_exact_integers(self.weights) else counts,
            pd.Index(self.classes, name="true"),
            pd.Index(self.classes, name="predicted"),
        )

    # The effect of an additional round.

    def step(
        self,
        signed_votes: Iterable[float],
        weight: float | None = None,
        *,
        share: float | None = None,
    ) -> Margins:
        """Return the margins after one more round. Pass either its `weight` or its `share`.

        Parameters
        ----------
        signed_votes : array-like of shape (n_samples,)
            For each row, y times the new vote: 1 if correct, -1 if wrong, or in between.
        weight : float, optional
            The new round's weight, alpha.
        share : float, optional
            Its fraction of the new total weight, lambda.

        Returns
        -------
        Margins
            The new margins of the same rows.
        """
        self._require_labels()
        votes = _as_finite_vector(signed_votes, "signed_votes")
        _require_within(votes, 1.0, "A signed vote must be from -1 to 1")
        if len(votes) != len(self):
            raise InputError(f"There are {len(votes)} signed votes for {len(self)} margins.")
        next_round = None if self.round is None else self.round + 1
        after = replace(self, round=next_round, predictions=None)
        if weight is None and not self._has_raw:
            share = self._resolve_share(weight, share)
            values = (1 - share) * self._values + share * votes
            return replace(after, _values=values, _tolerance=self._tolerance + _bound_rounding(1.0))
        weight = self._resolve_weight(weight, share)
        total = None if self.total_weight is None else self.total_weight + weight
        values = self.raw + weight * votes
        tolerance = self._tolerance + _bound_rounding(weight if total is None else total)
        return replace(after, _values=values, _tolerance=tolerance, total_weight=total)

    def max_move(
        self, weight: float | None = None, *, share: float | None = None, scale: str | None = None
    ) -> float:
        """Return the maximum change of a margin in one round: 2 lambda on the normalized scale.

        Parameters
        ----------
        weight : float, optional
            The round's weight, alpha.
        share : float, optional
            Instead of `weight`, its fraction of the new total weight, lambda.
        scale : {"normalized", "raw", "log-odds"}, optional
            By default, the result's scale.

        Returns
        -------
        float

        Examples
        --------
        >>> Margins.from_normalized([0.3]).max_move(share=0.05)
        0.1
        """
        if self._resolve_scale(scale).needs_total_weight:
            return 2 * self._resolve_share(weight, share)
        return self._resolve_weight(weight, share) / self._get_unit(scale)

    def crossing_window(
        self,
        threshold: float,
        weight: float | None = None,
        tight: bool = False,
        *,
        share: float | None = None,
        scale: str | None = None,
    ) -> tuple[float, float]:
        """Return the range of margins that one round could move across `threshold`.

        By default this is the closed range `threshold` plus or minus `max_move`. With `tight`,
        normalized margins get the exact range ((eta - lambda) / (1 - lambda),
        (eta + lambda) / (1 - lambda)].

        Parameters
        ----------
        threshold : float
            A margin on `scale`.
        weight : float, optional
            The round's weight, alpha.
        tight : bool, default False
            Whether to use the exact range.
        share : float, optional
            Instead of `weight`, its fraction of the new total weight, lambda.
        scale : {"normalized", "raw", "log-odds"}, optional
            By default, the result's scale.

        Returns
        -------
        low, high : float
        """
        max_change = self.max_move(weight, share=share, scale=scale)
        if not (tight and self._resolve_scale(scale).needs_total_weight):
            return threshold - max_change, threshold + max_change
        share = max_change / 2
        if share == 1:  # In the first round, the new vote alone determines the margin.
            return (-math.inf if threshold < 1 else 1.0), math.inf
        return (threshold - share) / (1 - share), (threshold + share) / (1 - share)

    def can_cross(
        self,
        threshold: float,
        weight: float | None = None,
        tight: bool = False,
        *,
        share: float | None = None,
        scale: str | None = None,
    ) -> Bools:
        """Return a mask of the rows in `crossing_window`. Whether they cross depends on the votes.

        Parameters
        ----------
        threshold : float
            A margin on `scale`.
        weight : float, optional
            The round's weight, alpha.
        tight : bool, default False
            Whether to use the exact range.
        share : float, optional
            Instead of `weight`, its fraction of the new total weight, lambda.
        scale : {"normalized", "raw", "log-odds"}, optional
            By default, the result's scale.

        Returns
        -------
        ndarray of bool, of shape (n_samples,)
        """
        low, high = self.crossing_window(threshold, weight, share=share, scale=scale)
        if tight:
            lower = self.step(np.full(len(self), -1.0), weight, share=share)
            upper = self.step(np.full(len(self), 1.0), weight, share=share)
            return as_readonly(lower.in_tail(threshold, scale) & ~upper.in_tail(threshold, scale))
        negated_margins = replace(self, _values=-self._values)
        return as_readonly(self.in_tail(high, scale) & negated_margins.in_tail(-low, scale))

    def to_frame(self) -> Any:
        """Return all per-row values as a data frame.

        Returns
        -------
        pandas.DataFrame
            With the index of `X` and the columns `label`, `prediction`, `score`, `probability`,
            `margin` on this result's scale, `raw`, the exponential `loss`, `normalized`,
            `is_error` and `weight`. Columns that are undefined are omitted.
        """
        import pandas as pd

        predictions = self.predictions
        columns: dict[str, Any] = {}
        if predictions is not None:
            classes = pd.Index(predictions.classes).to_numpy()
            columns["label"] = None if predictions.labels is None else classes[predictions.labels]
            columns["prediction"] = classes[predictions.predicted]
            columns["score"] = predictions.score
            columns["probability"] = predictions.probability
            columns["margin"] = self.values()
        columns["raw"] = self.raw if self._has_raw else None
        columns["loss"] = self.losses if self._has_raw and self.has_labels else None
        columns["normalized"] = self.normalized if self.can_normalize else None
        columns["is_error"] = self.is_error if self.has_labels else None
        columns["weight"] = self.weights
        data = {name: values for name, values in columns.items() if values is not None}
        return pd.DataFrame(data, index=None if predictions is None else predictions.index)

    def build_table(self) -> TextTable:
        return tabulate_margins(self)

    def _resolve_scale(self, scale: str | None) -> Scale:
        return self._scale if scale is None else Scale.from_name(scale)

    def _resolve_threshold(self, threshold: float | None, scale: str | None) -> float:
        return self._resolve_scale(scale).resolve_thresholds(threshold)[0]

    def _is_at_or_below(self, threshold: float, scale: str | None) -> Bools:
        if math.isnan(threshold):
            raise InputError("A threshold must be a number; got nan.")
        limit = compute_upper_limit(threshold, self._get_unit(scale), self._tolerance)
        return as_readonly(self._values <= limit)

    def _get_unit(self, scale: str | None) -> float:
        scale = self._resolve_scale(scale).require_defined(self.can_normalize, self._is_log_odds)
        if not scale.needs_total_weight and not self._has_raw:
            message = "Raw margins, losses and steps need the total weight. Pass "
            raise InputError(message, Parameter("total_weight"), ".")
        return float(scale.get_unit(self.total_weight or 0.0))

    def _compute_scaled_losses(self) -> tuple[Floats, float]:
        """Return the weighted losses divided by the largest loss, and the minimum raw margin."""
        self._require_labels()
        raw = np.where(self.weights > 0, self.raw, np.inf)
        min_raw = float(raw.min())
        return self.weights * np.exp(min_raw - raw), min_raw

    def _require_labels(self) -> None:
        if not self.has_labels:
            raise InputError("This metric requires labels, but y was None. Pass y to margins().")

    def _require_probabilities(self, values: Floats | None) -> Floats:
        if values is None:
            model_type = self._predictions.model.kind
            raise InputError(f"This metric needs probabilities; {model_type} has none.")
        return values

    @property
    def _predictions(self) -> Predictions:
        if self.predictions is None:
            raise InputError(
                "This metric needs each row's class and score, which only mb.margins provides."
            )
        return self.predictions

    def _resolve_share(self, weight: float | None, share: float | None) -> float:
        """Return a new round's fraction of the total weight, from `weight` or `share`."""
        _require_weight_or_share(weight, share)
        if share is not None:
            if not 0 <= share <= 1:
                raise make_parameter_error("share", "from 0 to 1", share)
            return share
        weight = self._resolve_weight(weight, share)
        return weight / ((self._total_weight + weight) or 1.0)

    def _resolve_weight(self, weight: float | None, share: float | None) -> float:
        """Return a new round's absolute weight, from `weight` or `share`."""
        _require_weight_or_share(weight, share)
        if weight is not None:
            return _check_weight(weight, "weight")
        share = self._resolve_share(weight, share)
        if share == 1 or not self._total_weight:
            raise InputError("The first round's share is always 1. Pass weight instead.")
        return self._total_weight * share / (1 - share)

    @property
    def _total_weight(self) -> float:
        if self.total_weight is None:
            message = "Converting between a round's weight and its share requires "
            raise InputError(message, Parameter("total_weight"), ".")
        return self.total_weight


def _require_weight_or_share(weight: float | None, share: float | None) -> None:
    if (weight is None) == (share is None):
        raise InputError("Pass either weight or share, but not both.")


def _bound_rounding(magnitude: float) -> float:
    """Return the tolerance of one addition whose result is at most `magnitude`."""
    return float(compute_tolerance([magnitude])[0])


def _as_finite_vector(values: Any, name: str) -> Floats:
    """Copy `values` to a 1-D float64 array, requiring it to be nonempty and finite."""
    try:
        array = np.array(values if hasattr(values, "__len__") else list(values), np.float64)
    except TypeError, ValueError:
        raise InputError(f"{name} must be a list of numbers.") from None
    if array.ndim != 1 or not len(array) or not np.isfinite(array).all():
        raise InputError(f"{name} must be a list of finite numbers, with at least one.")
    return array


def _check_weight(value: float, name: str) -> float:
    if not 0 <= value < math.inf:
        raise InputError(f"{name} must be finite and not negative; got {value}.")
    return float(value)


def _read_sample_weight(sample_weight: Any, n_rows: int) -> Floats:
    weights = Batch(None, weight=sample_weight, is_full_dataset=True).read_weights(n_rows)
    return np.ones(n_rows) if weights is None else weights


def _require_within(values: Floats, limit: float, message: str) -> None:
    extreme_value = values[np.argmax(np.abs(values))]
    if abs(extreme_value) > limit * (1 + 1e-9):
        raise InputError(f"{message}; got {extreme_value:g}.")


@dataclass(frozen=True, eq=False, repr=False)
class Crossings(Printable):
    """The result of `crossings`, for one round and one threshold. Masks have one value per row.

    Attributes
    ----------
    weight : float
        The round's weight.
    window : tuple
        The range of margins before the round from which a row could cross.
    could_cross : ndarray of bool
        The rows in that window.
    entered : ndarray of bool
        The rows that entered the tail.
    left : ndarray of bool
        The rows that left the tail.
    """

    before: Margins
    after: Margins
    threshold: float
    weight: float
    window: tuple[float, float]
    could_cross: Bools
    entered: Bools
    left: Bools

    def build_table(self) -> TextTable:
        return tabulate_crossings(self)
