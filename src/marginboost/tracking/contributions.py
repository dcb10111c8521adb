"""`contributions` and its results: each score and margin, decomposed by feature."""

from dataclasses import dataclass, fields
from functools import cached_property, reduce
from numbers import Integral
from typing import Any, Literal

import numpy as np

from marginboost.ensemble.forest import Forest
from marginboost.ensemble.leaves import Leaves
from marginboost.ensemble.predictor import TreePredictor
from marginboost.sources.batches import make_no_rows_error
from marginboost.sources.columns import Category, is_pandas
from marginboost.sources.schema import Feature
from marginboost.tracking.attribution import (
    BASE,
    SUM_ABS,
    SUM_WX,
    BatchResult,
    CoverSource,
    Moments,
    RowArrays,
    prepare_attribution,
    to_margin_terms,
)
from marginboost.tracking.conventions import Conventions, ConventionsMixin, Role
from marginboost.tracking.scales import Scale
from marginboost.tracking.tables import tabulate_contributions, tabulate_row_contributions
from marginboost.utils.arrays import Floats, Ints, as_readonly
from marginboost.utils.errors import InputError, Parameter, make_parameter_error, require_choice
from marginboost.utils.formatting import format_number
from marginboost.utils.parallel import resolve_n_threads
from marginboost.utils.text_table import Printable, TextTable

type Quantity = Literal["score", "margin"]


def contributions(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    at_round: int | None = None,
    scale: str | None = None,
    rows: bool = True,
    role: Role | None = None,
    name: str | None = None,
    sample_weight: Any = None,
    weights_are_counts: bool = False,
    cutoff: float | str | None = None,
    offset: Any = None,
    background: Any = None,
    n_jobs: int | None = None,
) -> Contributions:
    """Decompose each row's score and margin by feature, using exact Shapley values.

    The values are path-dependent: where a feature is omitted, a row takes both branches of its
    splits, in proportion to the nodes' covers. With the base, they sum to the score.

    Parameters
    ----------
    model : object
        A fitted model of trees, or the path of a saved one.
    X : object
        The rows: a table in memory, a path, a `DataFile` or a Dask collection.
    y : array-like or str, optional
        The labels, or their column. Without them, a row's margin is its predicted class's.
    at_round : int, optional
        The round to explain. By default, the one with which the model predicts.
    scale : {"log-odds", "normalized", "raw"}, optional
        The scale of the values. By default, the model's default scale, as in `margins`.
    rows : bool
        Whether to keep each row's values. Without them, memory does not grow with the rows.
    role : {"train", "validation", "held-out"}, optional
        How the sample was used.
    name : str, optional
        The sample's name in tables and figures.
    sample_weight : array-like or str, optional
        The rows' weights in the means, or their column.
    weights_are_counts : bool
        Whether intervals treat a row of weight k as k rows.
    cutoff : float or "base-rate", optional
        The probability from which margins are measured. It shifts only their base.
    offset : array-like or str, optional
        An initial score for each row, in the library's units. It is part of the base.
    background : object, optional
        Rows on which to count the covers, instead of using the model's. A model without covers
        uses `X` by default.
    n_jobs : int, optional
        The number of threads; all cores by default. Results do not depend on it.

    Returns
    -------
    Contributions

    Examples
    --------
    >>> from marginboost import AdaBoostClassifier
    >>> X, y = [[0, 5], [1, 5], [2, 5], [3, 5]], ["no", "no", "yes", "yes"]
    >>> result = contributions(AdaBoostClassifier().fit(X, y), X, y)
    >>> result.values[:, 0].tolist(), result.mean_margin.tolist()
    ([-1.0, -1.0, 1.0, 1.0], [1.0, 0.0])
    """
    from marginboost.tracking.engine.inputs import ModelOnSample

    require_choice("rows", rows, (True, False))
    n_threads = resolve_n_threads(n_jobs)
    sample = ModelOnSample(model, X, y, sample_weight, offset, cutoff, n_threads)
    conventions = Conventions(
        role=role, name=name, cutoff=sample.cutoff, weights_are_counts=weights_are_counts
    )
    task = prepare_attribution(
        sample, at_round, scale=scale, background=background, keeps_rows=rows, n_threads=n_threads
    )
    source, prepare = sample.source, task.model.prepare_rows
    if rows:
        batches = list(source.map_prepared(prepare, task, n_threads))
        merged_result = reduce(BatchResult.merge_moments, batches)
        arrays = [batch.rows.to_tuple() for batch in batches if batch.rows]
    else:
        merged_result = source.reduce_prepared(prepare, task, BatchResult.merge_moments, n_threads)
    if not merged_result.moments.weight:
        raise make_no_rows_error()
    truncated_model = task.model.truncate_rounds(task.round)
    features = merged_result.names, merged_result.columns, task.explainer.features
    trees = truncated_model.forest if rows else None, truncated_model.leaves
    model_data = ExplainedModel(*features, truncated_model.classes, *trees, task.unit, task.shift)
    return Contributions(
        task.scale,
        task.round,
        conventions,
        task.covers,
        index=X.index if rows and is_pandas(X, "DataFrame") else None,
        notes=task.notes,
        model=model_data,
        moments=merged_result.moments,
        row_arrays=RowArrays.from_batches(arrays) if rows else None,
    )


@dataclass(frozen=True)
class ExplainedModel:
    """The parts of the model that a result stores, up to the explained round."""

    names: tuple[str, ...] | None  # The feature names, if the model or the table has any.
    columns: tuple[Feature, ...]
    used: Ints  # The indices of the features that can have a contribution.
    classes: tuple[Category, ...]
    forest: Forest | None  # None if only the model's library can evaluate the trees.
    leaves: Leaves
    unit: float  # The raw value of 1 on the result's scale.
    shift: float  # The shift that the cutoff adds to the raw score.


@dataclass(frozen=True, eq=False, repr=False)
class Contributions(ConventionsMixin, Printable):
    """The result of `contributions`: each feature's Shapley value in each row.

    With `rows=False` it has only the means, and can still be printed, plotted and compared.

    Attributes
    ----------
    scale : Scale
        The scale of every value.
    round : int
        The explained round.
    covers : {"model", "background", "sample"}
        The source of the node covers.
    index : object
        The data frame's index, or None.
    notes : tuple of str
        Caveats about the values.
    """

    # Pickles store the fields in this order.
    scale: Scale
    round: int
    conventions: Conventions
    covers: CoverSource
    index: Any
    notes: tuple[str, ...]
    model: ExplainedModel
    moments: Moments
    row_arrays: RowArrays | None

    def __reduce__(self) -> tuple[Any, ...]:
        return Contributions, tuple(getattr(self, item.name) for item in fields(self))

    @cached_property
    def features(self) -> tuple[str, ...]:
        """The feature names; x0, x1 and so on if there are none."""
        return resolve_feature_names(self.model.names, len(self.model.columns))

    @property
    def classes(self) -> tuple[Category, ...]:
        """The labels. With two, the score is for the second."""
        return self.model.classes

    @property
    def n_rows(self) -> int:
        """The number of rows with nonzero weight."""
        return self.moments.n_rows

    @property
    def effective_size(self) -> float:
        """The sample size for intervals and tests: Kish's, or the total weight of counts."""
        return self.moments.get_effective_size(self.conventions.weights_are_counts)

    @property
    def has_labels(self) -> bool:
        """Whether the rows have labels."""
        return self.moments.margin is not None

    @property
    def values(self) -> Floats:
        """The contributions to the score.

        Returns
        -------
        ndarray of shape (rows, features) or (rows, features, classes)
        """
        return _to_class_last(self._rows.values)

    @property
    def base(self) -> Floats:
        """The score minus the contributions. It varies between rows only with offsets.

        Returns
        -------
        ndarray of shape (rows,) or (rows, classes)
        """
        return _to_class_last(self._rows.base)

    @cached_property
    def margin(self) -> Floats:
        """The margin contributions. Without labels, they are for the predicted class.

        Returns
        -------
        ndarray of shape (rows, features)
        """
        rows = self._rows
        return as_readonly(to_margin_terms(rows.values, rows.target, rows.runner_up)).T

    @cached_property
    def margin_base(self) -> Floats:
        """Each row's margin minus its margin contributions. It includes the cutoff.

        Returns
        -------
        ndarray of shape (rows,)
        """
        rows = self._rows
        base = rows.base + self.model.shift / self.model.unit
        return as_readonly(to_margin_terms(base[:, None], rows.target, rows.runner_up)[0])

    @property
    def mean(self) -> Floats:
        """The mean contribution to the score.

        Returns
        -------
        ndarray of shape (features,) or (features, classes)
        """
        return _to_class_last(self._compute_means(self.moments.score, SUM_WX))

    @property
    def mean_margin(self) -> Floats:
        """The mean margin contribution of each feature. It needs labels.

        Returns
        -------
        ndarray of shape (features,)
        """
        if self.moments.margin is None:
            raise InputError("The mean margin needs labels: pass ", Parameter("y"), ".")
        return _to_class_last(self._compute_means(self.moments.margin, SUM_WX))

    @property
    def importance(self) -> Floats:
        """The mean absolute contribution of each feature to the score, summed over the classes.

        Returns
        -------
        ndarray of shape (features,)
        """
        return as_readonly(self._compute_means(self.moments.score, SUM_ABS).sum(axis=0))

    def row(self, position: int) -> RowContributions:
        """Decompose one row's margin by feature and by round.

        Parameters
        ----------
        position : int
            The row's position in the sample, from 0.

        Returns
        -------
        RowContributions
        """
        rows = self._rows
        is_integer = isinstance(position, Integral) and not isinstance(position, bool)
        if not is_integer or not 0 <= position < len(rows.target):
            raise make_parameter_error("position", f"from 0 to {len(rows.target) - 1:,}", position)
        row = slice(position, position + 1)
        classes = rows.target[row], rows.runner_up[row]
        data: list[Any] = [None] * len(self.features)
        for term, feature in enumerate(self.model.used.tolist()):
            (data[feature],) = _decode_values(rows.data[term, row], self.model.columns[feature])
        return RowContributions(
            name=position if self.index is None else self.index[row].tolist()[0],
            label=self.classes[rows.target[position]],
            rival=self.classes[rows.runner_up[position]],
            scale=self.scale,
            features=self.features,
            data=tuple(data),
            base=float(self.margin_base[position]),
            by_feature=to_margin_terms(rows.values[:, :, row], *classes)[:, 0],
            by_round=to_margin_terms(self._compute_round_scores(row)[:, :, None], *classes)[:, 0],
            notes=self.notes,
        )

    def to_frame(self, of: Quantity = "score") -> Any:
        """Return the contributions as a data frame with the sample's index.

        Parameters
        ----------
        of : {"score", "margin"}
            Whether to return `values` or `margin`.

        Returns
        -------
        pandas.DataFrame
            With a column for each feature, or for multiclass scores for each class and feature.
        """
        import pandas as pd

        values, _ = self._get_values_and_base(of)
        columns = pd.Index(self.features, name="feature")
        if values.ndim == 3:
            names = ["class", "feature"]
            columns = pd.MultiIndex.from_product([self.classes, self.features], names=names)
            values = values.T.reshape(len(columns), -1).T
        return pd.DataFrame(values, self.index, columns, copy=True)

    def to_shap(self, of: Quantity = "score") -> Any:
        """Convert the contributions for the plots of the `shap` package.

        Parameters
        ----------
        of : {"score", "margin"}
            Whether to return `values` or `margin`.

        Returns
        -------
        shap.Explanation
            Its `data` holds the features as encoded for the model, so a category is its code and
            an unused feature is NaN. Its `display_data` has the decoded categories.
        """
        values, base = self._get_values_and_base(of)
        try:
            from shap import Explanation
        except ImportError as error:
            raise ImportError("to_shap needs the shap package: pip install shap") from error

        data = np.full(values.shape[:2], np.nan)
        data[:, self.model.used] = self._rows.data.T
        display_data = None
        for feature in self.model.used.tolist():
            column = self.model.columns[feature]
            if column.levels is not None or column.is_time:
                display_data = data.astype(object) if display_data is None else display_data
                display_data[:, feature] = _decode_values(data[:, feature], column)
        return Explanation(
            values.copy(),
            base.copy(),
            data,
            display_data,
            feature_names=list(self.features),
            output_names=list(map(str, self.classes)) if values.ndim == 3 else None,
        )

    def build_table(self) -> TextTable:
        return tabulate_contributions(self)

    @property
    def _rows(self) -> RowArrays:
        if self.row_arrays is None:
            message = "These contributions keep only their means. For each row's values, use "
            raise InputError(message, Parameter("rows", True), ".")
        return self.row_arrays

    def _get_values_and_base(self, quantity: Quantity) -> tuple[Floats, Floats]:
        require_choice("of", quantity, ("score", "margin"))
        return (self.values, self.base) if quantity == "score" else (self.margin, self.margin_base)

    def _compute_means(self, sums: Floats, sum_index: int) -> Floats:
        """Return means of shape (n_outputs, n_features), with 0 for unused features."""
        means = np.zeros((len(sums), len(self.features)))
        means[:, self.model.used] = sums[:, :BASE, sum_index] / self.moments.weight
        return as_readonly(means)

    def _compute_round_scores(self, row: slice) -> Floats:
        """Return each round's increment to the scores of `row`, of shape (n_outputs, n_rounds)."""
        leaves = self.model.leaves
        leaf_indices = self._rows.leaves[:, row]
        if self.model.forest is not None:
            data = self._rows.data[:, row].copy()
            leaf_indices = TreePredictor(self.model.forest).find_leaves(data)
        leaf = leaves.leaf_start[:-1] + leaf_indices[: leaves.n_trees, 0]
        rounds = np.repeat(np.arange(leaves.n_rounds), np.diff(leaves.round_start))
        outputs = leaves.output[leaf, None] + np.arange(leaves.value.shape[1])
        scores = np.zeros((leaves.n_outputs, leaves.n_rounds))
        np.add.at(scores, (outputs, rounds[:, None]), leaves.value[leaf])
        return scores / self.model.unit


def resolve_feature_names(names: tuple[str, ...] | None, n_features: int) -> tuple[str, ...]:
    """Return `names`, or else scikit-learn's default names."""
    return names or tuple(f"x{index}" for index in range(n_features))


def _to_class_last(by_output: Floats) -> Floats:
    """Reverse the axes of `by_output`, dropping the output axis if its length is 1."""
    return by_output[0].T if len(by_output) == 1 else by_output.T


def _decode_values(encoded: Floats, column: Feature) -> list[Any]:
    """Return a feature's original values, with None for missing values and unknown categories."""
    if (categories := column.levels) is not None:
        codes = encoded.tolist()
        return [categories[int(code)] if 0 <= code < len(categories) else None for code in codes]
    if column.is_time:
        return list(encoded.astype("datetime64[us]").tolist())
    return [None if value != value else value for value in encoded.tolist()]


@dataclass(frozen=True, eq=False, repr=False)
class RowContributions(Printable):
    """The result of `Contributions.row`: one row's margin, decomposed by feature and by round.

    Attributes
    ----------
    name : object
        The row's label in the data frame's index, or else its position.
    label : object
        Its true class, or without labels its predicted class.
    rival : object
        The highest-scoring other class.
    features : tuple of str
        The model's features.
    data : tuple
        The row's value of each feature; None if it is missing or the feature is unused.
    by_feature : ndarray of shape (features,)
        Each feature's margin contribution. With `base`, they sum to `margin`.
    by_round : ndarray of shape (rounds,)
        Each round's increment to the score of `label` minus that of `rival`, from round 1. With
        the initial difference, they sum to `margin`.
    """

    name: Any
    label: Category
    rival: Category
    scale: Scale
    features: tuple[str, ...]
    data: tuple[Any, ...]
    base: float
    by_feature: Floats
    by_round: Floats
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "by_feature", as_readonly(self.by_feature))
        object.__setattr__(self, "by_round", as_readonly(self.by_round))

    @property
    def margin(self) -> float:
        """The row's margin.

        Returns
        -------
        float
            `base` plus the sum of `by_feature`.
        """
        return self.base + float(self.by_feature.sum())

    def find_largest(self, n: int) -> Ints:
        """Return the indices of the `n` nonzero contributions of largest magnitude, ascending."""
        indices = np.argsort(-np.abs(self.by_feature), kind="stable")[:n]
        indices = indices[self.by_feature[indices] != 0]
        return as_readonly(indices[np.argsort(self.by_feature[indices], kind="stable")])

    def to_frame(self) -> Any:
        """Return the features in ascending order of contribution.

        Returns
        -------
        pandas.DataFrame
            With the columns `feature`, `value` and `contribution`.
        """
        import pandas as pd

        values = pd.Series(self.data, dtype=object)
        columns = {"feature": self.features, "value": values, "contribution": self.by_feature}
        return pd.DataFrame(columns).sort_values("contribution", kind="stable", ignore_index=True)

    def describe_value(self, index: int) -> str:
        """Format the value of feature `index`, or return a dash if there is none."""
        value = self.data[index]
        if value is None:
            return "-"
        return f"{value:.7g}" if isinstance(value, float) else str(value)

    def describe_feature(self, index: int) -> str:
        """Format the name of feature `index`, with its value if there is one."""
        name = self.features[index]
        return name if self.data[index] is None else f"{name} = {self.describe_value(index)}"

    @property
    def title(self) -> str:
        """The heading of the table and the figure."""
        return (
            f"Row {self.name}: a {self.scale} margin of {format_number(self.margin)} "
            f"for class {self.label} over {self.rival}"
        )

    def build_table(self) -> TextTable:
        return tabulate_row_contributions(self)
