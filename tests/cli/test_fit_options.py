"""The estimator options of `fit` give the same model as the Python parameters."""

from dataclasses import fields

import numpy as np
import pandas as pd
import pytest

import marginboost as mb
from marginboost.cli.options import InputOptions
from marginboost.sources.files.file_options import FileOptions

FIT = "fit train.csv --label exposure --rounds 15 --quantile none --save m.mboost"


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--algorithm gentle --multiclass ovr", {"algorithm": "gentle", "multiclass": "ovr"}),
        ("--max-leaf-nodes 5 --max-features 0.4", {"max_leaf_nodes": 5, "max_features": 0.4}),
        ("--subsample 0.5 --criterion error", {"subsample": 0.5, "criterion": "error"}),
        ("--calibration none", {"calibration": None}),
        (
            "--depth 2 --min-leaf 3 --bins 0",
            {"max_depth": 2, "min_samples_leaf": 3, "max_bins": None},
        ),
        ("--balanced --bins 16", {"class_weight": "balanced", "max_bins": 16}),
        ("--validation test.csv --patience 2", {"n_iter_no_change": 2}),
        (
            "--validation test.csv --patience 2 --scoring error",
            {"n_iter_no_change": 2, "scoring": "error"},
        ),
    ],
)
def test_options_give_the_same_parameters_and_probabilities(run, run_csv, claims, flags, options):
    run(f"{FIT} {flags}")
    fit_params = {"X_val": claims[400:], "y_val": "exposure"} if "--patience" in flags else {}
    model = mb.AdaBoostClassifier(n_estimators=15, random_state=0, **options)
    model.fit(claims[:400], "exposure", **fit_params)
    assert mb.load("m.mboost").get_params() == model.get_params()
    actual = pd.DataFrame(run_csv("predict m.mboost test.csv")).filter(like="probability")
    np.testing.assert_allclose(actual.astype(float), model.predict_proba(claims[400:]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--patience 5", "--patience needs --validation"),
        ("--scoring error", "only with --patience"),
        ("--subsample 2", "--subsample must be"),
        ("--max-features 3", "--max-features must be"),
        ("--learning-rate 2", "--learning-rate must be"),
        ("--bins 1", "--bins must be"),
        ("--algorithm arc-gv --calibration temperature", "--calibration needs log-odds"),
    ],
)
def test_error_messages_name_the_option(run_failing, claims, flags, message):
    assert message in run_failing(f"{FIT} {flags}")


def test_input_options_cover_every_file_option():
    names = {field.name for field in fields(InputOptions)}
    assert names == {field.name for field in fields(FileOptions)}
