"""The inputs, options, tables and figures of effects, violations and flip distances."""

import pickle

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from scipy.sparse import csr_array

import marginboost as mb
from marginboost.sources.files import stored_table
from marginboost.tracking import flips

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "income": RNG.lognormal(10, 0.5, 900).round(2),
        "n_late": RNG.integers(5, size=900),
        "$area$": RNG.choice(["north", "south", "west"], 900),
        "opened": np.datetime64("2020-01-01", "us") + RNG.integers(900, size=900).astype("m8[D]"),
        "constant": 1.5,
    }
)
IS_RECENT = FRAME["opened"] > "2021-06-01"
SIGNAL = FRAME["n_late"] - 3 * np.log(FRAME["income"] / 2e4) + 2 * (FRAME["$area$"] == "west")
LABELS = np.where(SIGNAL + IS_RECENT + RNG.normal(size=900) > 3, "late", "early")
MODEL = mb.AdaBoostClassifier(n_estimators=30, max_depth=2, algorithm="real").fit(FRAME, LABELS)


def compute_frames(X):
    return (
        mb.compute_feature_effects(MODEL, X).get_curve("income"),
        mb.compute_flip_distances(MODEL, X),
        mb.find_monotonicity_violations(MODEL, X, {"income": 1}),
    )


@pytest.mark.parametrize("container", ["csv", "parquet", "dask", "polars"])
def test_every_container_gives_same_results(container, tmp_path, monkeypatch):
    if container == "dask":
        X = dd.from_pandas(FRAME, npartitions=3)
    elif container == "polars":
        X = pytest.importorskip("polars").from_pandas(FRAME)
    else:
        getattr(FRAME, f"to_{container}")(tmp_path / f"rows.{container}", index=False)
        X = tmp_path / f"rows.{container}"
        monkeypatch.setattr(stored_table, "BATCH_CELLS", 2000)
    for actual, expected in zip(compute_frames(X), compute_frames(FRAME), strict=True):
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-12)


def test_sparse_rows_and_offsets_equal_dense_rows():
    X = FRAME[["income", "n_late"]].to_numpy()
    model = LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1).fit(X, LABELS)
    offset = RNG.normal(size=len(X))
    expected = mb.compute_feature_effects(model, X).get_curve("x1")["effect"] + offset.mean()
    actual = mb.compute_feature_effects(model, csr_array(X), offset=offset).get_curve("x1")
    np.testing.assert_allclose(actual["effect"], expected)
    found = mb.compute_flip_distances(model, csr_array(X), features=0, offset=offset).dropna()
    changed = np.column_stack([found["flip_value"], X[found["row"], 1]])
    before, after = (
        model.predict(rows, raw_score=True) + offset[found["row"]] > 0
        for rows in (X[found["row"]], changed)
    )
    assert len(found)
    assert (before != after).all()


def test_effects_list_each_feature_by_importance():
    effects = pickle.loads(pickle.dumps(mb.compute_feature_effects(MODEL, FRAME)))
    assert effects.importance.is_monotonic_decreasing
    assert effects.importance["constant"] == 0
    assert effects.get_curve("$area$")["lower"].tolist() == ["north", "south", "west", None]
    assert effects.get_curve("opened")["upper"].dtype.kind == "M"
    lines = {line.split()[0]: line for line in repr(effects).splitlines() if line}
    assert lines["income"].endswith("falls")
    assert lines["n_late"].endswith("rises")
    assert lines["$area$"].endswith("is highest for west")
    assert lines["constant"].endswith("does not change")


@pytest.mark.parametrize("feature", ["n_late", "income"])
def test_histogram_matches_rows_despite_an_outlier(feature):
    X = FRAME.assign(income=FRAME["income"].mask(FRAME.index == 5, 1e9))
    edges, fractions = mb.compute_feature_effects(MODEL, X).curves[feature].histogram
    np.testing.assert_allclose(fractions, np.histogram(X[feature], edges)[0] / len(X))
    assert fractions.sum() > 0.98
    assert edges[-1] < 1e6


def test_integer_column_has_integer_flip_values():
    values = mb.compute_flip_distances(MODEL, FRAME, features=["n_late"])["flip_value"].dropna()
    assert set(values) <= set(range(5))
    real = mb.compute_flip_distances(MODEL, FRAME.astype({"n_late": float}), features=["n_late"])
    np.testing.assert_allclose(real["flip_value"].dropna() % 1, 0.5)


def test_counterexamples_survive_printing():
    violations = mb.find_monotonicity_violations(MODEL, FRAME, {"income": 1})
    values = violations[["from_value", "to_value"]].to_numpy().ravel()
    assert [float(f"{value:.6g}") for value in values] == values.tolist()


def test_plot_shows_each_effect_above_its_rows():
    effects = mb.compute_feature_effects(MODEL, FRAME)
    axes = mb.plot.effects(effects)
    axes[0].figure.canvas.draw()
    assert [ax.get_xlabel() for ax in axes] == list(effects.importance.index[:4])
    (ax,) = mb.plot.effects(effects, "n_late", plt.figure().gca())
    np.testing.assert_array_equal(
        ax.lines[0].get_ydata()[:-1], effects.get_curve("n_late")["effect"][:-1]
    )
    assert sum(bar.get_height() > 0 for bar in ax.patches) == 5
    plt.close("all")


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (mb.compute_feature_effects, {"features": ["incme"]}, "Did you mean 'income'"),
        (mb.compute_feature_effects, {"features": []}, "one or more names"),
        (mb.compute_feature_effects, {"at_round": 31}, "no round 31"),
        (mb.compute_feature_effects, {"sample_weight": np.zeros(900)}, "zero for them all"),
        (mb.compute_flip_distances, {"features": "$area$"}, "has categories"),
        (mb.compute_flip_distances, {"features": "opened"}, "has dates"),
        (mb.compute_flip_distances, {"cutoff": 2}, "between 0 and 1"),
        (mb.find_monotonicity_violations, {}, "records no monotone constraints"),
        (mb.find_monotonicity_violations, {"monotone": {"income": "up"}}, "dict from feature to 1"),
        (mb.find_monotonicity_violations, {"monotone": {"$area$": 1}}, "has categories"),
    ],
)
def test_invalid_argument_raises(function, options, message):
    with pytest.raises(mb.InputError, match=message):
        function(MODEL, FRAME, **options)


def test_too_many_flip_distances_raise(monkeypatch):
    monkeypatch.setattr(flips, "MAX_PAIRS", 1000)
    with pytest.raises(mb.InputError, match="900 rows of 3 features exceed"):
        mb.compute_flip_distances(MODEL, FRAME)
