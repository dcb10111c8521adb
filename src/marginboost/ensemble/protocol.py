"""The interface common to all models, whether or not their leaves are known."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, Self

from marginboost.ensemble.forest import Forest
from marginboost.ensemble.info import LiveModel, ModelInfo
from marginboost.sources.columns import Category
from marginboost.sources.schema import Schema
from marginboost.sources.unseen import PreparedRows
from marginboost.utils.arrays import Array, Floats, Ints


class Model(Protocol):
    """A boosted classifier on the textbook scale: an `Ensemble`, or `StagedScores`.

    Code that needs leaves takes an `Ensemble`. Everything else takes a `Model`.
    """

    @property
    def has_leaves(self) -> bool:
        """Whether each row's leaf indices are available, as for every `Ensemble`."""

    @property
    def forest(self) -> Forest | None:
        """The model's tree arrays; None if a library or another learner finds the leaves."""

    @property
    def classes(self) -> Sequence[Category] | None:
        """The labels, in the order of the outputs. If None, they are inferred from the data."""

    @property
    def schema(self) -> Schema | None:
        """The input columns, if they are known."""

    @property
    def info(self) -> ModelInfo: ...

    @property
    def live(self) -> LiveModel: ...

    @property
    def total_weight(self) -> Any:
        """The normalizer after each round, or None if there is none."""

    @property
    def alphas(self) -> Floats:
        """Each round's weight, if there is a total weight."""

    def prepare_rows(self, X: Any) -> PreparedRows:
        """Convert `X` to the model's input and count its unseen categories, without a warning."""

    def make_row_scorer(self, X: Any, n_threads: int) -> Callable[[Ints], Floats]:
        """Return a function from row indices of `X` to their scores. It emits no warnings."""

    def scores(
        self, X: Any, at_round: int | None = None, n_jobs: int | None = None, offset: Any = None
    ) -> Floats:
        """Return the scores, (n_rows, n_outputs), after `at_round` or else the deployed round."""

    def compute_round_scores(
        self, X: Any, at_round: int | None = None, n_jobs: int | None = None, offset: Any = None
    ) -> tuple[int, Floats]:
        """Return the 1-based round that `scores` uses, and those scores."""

    def map_scores(
        self,
        transform: Callable[[Floats], Array],
        X: Any,
        at_round: int | None = None,
        n_jobs: int | None = None,
        offset: Any = None,
    ) -> Array:
        """Return `transform(scores)`, where `transform` works on each row independently."""

    def staged_scores(self, X: Any) -> Iterator[Floats]:
        """Yield the scores after each round, of shape (n_rows, n_outputs)."""

    def copy_with(self, **changes: Any) -> Self:
        """Return a copy with other `classes`, `schema`, `info` or `live`."""


def get_input_schema(model: Model) -> Schema | None:
    """Return the schema of the user's input: the pipeline's, or else the model's."""
    return model.live.input_schema or model.schema


def ensure_prepared(model: Model, X: Any) -> PreparedRows:
    """Return `X` if it is prepared. Otherwise prepare it and report its unseen categories."""
    if isinstance(X, PreparedRows):
        return X
    rows = model.prepare_rows(X)
    rows.unseen.report()
    return rows
