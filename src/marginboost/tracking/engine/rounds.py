"""Per-row scores, probabilities and losses after one round."""

import hashlib
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from marginboost.ensemble.calibrated import predict_calibrated
from marginboost.ensemble.info import resolve_round
from marginboost.ensemble.link import (
    MAX_LOG_LOSS,
    MIN_PROBABILITY,
    Link,
    compute_raw_margins,
    predict_classes,
)
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.protocol import Model
from marginboost.sources.batches import Batch
from marginboost.sources.columns import Categorical, Category
from marginboost.sources.table import as_table, take_rows
from marginboost.tracking.conventions import compute_tolerance
from marginboost.tracking.engine.inputs import ModelOnSample, RoundSpan
from marginboost.utils.arrays import Array, Floats, Ints, RowIndex, as_readonly
from marginboost.utils.errors import InputError

_MAX_COMPRESSED_LABELS = 4096
# Labels that compress to more bytes than this have enough entropy to identify the sample.
_MAX_LOW_ENTROPY_BYTES = 48
_FINGERPRINT_ROWS = 32
_FINGERPRINT_COLUMNS = 16

_CALIBRATED_LINK = Link(2.0, is_vote_fraction=False)  # A calibrated score is half the log-odds.
_FLOAT_COLUMNS = "raw", "score", "probability", "log_odds", "log_loss", "squared_error"


class ScoredRound(NamedTuple):
    """The input of `Margins`. `columns` holds `_FLOAT_COLUMNS` and "predicted", by name."""

    round: int
    classes: tuple[Category, ...]
    columns: dict[str, Array]
    labels: Ints | None
    weights: Floats
    expected_weights: Floats
    tolerance: float
    total_weight: float | None
    sample_key: str


class _ScoredBatch(NamedTuple):
    columns: dict[str, Array]
    labels: Ints | None
    weights: Floats
    expected_weights: Floats
    fingerprint: bytes


def score_rounds(
    sample: ModelOnSample, at_round: int | None, n_rounds: int, n_threads: int
) -> Iterator[ScoredRound]:
    """Score `n_rounds` consecutive rounds that end at `at_round`, by default the deployed round."""
    spans: list[RoundSpan] = []
    at_round = sample.info.deployed_round if at_round is None else at_round
    for span in sample.iter_spans():
        spans = [*spans[-1:], span]
        max_round = span.round_offset + span.n_rounds
        if isinstance(at_round, int | np.integer) and 0 < at_round <= max_round:
            break
    last_round = resolve_round(at_round, max_round)
    for round_number in range(last_round - n_rounds + 1, last_round + 1):
        # Staged scores have one span per round, so the previous round may be in the previous span.
        span = spans[0] if 0 < round_number <= spans[-1].round_offset else spans[-1]
        yield _score_round(span, round_number, n_threads)


def score_calibrated(sample: ModelOnSample, n_threads: int) -> ScoredRound:
    """Score the deployed round of a model with a calibrator. Its scores have no total weight."""
    model = sample.model
    task = partial(_score_calibrated_batch, model, sample.cutoff)
    batches = list(sample.source.map_prepared(model.prepare_rows, task, n_threads))
    number = sample.info.deployed_round or sum(span.n_rounds for span in sample.iter_spans())
    tolerance = float(compute_tolerance([MAX_LOG_LOSS])[0])
    return _merge_batches(batches, number, tuple(model.classes or ()), tolerance, None)


def _score_round(span: RoundSpan, number: int, n_threads: int) -> ScoredRound:
    """Score all batches after round `number`, and concatenate their per-row columns."""
    local_round = number - span.round_offset
    index = max(local_round - 1, 0)
    link = span.link._replace(factor=span.link.factor[index])
    task = partial(_score_batch, span.model, float(span.shifts[index]), link, local_round)
    batches = list(span.source.map_prepared(span.model.prepare_rows, task, n_threads))
    total = None
    if span.total_weight is not None:
        total = float(span.total_weight[index]) if local_round else span.start_weight
    return _merge_batches(batches, number, span.model.classes, float(span.tolerance[index]), total)


def _merge_batches(
    batches: list[_ScoredBatch],
    number: int,
    classes: tuple[Category, ...],
    tolerance: float,
    total: float | None,
) -> ScoredRound:
    names = batches[0].columns
    columns = {name: _join_batches([batch.columns[name] for batch in batches]) for name in names}
    weights = _join_batches([batch.weights for batch in batches])
    batch_labels = [batch.labels for batch in batches if batch.labels is not None]
    labels = _join_batches(batch_labels) if batch_labels else None
    expected = as_readonly(np.sum([batch.expected_weights for batch in batches], axis=0))
    key = _compute_sample_key(labels, weights, batches[0].fingerprint)
    return ScoredRound(number, classes, columns, labels, weights, expected, tolerance, total, key)


def _join_batches(parts: list[Array]) -> Array:
    return as_readonly(np.concatenate(parts) if parts[1:] else parts[0])


def _score_batch(
    model: Ensemble, shift: float, link: Link, n_rounds: int, batch: Batch, n_threads: int
) -> _ScoredBatch:
    """Return one batch's per-row columns and expected class weights after `n_rounds` rounds."""
    # A stage's scores are passed as offsets, and before the first stage there are none.
    bound = model.bind_rows(batch.X, batch.offset if n_rounds else None)
    labels, weights, fingerprint = _read_batch(model, batch, bound.n_rows)
    columns: dict[str, Array] = {name: np.zeros(bound.n_rows) for name in _FLOAT_COLUMNS}
    columns["predicted"] = np.zeros(bound.n_rows, np.int32)
    n_trees = int(model.leaves.round_start[n_rounds])

    def fill_columns(rows: RowIndex, scores: Floats) -> Floats:
        proba = link.compute_probabilities(scores)
        chunk_labels = None if labels is None else labels[rows]
        outputs = _compute_columns(scores, scores + shift, proba, chunk_labels)
        for name, values in (outputs | {"log_odds": link.compute_log_odds(scores)}).items():
            columns[name][rows] = values
        return np.asarray(np.einsum("i,ij->j", weights[rows], proba))

    zeros = np.zeros(max(len(model.classes), 2))
    expected_weights = sum(model.map_chunks(fill_columns, bound, n_trees, n_threads), zeros)
    return _ScoredBatch(columns, labels, weights, expected_weights, fingerprint)


def _score_calibrated_batch(
    model: Model, cutoff: float | None, batch: Batch, n_threads: int
) -> _ScoredBatch:
    X = batch.X.original
    proba, scores, shifted_scores = predict_calibrated(model, X, batch.offset, cutoff, n_threads)
    labels, weights, fingerprint = _read_batch(model, batch, len(proba))
    columns = _compute_columns(scores, shifted_scores, proba, labels)
    columns["log_odds"] = _CALIBRATED_LINK.compute_log_odds(scores)
    return _ScoredBatch(columns, labels, weights, np.einsum("i,ij->j", weights, proba), fingerprint)


def _read_batch(model: Model, batch: Batch, n_rows: int) -> tuple[Ints | None, Floats, bytes]:
    """Return the class indices, the row weights and, for the first batch, a fingerprint."""
    labels = None
    if batch.y is not None:
        labels = batch.encode_labels(model.classes or (), n_rows, all_rows=True)
    weights = batch.read_weights(n_rows)
    fingerprint = b"" if batch.index else b"".join(_sample_cells(batch.X.original, n_rows))
    return labels, np.ones(n_rows) if weights is None else weights, fingerprint


def _compute_columns(
    scores: Floats, shifted_scores: Floats, proba: Floats, labels: Ints | None
) -> dict[str, Array]:
    """Return per-row predictions, margins, scores, probabilities and, with `labels`, losses."""
    predicted = predict_classes(shifted_scores)
    rows = np.arange(len(scores))
    is_binary = scores.shape[1] == 1
    columns: dict[str, Array] = {"predicted": predicted}
    columns["raw"] = compute_raw_margins(shifted_scores, predicted if labels is None else labels)
    columns["score"] = scores[:, 0] if is_binary else scores[rows, predicted]
    columns["probability"] = proba[:, 1] if is_binary else proba[rows, predicted]
    if labels is not None:
        true_proba = proba[rows, labels]
        columns["log_loss"] = np.log(1 / np.maximum(true_proba, MIN_PROBABILITY))
        other_squares = 0.0 if is_binary else np.square(proba).sum(axis=1) - np.square(true_proba)
        columns["squared_error"] = np.square(1 - true_proba) + other_squares
    return columns


def _compute_sample_key(labels: Ints | None, weights: Floats, fingerprint: bytes) -> str:
    """Return a hash that is equal for the same rows, even if two models use different columns."""
    label_bytes = b"" if labels is None else labels.astype(np.uint16).tobytes()
    digest = hashlib.sha256(label_bytes + weights.tobytes())
    if len(zlib.compress(label_bytes[: 2 * _MAX_COMPRESSED_LABELS], 9)) <= _MAX_LOW_ENTROPY_BYTES:
        digest.update(fingerprint)
    return digest.hexdigest()


def _sample_cells(X: Any, n_rows: int) -> Iterator[bytes]:
    """Yield a few cells of each column of `X`, to distinguish samples with equal labels."""
    rows = np.linspace(0, n_rows - 1, min(n_rows, _FINGERPRINT_ROWS)).astype(np.intp)
    with suppress(InputError, TypeError):  # Only a pipeline can read a list of documents.
        table = as_table(take_rows(X, rows))
        for index in range(min(table.n_columns, _FINGERPRINT_COLUMNS)):
            column = table.get_column(index)
            if isinstance(column, Categorical):
                column = column.recode(column.categories, None, object)
            yield repr(column.tolist()).encode()
