"""A model defined by a weight and a column of votes for each round."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from marginboost.ensemble.info import ModelInfo
from marginboost.ensemble.leaves import Leaves
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.protocol import Model
from marginboost.ensemble.staged import StagedScores
from marginboost.sources.batches import is_dask, is_file
from marginboost.sources.columns import (
    Categorical,
    Category,
    as_array,
    read_categories,
    sort_categories,
)
from marginboost.sources.table import as_table
from marginboost.utils.arrays import Array, Floats, Ints, as_readonly
from marginboost.utils.errors import InputError, format_values

_INFO = ModelInfo("weighted votes", is_voting=True)
_SIGNS = (-1, 1)


@dataclass(frozen=True, eq=False)
class Votes:
    """Weighted voters. Trace them with a matrix of votes, one column per round, as `X`.

    A vote is a class label. With the labels -1 and 1, it may also be a confidence between them.

    Attributes
    ----------
    weights : object
        Each round's weight, alpha. It may be 0, but not negative.
    classes : list of labels, optional
        The labels. By default, those among the votes and the true labels.

    Examples
    --------
    >>> import marginboost as mb
    >>> mb.margins(mb.Votes([0.5, 0.7, 0.4]), [[1, 1, -1], [-1, 1, -1]], [1, -1]).raw.round(2)
    array([0.8, 0.2])
    """

    weights: Any
    classes: Sequence[Category] | None = None

    def __post_init__(self) -> None:
        weights = as_readonly(np.array(self.weights, np.float64))
        if weights.ndim != 1 or not len(weights):
            shape = weights.shape
            raise InputError(f"weights must be 1-D with one value per round; got shape {shape}.")
        if not (np.isfinite(weights) & (weights >= 0)).all():
            values = format_values(weights.tolist())
            raise InputError(f"Vote weights must be finite and not negative: {values}.")
        object.__setattr__(self, "weights", weights)

    def build_model(self, votes: Any, y: Any) -> Model:
        """Return the model for `votes`. Without `classes`, infer them from `votes` and `y`."""
        if self.classes is not None:
            return self._build_ensemble(tuple(np.asarray(self.classes, object).tolist()))
        if y is None or isinstance(y, str) or is_file(votes) or is_dask(votes):
            raise InputError("Unless the votes and y are separate arrays, pass classes to Votes.")
        matrix = _as_vote_matrix(votes, len(self.weights))
        labels = set(read_categories(y, "y").list_observed())
        if labels <= set(_SIGNS) and matrix.dtype.kind in "iuf":
            magnitudes = np.abs(matrix)
            if (magnitudes == 1).all():
                return self._build_ensemble(_SIGNS)
            if (magnitudes <= 1).all() and (-1 in labels or (matrix < 0).any()):
                total_weight = np.cumsum(self.weights)
                return StagedScores(self._iter_staged_scores, total_weight, _SIGNS, info=_INFO)
        voted_labels = set(_read_votes(matrix).list_observed())
        if len(labels) > 1 and voted_labels - labels and labels - voted_labels:
            raise InputError(
                f"The votes ({format_values(sort_categories(voted_labels))}) and the labels "
                f"({format_values(sort_categories(labels))}) are coded differently. "
                "If that is intended, pass classes to Votes."
            )
        return self._build_ensemble(sort_categories(voted_labels | labels))

    def _iter_staged_scores(self, votes: Any) -> Iterator[Floats]:
        matrix = _as_vote_matrix(votes, len(self.weights))
        score = np.zeros(len(matrix))
        for column, weight in zip(matrix.T, self.weights, strict=True):
            score = score + weight * column
            yield score

    def _build_ensemble(self, classes: tuple[Category, ...]) -> Ensemble:
        if len(classes) < 2:
            raise InputError(f"The only label is {format_values(classes)}. Pass classes to Votes.")
        leaves = build_class_leaves(self.weights, len(classes))
        return Ensemble(_VoteReader(classes, len(self.weights)), leaves, classes, None, _INFO)


@dataclass(frozen=True)
class _VoteReader:
    classes: tuple[Category, ...]
    n_rounds: int

    def __call__(self, votes: Any, /) -> Ints:
        matrix = _as_vote_matrix(votes, self.n_rounds)
        if len(self.classes) == 2 and matrix.dtype.kind in "iuf":
            is_positive = matrix == self.classes[1]
            if (is_positive | (matrix == self.classes[0])).all():
                return np.asarray(is_positive.T, np.uint8)
        vote_column = _read_votes(matrix)
        class_indices = {label: index for index, label in enumerate(self.classes)}
        if unknown := [vote for vote in vote_column.list_observed() if vote not in class_indices]:
            labels = format_values(self.classes)
            raise InputError(f"The vote {format_values(unknown)} is not one of {labels}.")
        code_map = [class_indices.get(vote, 0) for vote in vote_column.categories]
        return vote_column.recode(code_map, 0, np.uint32).reshape(matrix.shape).T


def build_vote_leaves(leaf_start: Ints, vote: Ints, alphas: Floats, n_classes: int) -> Leaves:
    """Return leaves for one tree per round. Each leaf adds its round's weight to class `vote`."""
    value = np.repeat(alphas, np.diff(leaf_start))[:, None]
    rounds = np.arange(len(leaf_start))
    return Leaves.from_class_scores(rounds, leaf_start, value, vote, np.zeros(n_classes))


def build_class_leaves(alphas: Floats, n_classes: int) -> Leaves:
    """Return leaves for voters that are not trees: the leaf index is the predicted class index."""
    leaf_start = np.arange(len(alphas) + 1) * n_classes
    vote = np.tile(np.arange(n_classes), len(alphas))
    return build_vote_leaves(leaf_start, vote, alphas, n_classes)


def _as_vote_matrix(votes: Any, n_rounds: int) -> Array:
    table = as_table(votes)
    if table.n_columns != n_rounds:
        raise InputError(f"There are {n_rounds} weights but {table.n_columns} columns of votes.")
    return as_array(table.data.toarray() if table.is_sparse else table.data)


def _read_votes(matrix: Array) -> Categorical:
    vote_column = read_categories(matrix.ravel(), "The votes")
    if (vote_column.codes < 0).any():
        raise InputError("A vote is missing.")
    return vote_column
