"""A data frame with every column type, and models of every leaf layout fitted to it."""

import numpy as np
import pandas as pd

import marginboost as mb

_rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "size": np.where(_rng.random(900) < 0.1, np.nan, _rng.normal(size=900)),
        "town": _rng.choice(["Åre", "Bath", "$x$", None], 900),
        "code": pd.Categorical(_rng.integers(-5, 75, size=900)),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(_rng.integers(99, size=900), "D"),
        "label": np.where(_rng.random(900) < 0.3, np.nan, 1.0),
    }
)
_SIGNAL = (
    FRAME["size"].fillna(1)
    + (FRAME["town"] == "Bath")
    + 2 * (FRAME["code"].astype(int) % 3 == 0)
    + (FRAME["day"] > "2024-02-10")
    + FRAME["label"].isna()
    + _rng.normal(size=900) / 2
)
THREE_CLASS_LABELS = np.array(["low", "mid", "top"])[np.digitize(_SIGNAL, [1, 2.5])]
MODEL_CASES = {
    "two classes": (THREE_CLASS_LABELS == "top", {}),
    "two classes, real": (
        (THREE_CLASS_LABELS == "top") * 7,
        {"algorithm": "real", "calibration": "temperature"},
    ),
    "votes": (THREE_CLASS_LABELS, {}),
    "vector leaves": (THREE_CLASS_LABELS, {"algorithm": "gentle"}),
    "one-vs-rest": (THREE_CLASS_LABELS, {"algorithm": "real", "multiclass": "ovr"}),
}


def fit_mixed_model(case, **options):
    y, case_options = MODEL_CASES[case]
    return mb.AdaBoostClassifier(
        **{"n_estimators": 8, "max_depth": 3} | case_options | options
    ).fit(FRAME, y)
