import numpy as np
import pytest
from scipy.optimize import linprog
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.ensemble import GradientBoostingClassifier

import marginboost as mb


def solve_primal(signed_votes, row_weights, soft):
    """Solve the primal program over all rows, for voter weights, slack variables and margin."""
    n_rows, n_voters = signed_votes.shape
    penalties = row_weights / soft if soft else np.full(n_rows, 1e6)
    return -linprog(
        np.concatenate([np.zeros(n_voters), penalties, [-1]]),
        A_ub=np.hstack([-signed_votes, -np.eye(n_rows), np.ones((n_rows, 1))]),
        b_ub=np.zeros(n_rows),
        A_eq=[np.append(np.ones(n_voters), np.zeros(n_rows + 1))],
        b_eq=[1],
        bounds=[(0, None)] * (n_voters + n_rows) + [(None, None)],
    ).fun


@pytest.mark.parametrize("soft", [None, 0.1, 1.0])
def test_optimum_matches_full_primal_program(soft):
    rng = np.random.default_rng(0)
    votes, weights = rng.choice([-1, 1], (900, 25), p=[0.25, 0.75]), rng.random(900)
    result = mb.optimal_margin(
        mb.Votes(rng.random(25)), votes, np.ones(900), soft=soft, sample_weight=weights
    )
    assert result.margin == pytest.approx(
        solve_primal(votes, weights / weights.sum(), soft), abs=1e-7
    )
    assert result.gap > 0


@pytest.mark.parametrize(
    "model", [mb.AdaBoostClassifier(), GradientBoostingClassifier(n_estimators=30)]
)
def test_reweighted_model_attains_optimum(model):
    X, y = load_breast_cancer(return_X_y=True)
    result = mb.optimal_margin(model.fit(X, y), X, y)
    assert result.fitted_margin == pytest.approx(mb.margins(model, X, y).normalized.min())
    assert mb.trace(result.model, X, y).min_margin[-1] == pytest.approx(result.margin)


def test_multiclass_model_raises():
    X, y = load_wine(return_X_y=True)
    with pytest.raises(mb.InputError, match="two-class"):
        mb.optimal_margin(mb.AdaBoostClassifier().fit(X, y), X, y)
