"""Small traces of random votes, with independently computed margins."""

import numpy as np

import marginboost as mb

MARKUP_NAMES = ["</script><b>", "$x_1$", "[red]", "_{{ 1 }} & <!--"]


def make_random_votes(seed=0, n_rows=200, n_rounds=30, size=1.0):
    """Return a model, its votes and the labels. Weights are multiples of 1/8, so ties are exact."""
    rng = np.random.default_rng(seed)
    labels = rng.choice([-1, 1], n_rows)
    votes = np.where(rng.random((n_rows, n_rounds)) < 0.6, 1, -1) * labels[:, None]
    return mb.Votes(rng.integers(1, 9, n_rounds) / 8 * size, classes=[-1, 1]), votes, labels


def make_trace(seed=0, n_rows=200, n_rounds=30, size=1.0, **options):
    return mb.trace(*make_random_votes(seed, n_rows, n_rounds, size), **options)


def compute_vote_margins(seed=0, n_rows=200, n_rounds=30):
    """Return the raw and the normalized margins, each of shape (rounds, rows)."""
    model, votes, labels = make_random_votes(seed, n_rows, n_rounds)
    raw_margins = np.cumsum(votes * labels[:, None] * model.weights, axis=1)
    return raw_margins.T, (raw_margins / np.cumsum(model.weights)).T


def make_edge_case_traces():
    """Return lists of traces, by name, that are edge cases for tables and figures."""
    weights = np.random.default_rng(1).random(200)
    scores = mb.StagedScores([[0.5, -0.5, 2], [0.2, -0.2, 3]])
    return {
        "one round": [make_trace(n_rounds=1)],
        "one row": [make_trace(n_rows=1)],
        "all ties": [mb.trace(mb.Votes([0, 0]), [[1, 1], [-1, 1]], [1, -1])],
        "ties correct": [
            mb.trace(mb.Votes([0, 0]), [[1, 1], [-1, 1]], [1, -1], ties="correct", thresholds=[0])
        ],
        "no errors": [mb.trace(mb.Votes([900] * 3), [[1] * 3, [-1] * 3], [1, -1], role="train")],
        "no total weight": [mb.trace(scores, None, [1, -1, 1], scale="raw", thresholds=[1e6])],
        "nothing traced": [make_trace(thresholds=[], quantiles=[])],
        "infinite loss": [make_trace(size=1000, n_rounds=60)],
        "many segments": [make_trace(by=np.arange(200) // 2, sample_weight=weights)],
        "three lengths": [make_trace(n_rounds=n_rounds) for n_rounds in (5, 30, 70)],
    }
