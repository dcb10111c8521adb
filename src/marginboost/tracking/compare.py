"""`compare` and its results: tested differences between two fits, rounds or samples."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import numpy as np

from marginboost.ensemble.class_weights import ClassWeights
from marginboost.sources.columns import Category
from marginboost.tracking import tables
from marginboost.tracking.attribution import BASE, N_SUMS, TOTAL
from marginboost.tracking.contributions import Contributions, Quantity
from marginboost.tracking.conventions import Conventions, require_same
from marginboost.tracking.margins import Margins
from marginboost.tracking.scales import Scale, get_main_threshold
from marginboost.tracking.statistics import (
    SIGNIFICANCE,
    Change,
    compare_paired_fractions,
    compare_paired_means,
    compare_unpaired_fractions,
    compare_unpaired_means,
    estimate_auc,
    estimate_mean,
    run_t_test,
)
from marginboost.tracking.trace import Trace
from marginboost.utils.arrays import Bools, Floats, as_readonly
from marginboost.utils.errors import InputError, Parameter, format_values, make_unknown_column_error
from marginboost.utils.text_table import Printable, TextTable

type ChangeKey = tuple[str, float | None]  # A metric's name, and its threshold if it has one.
type AtRound = int | tuple[int, int] | None
type Thresholds = Iterable[float] | None


@overload
def compare(a: Contributions, b: Contributions) -> ContributionComparison: ...
@overload
def compare(
    a: Margins | Trace,
    b: Margins | Trace,
    *,
    at_round: int | tuple[int, int] | None = None,
    thresholds: Iterable[float] | None = None,
    scale: str | None = None,
    paired: bool | None = None,
) -> Comparison: ...
def compare(
    a: Margins | Trace | Contributions,
    b: Margins | Trace | Contributions,
    *,
    at_round: int | tuple[int, int] | None = None,
    thresholds: Iterable[float] | None = None,
    scale: str | None = None,
    paired: bool | None = None,
) -> Comparison | ContributionComparison:
    """Compare two `Margins`, two traces or two `Contributions`, from `a` to `b`.

    Parameters
    ----------
    a : Margins, Trace or Contributions
        The first result.
    b : Margins, Trace or Contributions
        The second, with the same tie rule. Traces must have the same scale and thresholds too.
    at_round : int or (int, int), optional
        For traces, a round, or one for each side. By default, each side's deployed round.
    thresholds : list of float, optional
        By default a trace's thresholds, or the scale's default.
    scale : {"normalized", "raw", "log-odds"}, optional
        For margins, the thresholds' scale. If it is None and the two sides' scales differ, only
        scale-independent metrics are compared.
    paired : bool, optional
        Whether both are the same rows in the same order, for more powerful tests. By default,
        margins from one sample or from `step` are paired. Traces store no rows, so they cannot be.

    Returns
    -------
    Comparison or ContributionComparison
        With a `Change` for each metric: both values, a p-value and a 95% interval. Contributions
        take no options, and give a `Change` for each feature.

    Examples
    --------
    >>> from marginboost import Margins
    >>> before = Margins.from_normalized([-0.4, 0.02, 0.08, 0.3, 0.7] * 20)
    >>> after = Margins.from_normalized([-0.8, 0.2, 0.25, 0.5, 0.8] * 20)
    >>> compare(before, after).sentences[0]
    'From the first to the second, the error is unchanged while its tail shrank.'
    """
    if isinstance(a, Contributions) and isinstance(b, Contributions):
        if paired or any(option is not None for option in (at_round, thresholds, scale)):
            options = "at_round, thresholds, scale and paired"
            raise InputError(f"Contributions are compared as independent samples. Omit {options}.")
        return _compare_contributions(a, b)
    if type(a) is not type(b) or not isinstance(a, Margins | Trace):
        raise InputError("compare takes two Margins, two traces or two Contributions.")
    require_same("tie rules", a.ties, b.ties)
    scale = None if scale is None else Scale.from_name(scale)
    if isinstance(a, Trace) and isinstance(b, Trace):
        if paired:
            raise InputError("A trace keeps no rows. For a paired test, compare two mb.margins.")
        return _compare_traces(a, b, at_round, thresholds, scale)
    assert isinstance(a, Margins)
    assert isinstance(b, Margins)
    if at_round is not None:
        raise InputError("at_round is for traces. A Margins holds only one round.")
    return _compare_margins(a, b, thresholds, scale, paired)


class Swaps(NamedTuple):
    """The number or weight of the decisions that differ between two sides with the same rows.

    Attributes
    ----------
    total : float
        All of them. With more than two classes, some can be wrong on both sides.
    fixed : float
        Those that changed from wrong to correct.
    broken : float
        Those that changed from correct to wrong.
    share : float
        `total` as a fraction of the sample.
    """

    total: float
    fixed: float
    broken: float
    share: float


@dataclass(frozen=True)
class Side:
    """The summary of one side of a `Comparison`."""

    conventions: Conventions
    round: int | None
    n_rows: int
    log_exp_loss: float | None
    error_loss_share: float | None
    class_weights: ClassWeights

    @classmethod
    def from_trace(cls, trace: Trace, at_round: int | None) -> Side:
        index = trace.round_index(at_round)
        losses = float(trace.log_exp_loss[index]), float(trace.error_loss_share[index])
        return cls(trace.conventions, index + 1, trace.n_rows, *losses, trace.model.class_weights)

    @classmethod
    def from_margins(cls, margins: Margins) -> Side:
        """Summarize `margins`, with the errors' fraction of the loss if it has raw margins."""
        log_exp_loss = fraction = None
        if margins.has_raw:
            log_exp_loss = margins.log_exp_loss
            fraction = min(float(margins.loss_shares[margins.is_error].sum()), 1.0)
        n_rows = int(np.count_nonzero(margins.weights))
        weights = None if margins.predictions is None else margins.predictions.model.class_weights
        return cls(margins.conventions, margins.round, n_rows, log_exp_loss, fraction, weights)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Printable):
    """The result of `compare`. Each `Change` is the second side minus the first.

    Attributes
    ----------
    paired : bool
        Whether the tests are for the same rows, or treat the sides as independent.
    swapped : Swaps or None
        For paired margins, the decisions that differ.
    row_loss_change : ndarray of shape (n_samples,) or None
        For paired margins, each row's contribution to the change in the exponential loss.
    """

    sides: tuple[Side, Side]
    scale: Scale | None  # None if the sides' scales differ, so that no threshold is compared.
    thresholds: tuple[float, ...]
    paired: bool
    changes: Mapping[ChangeKey, Change]
    swapped: Swaps | None = None
    row_loss_change: Floats | None = None

    @property
    def names(self) -> tuple[str, str]:
        """The display names of the two sides."""
        side_a, side_b = self.sides
        labels = side_a.conventions.label, side_b.conventions.label
        if side_a.round == side_b.round or side_a.round is None or side_b.round is None:
            return labels if labels[0] != labels[1] else ("first", "second")
        if labels[0] == labels[1]:
            return f"round {side_a.round}", f"round {side_b.round}"
        return f"{labels[0]}, round {side_a.round}", f"{labels[1]}, round {side_b.round}"

    @property
    def error(self) -> Change:
        """The change in the error."""
        return self.changes["error", None]

    @property
    def cost(self) -> Change:
        """The change in the cost. With no cutoff, it is the change in the error."""
        return self._get_change("cost", "the same error costs on both sides")

    @property
    def log_loss(self) -> Change:
        """The change in the log loss."""
        return self._get_change("log_loss", "probabilities on both sides")

    @property
    def auc(self) -> Change:
        """The change in the AUC, with DeLong's test."""
        return self._get_change("auc", "scores for two classes, and rows of both, on both sides")

    @property
    def tails(self) -> Mapping[float, Change]:
        """The change in the tail at each threshold."""
        return {threshold: self.tail(threshold) for threshold in self.thresholds}

    def tail(self, threshold: float | None = None) -> Change:
        """Return the change in a tail: the change in `error` plus that in `near_boundary`.

        Parameters
        ----------
        threshold : float, optional
            A compared threshold. By default, the smallest non-negative one.

        Returns
        -------
        Change
        """
        return self._get_threshold_change("tail", threshold)

    def near_boundary(self, threshold: float | None = None) -> Change:
        """Return the change in the fraction of rows that are in the tail but are not errors.

        Parameters
        ----------
        threshold : float, optional
            A compared threshold. By default, the smallest non-negative one.

        Returns
        -------
        Change
        """
        return self._get_threshold_change("near_boundary", threshold)

    def fragile(self, threshold: float | None = None) -> Change:
        """Return the change in the fraction of decisions that a refit could flip.

        Parameters
        ----------
        threshold : float, optional
            A compared threshold. By default, the smallest non-negative one.

        Returns
        -------
        Change
        """
        return self._get_threshold_change("fragile", threshold)

    @property
    def has_loss(self) -> bool:
        """Whether both sides have an exponential loss."""
        return all(side.log_exp_loss is not None for side in self.sides)

    @property
    def exp_loss(self) -> Change:
        """The change in the exponential loss: `loss_in_errors` plus `loss_in_correct`."""
        return self.changes.get(("exp_loss", None)) or self._scale_losses(1.0, 1.0)

    @property
    def loss_in_errors(self) -> Change:
        """The part of the exponential loss that each side's errors contribute."""
        return self._scale_losses(*(side.error_loss_share or 0.0 for side in self.sides))

    @property
    def loss_in_correct(self) -> Change:
        """The part of the exponential loss that each side's correct rows contribute."""
        return self._scale_losses(*(1 - (side.error_loss_share or 0.0) for side in self.sides))

    @property
    def sentences(self) -> tuple[str, ...]:
        """The comparison as text. Only a significant difference is described as a change."""
        return tuple(tables.describe_comparison(self))

    def build_table(self) -> TextTable:
        return tables.tabulate_comparison(self)

    def _get_change(self, metric: str, requirement: str) -> Change:
        if (metric, None) not in self.changes:
            raise InputError(f"Comparing the {tables.METRIC_TITLES[metric]} needs {requirement}.")
        return self.changes[metric, None]

    def _get_threshold_change(self, metric: str, threshold: float | None) -> Change:
        threshold = get_main_threshold(self.thresholds) if threshold is None else threshold
        if (metric, threshold) not in self.changes:
            raise InputError(f"The threshold {threshold} was not compared. Pass it in thresholds.")
        return self.changes[metric, threshold]

    def _scale_losses(self, *factors: float) -> Change:
        """Return each side's exponential loss multiplied by its factor."""
        if not self.has_loss:
            raise InputError("A loss needs raw margins: pass total_weight to from_normalized.")
        with np.errstate(over="ignore", divide="ignore"):
            log_exp_losses = np.array([side.log_exp_loss for side in self.sides]) + np.log(factors)
            return Change(*np.exp(log_exp_losses).tolist())


def _compare_traces(
    a: Trace, b: Trace, at_round: AtRound, thresholds: Thresholds, scale: Scale | None
) -> Comparison:
    """Compare two traces at `at_round` with unpaired tests, requiring equal scales."""
    if a.scale != b.scale:
        raise InputError(
            f"The scales differ ({format_values([a.scale, b.scale])}). "
            "Trace both with the same scale, or compare two results of mb.margins."
        )
    require_same("scales", a.scale, scale or a.scale)
    if thresholds is None:
        require_same("thresholds", list(a.thresholds), list(b.thresholds))
    thresholds = a.scale.check_thresholds(a.thresholds if thresholds is None else thresholds)
    round_a, round_b = at_round if isinstance(at_round, tuple | list) else (at_round, at_round)
    changes: dict[ChangeKey, Change] = {}
    for key in _list_fraction_keys(thresholds):
        fractions = _get_fraction(a, key, round_a), _get_fraction(b, key, round_b)
        changes[key] = compare_unpaired_fractions(fractions, (a.effective_size, b.effective_size))
    for metric in _list_common_metrics(a, b):
        estimates = a.estimate_metric(metric, round_a), b.estimate_metric(metric, round_b)
        change = compare_unpaired_means(*estimates)
        if not math.isnan(change.before + change.after):  # Rows of one class have no AUC.
            changes[metric, None] = change
    sides = Side.from_trace(a, round_a), Side.from_trace(b, round_b)
    return Comparison(sides, a.scale, thresholds, False, _with_cost(changes, a, b))


def _compare_margins(
    a: Margins, b: Margins, thresholds: Thresholds, scale: Scale | None, paired: bool | None
) -> Comparison:
    """Test each metric's change, paired by default if both have the same `sample_key`."""
    scale = scale or _find_common_scale(a, b, thresholds is not None)
    if scale is None:
        thresholds = ()
    else:
        requested_thresholds = scale.default_thresholds if thresholds is None else thresholds
        thresholds = scale.check_thresholds(requested_thresholds)
    paired = a.sample_key == b.sample_key if paired is None else bool(paired)
    if paired:
        _require_same_rows(a, b)

    changes: dict[ChangeKey, Change] = {}
    for key in _list_fraction_keys(thresholds):
        mask_a, mask_b = _compute_mask(a, key, scale), _compute_mask(b, key, scale)
        if paired:
            changes[key] = compare_paired_fractions(mask_a, mask_b, a.weights, a.variance_weights)
        else:
            effective_sizes = a.effective_size, b.effective_size
            fractions = a.compute_fraction(mask_a), b.compute_fraction(mask_b)
            changes[key] = compare_unpaired_fractions(fractions, effective_sizes)
    for metric in _list_common_metrics(a, b):
        changes[metric, None] = _compare_metric(a, b, metric, paired)

    deltas = None
    if a.has_raw and b.has_raw:
        losses = a.losses, b.losses
        if paired:
            changes["exp_loss", None] = compare_paired_means(*losses, a.weights, a.variance_weights)
            with np.errstate(invalid="ignore"):
                deltas = as_readonly((losses[1] - losses[0]) * a.weights / a.weights.sum())
        else:
            estimate_a = estimate_mean(losses[0], a.weights, a.variance_weights)
            estimate_b = estimate_mean(losses[1], b.weights, b.variance_weights)
            changes["exp_loss", None] = compare_unpaired_means(estimate_a, estimate_b)
    sides = Side.from_margins(a), Side.from_margins(b)
    swapped = _count_swaps(a, b) if paired else None
    return Comparison(sides, scale, thresholds, paired, _with_cost(changes, a, b), swapped, deltas)


def _find_common_scale(a: Margins, b: Margins, has_thresholds: bool) -> Scale | None:
    """Return the scale on which to compare tails, or None if no tail can be compared."""
    lacks_model = a.predictions is None or b.predictions is None
    if a.scale != b.scale and not (has_thresholds or lacks_model):
        return None
    both_have_raw = a.has_raw and b.has_raw
    if lacks_model and has_thresholds and both_have_raw and Scale.RAW in (a.scale, b.scale):
        return Scale.NORMALIZED  # As in `Margins.tail`, a threshold is raw only with scale="raw".
    require_same("scales", a.scale, b.scale)
    return a.scale


def _require_same_rows(a: Margins, b: Margins) -> None:
    """Require equal weights, labels and `weights_are_counts` for a paired comparison."""
    has_classes = a.predictions is not None and b.predictions is not None
    has_same_weights = np.array_equal(a.weights, b.weights)
    if not has_same_weights or (has_classes and not np.array_equal(a.labels, b.labels)):
        raise InputError(
            "A paired comparison needs the same rows with the same weights and labels."
        )
    flags = (side.conventions.weights_are_counts for side in (a, b))
    require_same("values of weights_are_counts", *flags)


def _list_fraction_keys(thresholds: tuple[float, ...]) -> list[ChangeKey]:
    keys: list[ChangeKey] = [("error", None), *(("tail", value) for value in thresholds)]
    metrics = "near_boundary", "fragile"
    return keys + [(metric, value) for value in thresholds if value >= 0 for metric in metrics]


def _get_fraction(trace: Trace, key: ChangeKey, at_round: int | None) -> float:
    metric, threshold = key
    fractions = trace.error if threshold is None else getattr(trace, metric)(threshold)
    return float(fractions[trace.round_index(at_round)])


def _compute_mask(margins: Margins, key: ChangeKey, scale: Scale | None) -> Bools:
    """Return the mask of rows that count towards the fraction named by `key`."""
    metric, threshold = key
    if threshold is None:
        return margins.is_error
    if metric == "fragile":
        return margins.is_fragile(threshold, scale)
    in_tail = margins.in_tail(threshold, scale)
    return in_tail if metric == "tail" else in_tail & ~margins.is_error


def _list_common_metrics(a: Margins | Trace, b: Margins | Trace) -> list[str]:
    """Return the means that both sides have. The cost needs the same error costs on both."""
    has_classes = all(isinstance(side, Trace) or side.predictions for side in (a, b))
    costs_a, costs_b = (side.conventions.get_error_costs(2) for side in (a, b))
    availability = {
        "log_loss": a.has_log_loss and b.has_log_loss,
        "auc": a.has_auc and b.has_auc,
        "cost": has_classes and np.allclose(costs_a, costs_b, 1e-9) and not _has_unit_costs(a),
    }
    return [metric for metric, is_available in availability.items() if is_available]


def _has_unit_costs(side: Margins | Trace) -> bool:
    return bool((side.conventions.get_error_costs(2) == 1).all())


def _with_cost(
    changes: dict[ChangeKey, Change], a: Margins | Trace, b: Margins | Trace
) -> Mapping[ChangeKey, Change]:
    if _has_unit_costs(a) and _has_unit_costs(b):
        changes["cost", None] = changes["error", None]
    return changes


def _compare_metric(a: Margins, b: Margins, metric: str, paired: bool) -> Change:
    """Test the change in AUC, cost or log loss, using per-row differences if `paired`."""
    if not paired:
        return compare_unpaired_means(a.estimate_metric(metric), b.estimate_metric(metric))
    weights = a.weights, a.variance_weights
    if metric == "auc":
        auc_change = estimate_auc(b.placements - a.placements, a.labels == 1, *weights)
        return run_t_test(a.auc, b.auc, auc_change.variance, auc_change.size)
    if metric == "cost":
        return compare_paired_means(a.costs, b.costs, *weights)
    return compare_paired_means(a.log_losses, b.log_losses, *weights)


def _count_swaps(a: Margins, b: Margins) -> Swaps:
    """Sum the weights of the rows whose prediction differs, is fixed or is broken in `b`."""
    fixed, broken = a.is_error & ~b.is_error, b.is_error & ~a.is_error
    is_diff = fixed | broken
    if a.predictions is not None and b.predictions is not None:
        is_diff |= a.predictions.predicted != b.predictions.predicted
    total, n_fixed, n_broken = (float(a.weights[rows].sum()) for rows in (is_diff, fixed, broken))
    return Swaps(total, n_fixed, n_broken, a.compute_fraction(is_diff))


class FeatureChange(NamedTuple):
    """One feature's contribution to the change between two samples.

    Attributes
    ----------
    feature : str
        Its name.
    change : Change
        Its mean contribution on each side, with the interval and p-value of their difference.
    is_clear : bool
        Whether the p-value is below 0.05 divided by the number of features that were tested.
    label : object
        The class, if multiclass scores are compared; else None.
    """

    feature: str
    change: Change
    is_clear: bool
    label: Category | None = None

    @property
    def name(self) -> str:
        """The feature, and the class if there is one.

        Returns
        -------
        str
        """
        return self.feature if self.label is None else f"{self.feature}, for {self.label}"


@dataclass(frozen=True, eq=False, repr=False)
class ContributionComparison(Printable):
    """The result of `compare` for two `Contributions`. Each change is the second minus the first.

    Attributes
    ----------
    quantity : {"margin", "score"}
        The mean margin is compared if both sides have labels, and otherwise the mean score.
    names : tuple of str
        The display names of the two sides.
    changes : tuple of FeatureChange
        Every feature, in descending order of its absolute change in standard errors.
    base, total : Change or None
        The change in the base, and the total change: the base's plus the features'. They are None
        for multiclass scores.
    """

    quantity: Quantity
    scale: Scale
    names: tuple[str, str]
    changes: tuple[FeatureChange, ...]
    base: Change | None
    total: Change | None
    notes: tuple[str, ...]

    def leading(self, n: int | None = 5) -> tuple[FeatureChange, ...]:
        """Return the features whose change is significant after Bonferroni's correction.

        Parameters
        ----------
        n : int, optional
            The maximum number of features; None for all.

        Returns
        -------
        tuple of FeatureChange
            In the order of `changes`. It is empty if no change is significant.
        """
        return tuple(item for item in self.changes if item.is_clear)[:n]

    def change_of(self, feature: str, label: Category | None = None) -> Change:
        """Return one feature's change.

        Parameters
        ----------
        feature : str
            Its name.
        label : object, optional
            The class, if multiclass scores are compared.

        Returns
        -------
        Change
        """
        changes = {item.label: item.change for item in self.changes if item.feature == feature}
        if not changes:
            features = list(dict.fromkeys(item.feature for item in self.changes))
            raise make_unknown_column_error(str(feature), features)
        if label not in changes:
            expected = "None here" if None in changes else "one of the model's classes"
            raise InputError(Parameter("label"), f" must be {expected}; got {label!r}.")
        return changes[label]

    def to_frame(self) -> Any:
        """Return `changes` as a data frame.

        Returns
        -------
        pandas.DataFrame
            The columns `feature`, `before`, `after`, `change`, the interval's `low` and `high`,
            `p_value` and `is_clear`. For multiclass scores, `class` follows `feature`.
        """
        import pandas as pd

        records = [
            (*change[:2], change.change, *(change.interval or (None, None)), change.p_value)
            for _, change, _, _ in self.changes
        ]
        columns = ["before", "after", "change", "low", "high", "p_value"]
        frame = pd.DataFrame(records, columns=columns, dtype=float)
        frame.insert(0, "feature", [item.feature for item in self.changes])
        if self.total is None:
            frame.insert(1, "class", [item.label for item in self.changes])
        return frame.assign(is_clear=[item.is_clear for item in self.changes])

    @property
    def title(self) -> str:
        """The heading of the table and the figure.

        Returns
        -------
        str
        """
        name_a, name_b = self.names
        return f"The change in mean {self.scale} {self.quantity} from {name_a} to {name_b}"

    def build_table(self) -> TextTable:
        return tables.tabulate_feature_changes(self)


def _compare_contributions(a: Contributions, b: Contributions) -> ContributionComparison:
    """Decompose the change from `a` to `b` by feature, treating the two samples as independent."""
    _require_comparable(a, b)
    quantity: Quantity = "margin" if a.has_labels and b.has_labels else "score"
    sums_a, sums_b = _expand_sums(a, quantity), _expand_sums(b, quantity)

    def compare_term(output: int, term: int) -> Change:
        """Test the difference between the two samples' means of one term of `output`."""
        if not (sums_a[output, term].any() or sums_b[output, term].any()):
            return Change(0.0, 0.0)  # The model does not use the feature, so nothing is tested.
        return compare_unpaired_means(
            a.moments.estimate_mean(sums_a[output, term], a.conventions.weights_are_counts),
            b.moments.estimate_mean(sums_b[output, term], b.conventions.weights_are_counts),
        )

    is_multiclass = len(sums_a) > 1
    tests = [
        (feature, compare_term(output, term), label)
        for term, feature in enumerate(a.model.names or b.features)
        for output, label in enumerate(a.classes if is_multiclass else (None,))
    ]
    n_tests = sum(change.p_value is not None for _, change, _ in tests)
    changes = [
        FeatureChange(feature, change, _is_significant(change, n_tests), label)
        for feature, change, label in tests
    ]
    changes.sort(key=_get_sort_key)
    names = _format_side_names(a, b)
    base = None if is_multiclass else compare_term(0, BASE)
    total = None if is_multiclass else compare_term(0, TOTAL)
    notes = tables.describe_sides(a, b, names)
    return ContributionComparison(quantity, a.scale, names, tuple(changes), base, total, notes)


def _require_comparable(a: Contributions, b: Contributions) -> None:
    """Require equal scales, classes and features, and covers not counted on either sample."""
    require_same("scales", a.scale, b.scale)
    require_same("classes", list(a.classes), list(b.classes))
    require_same("numbers of features", len(a.features), len(b.features))
    if a.model.names and b.model.names:
        for feature_a, feature_b in zip(a.features, b.features, strict=True):
            require_same("features", feature_a, feature_b)
    if "sample" in (a.covers, b.covers):
        raise InputError(
            "The model holds no covers, so they were counted on a compared sample, which hides "
            "the difference between the samples. For both sides, pass the training rows as ",
            Parameter("background", owner="contributions"),
            ".",
        )


def _expand_sums(side: Contributions, quantity: Quantity) -> Floats:
    """Return the sums of `side` with a term for every feature, 0 for those that are unused."""
    sums = side.moments.margin if quantity == "margin" else side.moments.score
    assert sums is not None
    expanded_sums = np.zeros((len(sums), len(side.features) + 2, N_SUMS))
    expanded_sums[:, np.append(side.model.used, [BASE, TOTAL])] = sums
    return expanded_sums


def _format_side_names(a: Contributions, b: Contributions) -> tuple[str, str]:
    if a.round != b.round:
        return f"{a.label}, round {a.round}", f"{b.label}, round {b.round}"
    return (a.label, b.label) if a.label != b.label else ("first", "second")


def _is_significant(change: Change, n_tests: int) -> bool:
    """Return whether `change` is significant after Bonferroni's correction for `n_tests`."""
    return change.is_finding and (change.p_value or 0.0) * n_tests < SIGNIFICANCE


def _get_sort_key(item: FeatureChange) -> tuple[bool, float, float]:
    """Order by significance, then by the change in interval widths, as p-values can underflow."""
    change = item.change
    n_widths = 0.0
    if change.interval is not None and not change.is_unchanged:
        low, high = change.interval
        n_widths = abs(change.change) / (high - low) if high > low else math.inf
    return not item.is_clear, -n_widths, -abs(change.change)
