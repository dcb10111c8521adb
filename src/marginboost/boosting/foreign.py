"""Boosting any scikit-learn classifier that accepts `sample_weight`.

Stored pickles refer to `Voters` and `Raters` by module and name, so neither can be renamed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.tree import DecisionTreeClassifier

from marginboost.boosting.algorithms import (
    Candidate,
    Step,
    build_leaves,
    compute_prior_scores,
    compute_real_scores,
)
from marginboost.boosting.binning.training_stats import TrainingStats
from marginboost.boosting.data.shard import compute_log_factors
from marginboost.boosting.tree.weights import MIN_ERROR
from marginboost.ensemble.forest import Forest
from marginboost.ensemble.info import ModelInfo
from marginboost.ensemble.leaves import Leaves
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.protocol import Model
from marginboost.ensemble.staged import StagedScores
from marginboost.importers.sklearn.decision_trees import read_trees
from marginboost.sources.batches import Source
from marginboost.sources.schema import Feature, Schema
from marginboost.sources.table import as_table, take_rows
from marginboost.utils.arrays import Array, Floats, Ints, find_weighted_rows
from marginboost.utils.errors import InputError


@dataclass(frozen=True)
class FittedLearners:
    """Fitted weak learners, each with its learning rate. They predict class indices.

    `prior` holds the initial class scores of real AdaBoost, if any.
    """

    learners: tuple[Any, ...]
    rates: tuple[float, ...]
    schema: Schema
    prior: tuple[float, ...] = (0.0,)

    def append_learners(self, other: Self) -> Self:
        learners = self.learners + other.learners
        return replace(self, learners=learners, rates=self.rates + other.rates)

    def select_columns(self, X: Any) -> Any:
        """Return the training columns of `X`, in training order."""
        table = as_table(X)
        self.schema.locate_features(table)
        if table.names is None or self.schema.names in (None, table.names):
            return X
        import narwhals as nw

        return nw.from_native(X)[list(self.schema.names or ())].to_native()

    def read_forest(self) -> tuple[Forest, list[Array], Schema] | None:
        """Return the forest, its leaves' class fractions and its schema, if all are trees."""
        if not all(isinstance(learner, DecisionTreeClassifier) for learner in self.learners):
            return None
        forest, fractions, splits = read_trees(None, self.learners)
        # The learners read the user's values, so only their own encoders define categories.
        numeric = dict.fromkeys(self.schema.converted_indices, Feature())
        return forest, fractions, splits.update_schema(self.schema.with_features(numeric))


class Voters(FittedLearners):
    """A `LeafFinder` for discrete AdaBoost: a learner's leaf index is its predicted class."""

    def __call__(self, X: Any, /) -> Ints:
        X = self.select_columns(X)
        return np.array([learner.predict(X) for learner in self.learners], np.intp)

    def with_forest(self, model: Ensemble) -> Ensemble | None:
        """Return `model` with a `Forest`, or None unless all learners are trees."""
        if (trees := self.read_forest()) is None:
            return None
        forest, fractions, schema = trees
        class_leaves = model.leaves
        votes = np.concatenate([tree.argmax(axis=1) for tree in fractions])
        indices = np.repeat(class_leaves.leaf_start[:-1], np.diff(forest.leaf_start)) + votes
        value, output = class_leaves.value[indices], class_leaves.output[indices]
        leaves = replace(class_leaves, leaf_start=forest.leaf_start, value=value, output=output)
        return replace(model, trees=forest, leaves=leaves, schema=schema)


class Raters(FittedLearners):
    """Yields the cumulative scores of real AdaBoost after each learner."""

    def __call__(self, X: Any, /) -> Iterator[Floats]:
        X = self.select_columns(X)
        scores = np.array(self.prior)
        for learner, rate in zip(self.learners, self.rates, strict=True):
            scores = scores + compute_real_scores(learner.predict_proba(X), rate)
            yield scores

    def with_forest(self, model: StagedScores) -> Ensemble | None:
        """Return `model` as an `Ensemble`, or None unless all learners are trees."""
        if (trees := self.read_forest()) is None:
            return None
        forest, fractions, schema = trees
        value = np.concatenate(list(map(compute_real_scores, fractions, self.rates, strict=True)))
        leaves = Leaves.from_class_scores(
            np.arange(forest.n_trees + 1),
            forest.leaf_start,
            value,
            np.zeros(len(value), np.int32),
            np.broadcast_to(self.prior, value.shape[1]),
        )
        return Ensemble(forest, leaves, tuple(model.classes or ()), schema, model.info, model.live)


class SklearnLearner:
    """A `Learner` that fits a clone of `estimator` each round, and keeps log row weights.

    `real_rate` is the learning rate of real AdaBoost, or None for a voting algorithm.
    """

    n_tasks = 1
    conflict_fraction = 0.0

    def __init__(
        self,
        estimator: Any,
        source: Source,
        stats: TrainingStats,
        class_factors: Floats,
        real_rate: float | None,
        seed: int,
        previous: Model | None,
    ) -> None:
        if source.single_batch is None:
            raise InputError(f"{type(estimator).__name__} requires in-memory data to be boosted.")
        table, labels, weights = stats.read_batch(source.single_batch)
        kept_rows = find_weighted_rows(weights, table.n_rows)
        self._X = take_rows(source.single_batch.X, kept_rows)
        # Some learners are faster on CSC input.
        if table.is_sparse and source.single_batch.X.format == "csc":
            self._X = self._X.tocsc()
        self._labels = labels[kept_rows].astype(np.intp)
        self._estimator = estimator
        self._stats = stats
        self._real_rate = real_rate
        self._seed = seed
        self.n_classes = max(len(stats.classes), 2)
        sample_weight = 1.0 if weights is None else weights[kept_rows]
        self._log_initial_weights = np.log(class_factors[self._labels] * sample_weight)
        self._log_factors = np.zeros(len(self._labels))
        self._prior = np.zeros(1)
        if real_rate is not None and previous is None and len(stats.classes) > 1:
            self._prior = compute_prior_scores(stats.class_weight * class_factors)
            self._log_initial_weights -= 2 * self._prior[self._labels]
        if previous is not None:
            self._log_factors += compute_log_factors(previous.scores(self._X), self._labels)
        self._learners: list[Any] = []
        self._steps: list[Step] = []

    def fit_candidate(self, round_number: int, task: int) -> Candidate:
        log_weights = self._log_initial_weights + self._log_factors
        weights = np.exp(log_weights - log_weights.max())
        learner = clone(self._estimator)
        seed_params = [name for name in learner.get_params() if name.endswith("random_state")]
        learner.set_params(**dict.fromkeys(seed_params, (self._seed + round_number) % 2**32))
        # With weights of mean 1, a regularized learner behaves as it does without boosting.
        self._learner = learner.fit(self._X, self._labels, sample_weight=weights / weights.mean())
        votes = learner.predict(self._X)
        is_error = votes != self._labels
        error = max(float(weights[is_error].sum() / weights.sum()), MIN_ERROR)
        if self._real_rate is not None:  # Each row is treated as a separate leaf.
            self._leaves = np.arange(len(votes))
            return Candidate(learner.predict_proba(self._X), votes, error)
        self._leaves = votes
        classes = np.arange(self.n_classes)
        return Candidate(np.eye(self.n_classes), classes, error if is_error.any() else 0.0)

    def accept_step(self, step: Step, is_last: bool) -> None:
        self._learners.append(self._learner)
        if self._real_rate is None:
            self._steps.append(step)
        column = self._labels - step.output[self._leaves]
        is_scored = (column >= 0) & (column < step.value.shape[1])
        self._log_factors -= 2 * is_scored * step.value[self._leaves, column * is_scored]

    def enlarge_leaves(self) -> bool:
        return False

    def compute_min_log_factor(self) -> float:
        return -float(self._log_factors.max())

    def build_model(self, first: int, stop: int, info: ModelInfo) -> Model:
        classes = self._stats.classes
        schema = self._stats.schema
        learners = tuple(self._learners[first:stop])
        if self._real_rate is None:
            voters = Voters(learners, (1.0,) * len(learners), schema)
            leaves = build_leaves(self._steps[first:stop], self.n_classes)
            return Ensemble(voters, leaves, classes, schema, info)
        prior = np.zeros(1) if first else self._prior
        raters = Raters(learners, (self._real_rate,) * len(learners), schema, tuple(prior.tolist()))
        max_alpha = float(np.ptp(compute_real_scores(np.array([[0.0, 1.0]]), self._real_rate)))
        total_weight = np.ptp(prior) + max_alpha * np.arange(1, len(learners) + 1)
        return StagedScores(raters, total_weight, classes, schema=schema, info=info)

    def compute_importances(self, stop: int) -> tuple[Array, Array, Floats] | None:
        learners = self._learners[:stop]
        if not all(hasattr(learner, "feature_importances_") for learner in learners):
            return None
        importances = np.array([learner.feature_importances_ for learner in learners])
        rounds, features = np.nonzero(importances)
        return rounds, features, importances[rounds, features]

    def close(self) -> None:
        """Do nothing: this learner holds no resources."""
