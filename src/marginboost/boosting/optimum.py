"""Maximizing the minimum margin over the weights of a model's voters, by linear programming."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from marginboost.ensemble.model import BoundRows, Ensemble
from marginboost.importers.registry import import_model
from marginboost.importers.votes import Votes
from marginboost.sources.factory import open_source
from marginboost.utils.arrays import Floats, Ints, as_readonly, split_rows
from marginboost.utils.errors import InputError

_MAX_CELLS = 20_000_000  # The program is dense, and the solver holds several copies of it.
_ROW_BATCH_SIZE = 200  # Few constraints are tight, so a small program usually has them all.
_TOLERANCE = 1e-9  # A smaller constraint violation is the solver's rounding error.
_BOUND_FACTOR = 1 + 1e-12  # With soft=1 the upper bounds must sum to 1 despite rounding.


@dataclass(frozen=True, eq=False)
class OptimalMargin:
    """The result of `optimal_margin`.

    With a soft margin, `margin` and `fitted_margin` are means over the fraction `soft` of rows
    with the lowest margins.

    Attributes
    ----------
    margin : float
        The maximum, over all weights of these voters, of the minimum normalized margin.
    fitted_margin : float
        The minimum normalized margin under the fitted weights.
    weights : ndarray of shape (n_rounds,)
        The optimal weight of each round. With the intercept's, they sum to 1.
    model : Ensemble
        The model with those weights, scaled to its original total weight.
    """

    margin: float
    fitted_margin: float
    weights: Floats
    model: Ensemble

    @property
    def gap(self) -> float:
        """The optimality gap: `margin - fitted_margin`."""
        return self.margin - self.fitted_margin

    def __repr__(self) -> str:
        return (
            f"Best margin {self.margin:.4f}, with {np.count_nonzero(self.weights)} of "
            f"{len(self.weights)} voters. The fit has {self.fitted_margin:.4f}, "
            f"{self.gap:.4f} less."
        )


def optimal_margin(
    model: Any, X: Any, y: Any, *, soft: float | None = None, sample_weight: Any = None
) -> OptimalMargin:
    """Reweight a two-class model's rounds to maximize its minimum normalized margin.

    Parameters
    ----------
    model : object
        Any two-class model that `trace` takes, except staged scores.
    X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        The input samples, in memory.
    y : array-like of shape (n_samples,) or str
        Their labels, or the name of their column in `X`.
    soft : float, default=None
        A fraction of the rows. If set, the mean of that fraction of lowest margins is maximized,
        so that a few mislabelled rows cannot determine the result. This is LPBoost's soft margin.
    sample_weight : array-like of shape (n_samples,) or str, default=None
        The weights by which that fraction is measured, or the name of their column.

    Returns
    -------
    OptimalMargin
        The optimal and the fitted margin, the optimal weights, and the reweighted model.

    Examples
    --------
    >>> import marginboost as mb
    >>> votes = [[1, 1, -1], [1, -1, 1], [-1, 1, 1]]
    >>> mb.optimal_margin(mb.Votes([3, 2, 2]), votes, [1, 1, 1])
    Best margin 0.3333, with 3 of 3 voters. The fit has 0.1429, 0.1905 less.
    """
    ensemble = import_model(model.build_model(X, y) if isinstance(model, Votes) else model)
    if not isinstance(ensemble, Ensemble) or len(ensemble.classes) != 2 or ensemble.live.row_offset:
        raise InputError(
            "optimal_margin needs a two-class model of voters, with no per-row offset."
        )
    if soft is not None and not 0 < soft <= 1:
        raise InputError(f"soft must be a fraction in (0, 1]; got {soft}.")
    batch = open_source(X, y, sample_weight).single_batch
    if batch is None:
        raise InputError("optimal_margin needs data in memory.")
    bound_rows = ensemble.bind_rows(batch.X)
    signs = 2.0 * batch.encode_labels(ensemble.classes, bound_rows.n_rows) - 1
    row_weights = batch.read_weights_or_ones(bound_rows.n_rows)
    if not row_weights.any() or not ensemble.total_weight[-1]:
        raise InputError("optimal_margin needs a row and a voter with nonzero weight.")
    program = _MarginProgram(ensemble, bound_rows, signs, row_weights / row_weights.sum(), soft)
    fitted_weights = program.alphas / program.alphas.sum()
    optimal_weights = program.optimize_weights(fitted_weights)
    return OptimalMargin(
        margin=program.compute_objective(program.compute_margins(optimal_weights)),
        fitted_margin=program.compute_objective(program.compute_margins(fitted_weights)),
        weights=as_readonly(optimal_weights[1:]),
        model=program.reweight_model(optimal_weights),
    )


@dataclass
class _MarginProgram:
    """The linear program, solved by constraint generation over rows. Voter 0 is the intercept."""

    model: Ensemble
    bound: BoundRows
    signs: Floats
    row_weights: Floats
    soft: float | None

    def __post_init__(self) -> None:
        self.alphas = np.append(np.abs(self.model.leaves.intercept), self.model.alphas)
        self._divisors = np.where(self.alphas > 0, self.alphas, 1.0)

    def optimize_weights(self, initial_weights: Floats) -> Floats:
        """Return the optimal voter weights, adding violated rows until none remains."""
        order = self._sort_rows(self.compute_margins(initial_weights))
        n_tail_rows = int(np.cumsum(self.row_weights[order]).searchsorted(self.soft or 0.0))
        active = order[: n_tail_rows + _ROW_BATCH_SIZE]
        while True:
            weights, threshold = self._solve_dual(active)
            margins = self.compute_margins(weights)
            margins[active] = np.inf
            violated_rows = np.flatnonzero(margins < threshold - _TOLERANCE)
            if not len(violated_rows):
                return weights
            sorted_rows = violated_rows[np.argsort(margins[violated_rows])]
            active = np.append(active, sorted_rows[: max(_ROW_BATCH_SIZE, len(active) // 2)])

    def compute_margins(self, weights: Floats) -> Floats:
        """Return the normalized margins under voter `weights`; infinite for zero-weight rows."""
        chunks = split_rows(np.arange(self.bound.n_rows), self.bound.chunk_size)
        margins = [self._compute_votes(np.asarray(rows)) @ weights for rows in chunks]
        return np.where(self.row_weights > 0, np.concatenate(margins), np.inf)

    def compute_objective(self, margins: Floats) -> float:
        """Return the minimum margin, or the mean of the lowest `soft` fraction by weight."""
        if self.soft is None:
            return float(margins.min())
        order = self._sort_rows(margins)
        cumulative = np.minimum(np.cumsum(self.row_weights[order]), self.soft)
        tail_weights = np.diff(cumulative, prepend=0.0)
        return float(tail_weights @ margins[order] / self.soft)

    def reweight_model(self, weights: Floats) -> Ensemble:
        """Return the model with voter weights proportional to `weights`, intercept first."""
        model = self.model
        leaves = model.leaves
        factors = weights * self.alphas.sum() / self._divisors
        leaf_factors = np.repeat(factors[1:], np.diff(leaves.leaf_start[leaves.round_start]))
        value = leaves.value * leaf_factors[:, None]
        leaves = replace(leaves, value=value, intercept=leaves.intercept * factors[0])
        description = f"{model.info.kind}, reweighted for the best margin"
        info = replace(model.info, kind=description, is_log_odds=False, prefixes_only=True)
        info = replace(info, deployed_round=None, cutoff=None, link="softmax")
        return replace(model, leaves=leaves, info=info, live=model.live.without_verification())

    def _sort_rows(self, margins: Floats) -> Ints:
        """Return the indices of the rows with nonzero weight, by ascending margin."""
        return np.argsort(margins)[: np.count_nonzero(self.row_weights)]

    def _compute_votes(self, rows: Ints) -> Floats:
        """Return the signed votes, in [-1, 1], with shape (n_rows, n_voters)."""
        leaves = self.model.leaves
        values = leaves.value[self.bound.find_leaves(rows) + leaves.leaf_start[:-1, None], 0]
        if leaves.n_trees > leaves.n_rounds:
            values = np.add.reduceat(values, leaves.round_start[:-1])
        values = np.vstack([np.full(len(rows), leaves.intercept[0]), values])
        return np.asarray(values.T * self.signs[rows, None] / self._divisors)

    def _solve_dual(self, rows: Ints) -> tuple[Floats, float]:
        """Return the optimal weights for `rows` alone, and the margin below which a row violates.

        This solves the dual, which has a constraint for each voter rather than each row: find row
        weights, each at most `row_weights / soft`, that minimize the maximum edge of a voter.
        """
        from scipy.optimize import linprog

        if len(rows) * len(self.alphas) > _MAX_CELLS:
            raise InputError(
                f"The program would have {len(rows):,} rows by {len(self.alphas):,} voters; "
                f"the limit is {_MAX_CELLS:,} cells. Use fewer rows or rounds, or a smaller soft."
            )
        voters = np.flatnonzero(self.alphas)
        upper_bounds: Any = [None] * len(rows)
        if self.soft is not None:
            upper_bounds = self.row_weights[rows] / self.soft * _BOUND_FACTOR
        solution = linprog(
            np.append(np.zeros(len(rows)), 1.0),
            A_ub=np.column_stack([self._compute_votes(rows).T[voters], -np.ones(len(voters))]),
            b_ub=np.zeros(len(voters)),
            A_eq=[np.append(np.ones(len(rows)), 0.0)],
            b_eq=[1.0],
            bounds=[*((0, upper) for upper in upper_bounds), (None, None)],
            method="highs",
        )
        if not solution.success:
            raise RuntimeError(f"HiGHS did not solve the program: {solution.message}")
        weights = np.zeros(len(self.alphas))
        weights[voters] = np.maximum(-solution.ineqlin.marginals, 0.0)
        return weights / weights.sum(), float(solution.eqlin.marginals[0])
