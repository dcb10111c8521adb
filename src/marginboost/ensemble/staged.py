"""A model known only by its score after each round."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from marginboost.ensemble.info import LiveModel, ModelInfo, resolve_round
from marginboost.ensemble.leaves import as_outputs
from marginboost.ensemble.protocol import ensure_prepared
from marginboost.sources.columns import Category
from marginboost.sources.matrix import count_table_unseen
from marginboost.sources.schema import Schema
from marginboost.sources.table import as_table, take_rows
from marginboost.sources.unseen import PreparedRows, apply_transform
from marginboost.utils.arrays import Array, Floats, Ints, as_readonly
from marginboost.utils.errors import InputError

_UNKNOWN_MODEL = ModelInfo("staged scores")


@dataclass(frozen=True, eq=False)
class StagedScores:
    """Any other model, represented by its cumulative score after each round.

    Scores are on the textbook scale: half the log-odds. Each stage has shape (rows,) for two
    classes, positive for the second, or (rows, classes).

    Attributes
    ----------
    stages : list of object or Callable[[object], list of object]
        An iterable of stages, or a function of `X` that returns one. With an iterable, pass None
        for `X`.
    total_weight : object
        The normalizer after each round. With it, margins are normalized by default.
    classes : list of labels, optional
        The labels in the order of the scores. By default, the sample's sorted labels.

    Examples
    --------
    >>> import marginboost as mb
    >>> stages = mb.StagedScores([[0.5, 0.5], [0.2, -0.2]], total_weight=[0.5, 1.2])
    >>> mb.trace(stages, None, [1, -1]).error
    array([0.5, 0. ])
    """

    stages: Iterable[Any] | Callable[[Any], Iterable[Any]]
    total_weight: Any = None
    classes: Sequence[Category] | None = None
    schema: Schema | None = field(default=None, kw_only=True)
    info: ModelInfo = field(default=_UNKNOWN_MODEL, kw_only=True)
    live: LiveModel = field(default_factory=LiveModel, kw_only=True)

    def __post_init__(self) -> None:
        if self.classes is not None:
            object.__setattr__(self, "classes", tuple(np.asarray(self.classes, object).tolist()))
        if self.total_weight is None:
            return
        total = as_readonly(np.array(self.total_weight, np.float64))
        if total.ndim != 1 or not np.isfinite(total).all() or (np.diff(total, prepend=0) < 0).any():
            raise InputError(
                "total_weight must hold one finite value per round, non-negative and nondecreasing."
            )
        object.__setattr__(self, "total_weight", total)
        if self.info is _UNKNOWN_MODEL:  # An explicit total_weight requests normalized margins.
            object.__setattr__(self, "info", replace(self.info, is_voting=True))

    @property
    def has_leaves(self) -> bool:
        return False

    @property
    def forest(self) -> None:
        return None

    @property
    def alphas(self) -> Floats:
        """Each round's weight. It needs `total_weight`."""
        return np.asarray(np.diff(self.total_weight, prepend=0.0))

    def copy_with(self, **changes: Any) -> Self:
        """Return a copy with other `classes`, `schema`, `info` or `live`."""
        return replace(self, **changes)

    def prepare_rows(self, X: Any) -> PreparedRows:
        rows = apply_transform(self.live.prepare, X)
        unseen = rows.unseen
        if self.schema is not None and self.schema.is_foreign:
            table = as_table(rows.X)
            schema = self.live.resolve_schema(table, self.schema)
            unseen = unseen.union(count_table_unseen(table, schema))
        return PreparedRows(rows.X, unseen.with_allowed(self.live.allow_unseen), original=X)

    def make_row_scorer(self, X: Any, n_threads: int) -> Callable[[Ints], Floats]:
        return lambda rows: self.scores(self.prepare_rows(take_rows(X, rows)))

    def staged_scores(self, X: Any) -> Iterator[Floats]:
        """Yield the scores after each round, of shape (n_rows, n_outputs)."""
        X = ensure_prepared(self, X).X
        if self.live.verify is not None:
            unverified_model = replace(self, live=self.live.without_preparation())
            self.live.verify_sample(unverified_model, X, as_table(X).n_rows)
        count = 0
        for count, stage in enumerate(self.stages(X) if callable(self.stages) else self.stages, 1):
            if self.total_weight is not None and count > len(self.total_weight):
                raise InputError(f"There are more stages than len(total_weight)={count - 1}.")
            scores = np.array(stage, np.float64)
            if scores.ndim not in (1, 2) or not np.isfinite(scores).all():
                raise InputError(f"Stage {count} must be a 1-D or 2-D array of finite scores.")
            yield as_outputs(scores)
        if not count:
            raise InputError("There are no stages. A generator can be read only once.")
        if self.total_weight is not None and count < len(self.total_weight):
            raise InputError(f"Got {count} stages but len(total_weight)={len(self.total_weight)}.")

    def compute_round_scores(
        self, X: Any, at_round: int | None = None, n_jobs: int | None = None, offset: Any = None
    ) -> tuple[int, Floats]:
        """Return the 1-based round and its scores. The round count requires iteration."""
        at_round = self.info.deployed_round if at_round is None else at_round
        for round_number, scores in enumerate(self.staged_scores(X), 1):  # noqa: B007
            if round_number == at_round:
                break
        if offset is not None:
            scores = scores + self.info.read_offset(offset, scores.shape)
        return resolve_round(at_round, round_number), scores

    def scores(
        self, X: Any, at_round: int | None = None, n_jobs: int | None = None, offset: Any = None
    ) -> Floats:
        """Return the scores, (n_rows, n_outputs), after `at_round` or else the deployed round."""
        return self.compute_round_scores(X, at_round, n_jobs, offset)[1]

    def map_scores(
        self,
        transform: Callable[[Floats], Array],
        X: Any,
        at_round: int | None = None,
        n_jobs: int | None = None,
        offset: Any = None,
    ) -> Array:
        return transform(self.scores(X, at_round, n_jobs, offset))
