"""Labels, probabilities and accuracy from scores, for data in memory, files or Dask."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from marginboost.ensemble import link
from marginboost.ensemble.info import ModelInfo
from marginboost.ensemble.leaves import count_outputs
from marginboost.ensemble.protocol import Model
from marginboost.sources.batches import Batch, Source, is_dask, is_file, make_no_rows_error
from marginboost.sources.columns import Category
from marginboost.sources.factory import open_source
from marginboost.sources.table import as_table
from marginboost.utils.arrays import Array, Floats, Ints
from marginboost.utils.parallel import resolve_n_threads

_UNKNOWN_CLASS = -1

# Maps the classes, the model info and scores of shape (n_rows, n_outputs) to a prediction.
type Transform = Callable[[Array, ModelInfo, Floats], Array]
type BoundTransform = Callable[[Floats], Array]  # With the first two arguments bound.


def to_decisions(classes: Array, info: ModelInfo, scores: Floats) -> Floats:
    return scores[:, 0] if scores.shape[1] == 1 else scores


def to_labels(classes: Array, info: ModelInfo, scores: Floats) -> Array:
    return classes.take(_predict_indices(info, scores))


def to_probabilities(classes: Array, info: ModelInfo, scores: Floats) -> Floats:
    if len(classes) == 1:
        return np.ones_like(scores)
    return link.compute_tempered_softmax(scores, info.temperature)


def to_log_probabilities(classes: Array, info: ModelInfo, scores: Floats) -> Floats:
    if len(classes) == 1:
        return np.zeros_like(scores)
    return link.compute_log_softmax(scores / info.temperature)


def _predict_indices(info: ModelInfo, scores: Floats) -> Ints:
    if info.cutoff is not None:
        scores = scores + link.compute_constant_shift(info)
    return link.predict_classes(scores)


def predict_rows(
    model: Model,
    transform: BoundTransform,
    X: Any,
    at_round: int | None,
    n_jobs: int | None,
    estimator_name: str,
) -> Any:
    """Return `transform` of the scores of `X`, as a lazy array if `X` is a Dask collection."""
    task = partial(_predict_batch, model, transform, at_round)
    if is_dask(X):
        from marginboost.sources.dask.cluster_source import map_rows

        n_outputs = count_outputs(len(model.classes or ()))
        return map_rows(task, X, transform(np.zeros((0, n_outputs))))
    if is_file(X):
        source = open_source(X, schema=model.schema)
        batches = source.map_prepared(model.prepare_rows, task, resolve_n_threads(n_jobs))
        return np.concatenate(list(batches))
    return model.map_scores(transform, _validate_input(model, X, estimator_name), at_round, n_jobs)


def compute_accuracy(model: Model, source: Source, n_threads: int, estimator_name: str) -> float:
    if source.single_batch is not None:
        _validate_input(model, source.single_batch.X, estimator_name)
    sums = source.map_prepared(model.prepare_rows, partial(_sum_correct_weight, model), n_threads)
    correct_weight, total = np.sum(list(sums), axis=0)
    return float(correct_weight / _require_weight(total))


def iter_accuracies(model: Model, batch: Batch) -> Iterator[float]:
    codes, weights = _encode_labels(model, batch, as_table(batch.X).n_rows)
    total = _require_weight(weights.sum())
    for scores in model.staged_scores(batch.X):
        yield float(weights[_predict_indices(model.info, scores) == codes].sum() / total)


def _validate_input(model: Model, X: Any, estimator_name: str) -> Any:
    """Check the number of columns of `X`, and return `X` in the form that `model` reads.

    scikit-learn's estimator checks require the error to contain `estimator_name`.
    """
    table = as_table(X)
    if model.schema is not None and table.n_columns != len(model.schema.features):
        model.schema.locate_features(table, estimator_name)
    return X if model.forest is None else table


def _predict_batch(
    model: Model, transform: BoundTransform, at_round: int | None, batch: Batch, n_threads: int
) -> Array:
    return model.map_scores(transform, batch.X, at_round, n_threads)


def _sum_correct_weight(model: Model, batch: Batch, n_threads: int) -> tuple[float, float]:
    """Return the weight of the correctly predicted rows of `batch`, and its total weight."""
    predicted = model.map_scores(partial(_predict_indices, model.info), batch.X, n_jobs=n_threads)
    codes, weights = _encode_labels(model, batch, len(predicted))
    return weights[predicted == codes].sum(), weights.sum()


def _encode_labels(model: Model, batch: Batch, n_rows: int) -> tuple[Ints, Floats]:
    """Return the class index, or `_UNKNOWN_CLASS`, and the weight of each row of `batch`."""
    weights = batch.read_weights_or_ones(n_rows)
    classes = model.classes or ()
    true_labels = batch.read_labels(n_rows)
    indices = {label: index for index, label in enumerate(classes)}
    labels = true_labels.list_observed()
    if indices.keys().isdisjoint(labels) and _has_different_encoding(labels, classes):
        return batch.encode_labels(classes, n_rows), weights  # Raises, listing both label sets.
    # A training fold can lack a rare class, and its rows are then misclassified.
    codes = [indices.get(label, _UNKNOWN_CLASS) for label in true_labels.categories]
    return true_labels.recode(codes, _UNKNOWN_CLASS, np.int32), weights


def _has_different_encoding(labels: Sequence[Category], classes: Sequence[Category]) -> bool:
    """Return whether `labels`, none of which is in `classes`, probably encode them differently."""
    has_other_type = any(isinstance(label, str) != isinstance(classes[0], str) for label in labels)
    return has_other_type or len(labels) >= len(classes)


def _require_weight(total: float) -> float:
    if not total:
        raise make_no_rows_error()
    return total
