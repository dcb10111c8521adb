"""scikit-learn's AdaBoost, forests and bagging, and imbalanced-learn's versions of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from marginboost.ensemble.class_weights import (
    ClassWeights,
    multiply_class_weights,
    parse_class_weights,
)
from marginboost.ensemble.forest import Forest, make_model_error
from marginboost.ensemble.info import LiveModel, ModelInfo
from marginboost.ensemble.leaves import Leaves
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.protocol import Model
from marginboost.ensemble.staged import StagedScores
from marginboost.importers.import_options import Options
from marginboost.importers.meta_estimators import list_steps, split_pipeline
from marginboost.importers.native import (
    Verifier,
    as_frame,
    as_matrix,
    read_fitted_schema,
    wrap_library_errors,
)
from marginboost.importers.parsing import is_instance_of, read_constraints, wrap_parse_errors
from marginboost.importers.resampling import apply_samplers
from marginboost.importers.sklearn.decision_trees import (
    build_tree_input,
    read_classes,
    read_trees,
    with_fitted_names,
)
from marginboost.importers.votes import build_class_leaves, build_vote_leaves
from marginboost.sources.columns import Category
from marginboost.sources.schema import Schema
from marginboost.utils.arrays import Array, Floats, Ints, as_readonly
from marginboost.utils.errors import InputError


class _ProbabilityLeaves(Leaves):
    """Leaves of class probabilities. Each round has weight 1, so margins use mean probabilities."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _ProbabilityLeaves, tuple(self.to_arrays().values())

    @cached_property
    def alphas(self) -> Floats:
        return as_readonly(np.ones(self.n_rounds))

    def slice_rounds(self, first: int, stop: int) -> Leaves:
        return _ProbabilityLeaves(**super().slice_rounds(first, stop).to_arrays())


@dataclass(frozen=True)
class _Members:
    """Base estimators that are evaluated by their library.

    Attributes
    ----------
    columns : list of ndarray of int, optional
        The feature indices of each learner, if it was fitted on a subset.
    labels : ndarray
        The labels that the learners predict, in ascending order.
    """

    learners: Sequence[Any]
    columns: Sequence[Ints] | None
    labels: Array
    schema: Schema

    def predict_votes(self, X: Any) -> Ints:
        """Return the predicted class indices, shape (learners, rows), used as leaf indices."""
        predictions = self._call_learners("predict", X)
        return np.array([np.searchsorted(self.labels, vote) for _, vote in predictions])

    def iter_proba_sums(self, X: Any) -> Iterator[Floats]:
        proba_sum: Any = 0.0
        for learner, proba in self._call_learners("predict_proba", X):
            proba_sum = proba_sum + _expand_classes(proba, learner.classes_, len(self.labels))
            yield proba_sum

    def _call_learners(self, method: str, X: Any) -> Iterator[tuple[Any, Array]]:
        """Yield each learner with the result of its `method` on its columns of `X`."""
        matrix = as_matrix(X, self.schema)
        for index, learner in enumerate(self.learners):
            subset = matrix if self.columns is None else matrix[:, self.columns[index]]
            with wrap_library_errors(type(learner).__name__):
                output = getattr(learner, method)(subset)
            yield learner, output


@wrap_parse_errors("a scikit-learn model")
def from_adaboost(model: Any, options: Options) -> Ensemble:
    """Import a SAMME model as a forest, or as calls to its learners if they are not trees."""
    classes = read_classes(model, "estimators_", options)
    schema = read_fitted_schema(model)
    # RUSBoost accepts SAMME.R, but then casts equally weighted hard votes, as its weights record.
    is_samme_r = getattr(model, "algorithm", None) == "SAMME.R"
    if is_samme_r and not is_instance_of(model, "imblearn.RUSBoostClassifier"):
        raise InputError("AdaBoost with algorithm='SAMME.R' is unsupported. Refit with 'SAMME'.")
    learners = model.estimators_
    class_name = type(model).__name__
    info = ModelInfo(
        class_name,
        offset_factor=0.5,
        is_voting=True,
        link="normalized softmax",
        class_weights=_read_class_weights(model, classes, classes),
    )
    alphas = model.estimator_weights_[: len(learners)] / 2  # An early stop leaves padding.
    if (alphas < 0).any():
        raise make_model_error("a vote has a negative weight")
    score = partial(_compute_adaboost_score, model)
    trees = _as_trees(learners)
    if trees is None:
        base_estimators = _Members(learners, None, model.classes_, schema)
        leaves = build_class_leaves(alphas, len(classes))
        live = _make_live_model(score)
        return Ensemble(base_estimators.predict_votes, leaves, classes, schema, info, live)
    forest, values, splits = read_trees(model, trees)
    votes = [
        np.searchsorted(model.classes_, tree.classes_)[value.argmax(axis=1)]
        for tree, value in zip(trees, values, strict=True)
    ]
    leaves = build_vote_leaves(forest.leaf_start, np.concatenate(votes), alphas, len(classes))
    schema, live = build_tree_input(model, forest, splits, score, allow_nan=False)
    return Ensemble(forest, leaves, classes, schema, info, live)


@wrap_parse_errors("a scikit-learn model")
def from_averaged(model: Any, options: Options) -> Model:
    """Import a forest or bagging model, whose base estimators were fitted on class indices."""
    classes = read_classes(model, "estimators_", options)
    schema = read_fitted_schema(model)
    learners = model.estimators_
    columns = getattr(model, "estimators_features_", None)
    info = ModelInfo(
        type(model).__name__,
        is_log_odds=False,
        prefixes_only=True,
        is_voting=True,
        link="shares",
        class_weights=_read_class_weights(model, classes, range(len(classes))),
        monotone_constraints=read_constraints(getattr(model, "monotonic_cst", None), schema),
    )
    score = partial(_sum_probabilities, model)
    trees = _as_trees(learners)
    if trees is not None:
        forest, values, splits = read_trees(model, trees, columns)
        leaves = _build_probability_leaves(forest, trees, values, len(classes))
        schema, live = build_tree_input(model, forest, splits, score, allow_nan=True)
        return Ensemble(forest, leaves, classes, schema, info, live)
    base_estimators = _Members(learners, columns, np.arange(len(classes)), schema)
    weights = np.ones(len(learners))
    live = _make_live_model(score)
    if hasattr(learners[0], "predict_proba"):
        stages = base_estimators.iter_proba_sums
        return StagedScores(stages, weights.cumsum(), classes, schema=schema, info=info, live=live)
    leaves = build_class_leaves(weights, len(classes))
    return Ensemble(base_estimators.predict_votes, leaves, classes, schema, info, live)


def _read_class_weights(
    model: Any, classes: Sequence[Category], learner_classes: Sequence[Category]
) -> ClassWeights:
    """Combine the weights of `model` with its first learner's weights and sampler.

    `learner_classes` are the labels on which the learners were fitted.
    """
    *steps, learner = list_steps(model.estimators_[0])
    weights = multiply_class_weights(
        parse_class_weights(getattr(model, "class_weight", None), classes),
        parse_class_weights(getattr(learner, "class_weight", None), learner_classes),
    )
    samplers = [*getattr(model, "samplers_", ())[:1], *steps]
    return apply_samplers(samplers, weights, learner_classes)


def _as_trees(learners: Sequence[Any]) -> list[Any] | None:
    """Return each learner's tree, or None if one is not a plain `DecisionTreeClassifier`."""
    trees = []
    for learner in learners:
        steps, tree = split_pipeline(learner)
        if steps or not is_instance_of(tree, "sklearn.DecisionTreeClassifier"):
            return None
        trees.append(tree)
    return trees


def _build_probability_leaves(
    forest: Forest, trees: list[Any], values: list[Array], n_classes: int
) -> Leaves:
    """Build one round per tree, whose leaves hold normalized class probabilities."""
    pairs = zip(trees, values, strict=True)
    proba = np.vstack([_expand_classes(value, tree.classes_, n_classes) for tree, value in pairs])
    if (proba < 0).any():
        raise make_model_error("a probability is negative")
    totals = proba.sum(axis=1, keepdims=True)  # Older versions store counts.
    value = proba / np.where(totals == 0, 1, totals)
    rounds = np.arange(forest.n_trees + 1)
    output, intercept = np.zeros(len(proba), int), np.zeros(n_classes)
    return _ProbabilityLeaves.from_class_scores(rounds, forest.leaf_start, value, output, intercept)


def _expand_classes(proba: Array, estimator_classes: Array, n_classes: int) -> Floats:
    """Expand `proba` to `n_classes` columns, since a base estimator may lack some classes."""
    full_proba = np.zeros((len(proba), n_classes))
    full_proba[:, estimator_classes.astype(int)] = proba
    return full_proba


def _make_live_model(score: Any) -> LiveModel:
    return LiveModel(verify=Verifier(score, [as_frame, _as_named_matrix]))


def _as_named_matrix(X: Any, schema: Schema) -> Any:
    return with_fitted_names(as_matrix(X, schema), schema)


def _compute_adaboost_score(model: Any, X: Any) -> Any:
    """Return the textbook-scale score by undoing the normalization in `decision_function`."""
    decision = model.decision_function(X)
    total_weight = model.estimator_weights_.sum() / 2
    n_classes = len(model.classes_)
    if n_classes == 2:
        return total_weight * (decision / 2)
    return total_weight * (((n_classes - 1) * decision + 1) / n_classes)


def _sum_probabilities(model: Any, X: Any) -> Any:
    return model.predict_proba(X) * len(model.estimators_)
