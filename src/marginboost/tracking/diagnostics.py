"""`diagnose` and `margin_paths`: the margins of individual rows over all rounds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from marginboost.ensemble.info import ModelInfo
from marginboost.tracking.conventions import Conventions, Role, Ties, compute_error_limit, zero_ties
from marginboost.tracking.engine import row_history
from marginboost.tracking.engine.inputs import InputBatch, ModelOnSample
from marginboost.tracking.margins import Margins
from marginboost.tracking.scales import Scale
from marginboost.tracking.tables import tabulate_diagnostics, tabulate_paths
from marginboost.utils.arrays import Array, Floats, Ints, as_readonly, compute_offsets
from marginboost.utils.errors import InputError
from marginboost.utils.parallel import resolve_n_threads
from marginboost.utils.text_table import Printable, TextTable


def diagnose(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    role: Role | None = None,
    name: str | None = None,
    sample_weight: Any = None,
    ties: Ties = "error",
    scale: str | None = None,
    cutoff: float | str | None = None,
    offset: Any = None,
    n_jobs: int | None = None,
) -> RowDiagnostics:
    """Summarize each row's margins up to the deployed round, in one pass and O(n_rows) memory.

    Parameters
    ----------
    model, X, y, role, name, sample_weight, ties, scale, cutoff, offset, n_jobs
        As in `trace`.

    Returns
    -------
    RowDiagnostics
        Its `suspects` are the rows that are most likely to be mislabelled.
    """
    conventions = Conventions(ties, role, name)
    n_threads = resolve_n_threads(n_jobs)
    sample = ModelOnSample(model, X, y, sample_weight, offset, cutoff, n_threads)
    scale = sample.resolve_scale(scale)
    deployed_round = sample.info.deployed_round
    history = np.zeros((row_history.N_FIELDS, 0))
    previous_limit = 0.0
    for span in islice(sample.iter_spans(), deployed_round):  # Staged: one span per round.
        unit = np.ones(span.n_rounds) * scale.get_unit(span.total_weight)
        limits = compute_error_limit(span.tolerance[:deployed_round], ties)
        options = span.shifts, span.round_offset, 1 / unit, limits
        task = partial(row_history.compute_history, span.model, *options)
        batches = span.source.map_prepared(span.model.prepare_rows, task, n_threads)
        previous_history, history = history, np.hstack(list(batches))
        if span.round_offset:
            row_history.merge_history(history, previous_history, limits[0], previous_limit)
        previous_limit = limits[-1]
    last_index = len(limits) - 1
    n_rounds = span.round_offset + len(limits)
    final_margins = Margins(
        history[row_history.LAST],
        True,
        float(span.tolerance[last_index]),
        None if span.total_weight is None else float(span.total_weight[last_index]),
        history[row_history.WEIGHT],
        replace(conventions, cutoff=sample.cutoff),
        round=n_rounds,
        _scale=scale,
        _is_log_odds=sample.info.is_log_odds,
        notes=(sample.info.describe_calibrator(),) if sample.info.calibrator else (),
    )
    return RowDiagnostics(
        as_readonly(np.arange(len(final_margins))) if sample.index is None else sample.index,
        as_readonly(np.array(span.model.classes)[history[row_history.LABEL].astype(np.intp)]),
        as_readonly(history[row_history.MARGIN_SUM] / n_rounds),
        as_readonly(history[row_history.FLIPS], np.int32),
        as_readonly(history[row_history.LAST_ERROR], np.int32),
        final_margins,
        sample.info,
    )


@dataclass(frozen=True, eq=False, repr=False)
class RowDiagnostics(Printable):
    """The result of `diagnose`. Each array has one value per row.

    Attributes
    ----------
    index : object
        The data frame's index, or else the row positions.
    labels : ndarray
        The labels in `y`.
    mean_margin : ndarray
        The margin averaged over the rounds, on the scale of `final`.
    sign_flips : ndarray of int
        The number of times that the row changed between error and correct.
    last_error_round : ndarray of int
        The last round at which it was an error; 0 if it never was.
    final : Margins
        The margins after the deployed round.
    model : ModelInfo
        The type of the model.
    """

    index: Any
    labels: Array
    mean_margin: Floats
    sign_flips: Ints
    last_error_round: Ints
    final: Margins
    model: ModelInfo

    @property
    def loss_share(self) -> Floats:
        """Each row's fraction of the final loss, which is its weight in AdaBoost's next round."""
        return self.final.loss_shares

    @property
    def ranking(self) -> Ints:
        """Row positions, most likely mislabelled first: by `mean_margin` within each class.

        Late rounds can fit a wrong label, but the row's margin stays low for many rounds.
        All rows of a rare class have low margins, so rows are sorted by their percentile rank
        within their class.
        """
        _, class_ids, counts = np.unique(self.labels, return_inverse=True, return_counts=True)
        margin_order = np.argsort(self.mean_margin, kind="stable")
        class_order = np.argsort(class_ids[margin_order], kind="stable")
        class_ranks = np.arange(len(class_ids)) - np.repeat(compute_offsets(counts)[:-1], counts)
        percentiles = np.empty(len(class_ids))
        percentiles[class_order] = class_ranks / np.repeat(counts, counts)
        return as_readonly(margin_order[np.argsort(percentiles, kind="stable")])

    def to_frame(self) -> Any:
        """Return the per-row values as a data frame indexed by `index`.

        Returns
        -------
        pandas.DataFrame
        """
        import pandas as pd

        names = ("mean_margin", "sign_flips", "last_error_round", "loss_share")
        columns = {"label": self.labels, **{name: getattr(self, name) for name in names}}
        return pd.DataFrame(columns | {"final_margin": self.final.values()}, index=self.index)

    def suspects(self, n: int | None = 20) -> Any:
        """Return the first `n` rows of `to_frame` in the order of `ranking`.

        Parameters
        ----------
        n : int or None, default 20
            The number of rows, or None for all.

        Returns
        -------
        pandas.DataFrame
        """
        return self.to_frame().iloc[self.ranking[:n]]

    def build_table(self) -> TextTable:
        return tabulate_diagnostics(self)


def margin_paths(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    rows: Sequence[int],
    scale: str | None = None,
    cutoff: float | str | None = None,
    offset: Any = None,
) -> MarginPaths:
    """Compute the margins of selected rows at every round.

    Parameters
    ----------
    model, X, y
        As in `trace`, with the rows in memory.
    rows : list of int
        The positions of the selected rows.
    scale, cutoff, offset
        As in `trace`.

    Returns
    -------
    MarginPaths
        With a column for each of `rows`.
    """
    sample = ModelOnSample(model, X, y, offset=offset, cutoff=cutoff)
    scale = sample.resolve_scale(scale)
    indices = np.asarray(rows)
    blocks = []
    for span in sample.iter_spans():
        if span.source.single_batch is None:
            raise InputError("margin_paths needs data in memory: pass only the selected rows.")
        batch = InputBatch(span.model, span.source.single_batch, span.shifts)
        is_valid = indices.ndim == 1 and indices.dtype.kind in "iu"
        if not is_valid or ((indices < 0) | (indices >= batch.n_rows)).any():
            raise InputError(f"rows must be positions from 0 to {batch.n_rows - 1}.")
        raw = row_history.compute_raw_margins(batch, indices, range(1, span.n_rounds + 1))
        blocks.append((zero_ties(raw.T, span.tolerance) / scale.get_unit(span.total_weight)).T)
    index = indices if sample.index is None else sample.index[indices]
    return MarginPaths(tuple(index.tolist()), as_readonly(np.concatenate(blocks)), scale)


@dataclass(frozen=True, eq=False, repr=False)
class MarginPaths(Printable):
    """The result of `margin_paths`.

    Attributes
    ----------
    index : tuple of object
        The selected rows' labels in the data frame's index, or else their positions.
    values : ndarray of shape (n_rounds, n_rows)
        Their margins.
    scale : Scale
        The scale of `values`.
    """

    index: tuple[Any, ...]
    values: Floats
    scale: Scale

    @property
    def rounds(self) -> Ints:
        """The round numbers, from 1."""
        return as_readonly(np.arange(1, len(self.values) + 1))

    def to_frame(self) -> Any:
        """Return a data frame with a row for each round and a column for each selected row.

        Returns
        -------
        pandas.DataFrame
        """
        import pandas as pd

        return pd.DataFrame(self.values, pd.Index(self.rounds, name="round"), list(self.index))

    def build_table(self) -> TextTable:
        return tabulate_paths(self)
