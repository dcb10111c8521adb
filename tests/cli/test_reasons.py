import io

import numpy as np
import pandas as pd
import pytest

import marginboost as mb


@pytest.fixture
def model(claims, tmp_path):
    estimator = mb.AdaBoostClassifier(n_estimators=10, max_depth=2, algorithm="real")
    estimator.fit(claims.drop(columns="claim"), claims["claim"]).save(tmp_path / "m.mboost")
    return estimator


def test_reasons_are_the_largest_margin_contributions(run, claims, model):
    run("predict m.mboost test.csv --reasons 2 --round 7 --cutoff 0.2 -o out.parquet")
    actual = pd.read_parquet("out.parquet")
    contributions = mb.contributions(model, claims[400:], actual["prediction"], at_round=7)
    ranked = np.sort(contributions.margin, axis=1)[:, ::-1][:, :2]
    expected = np.where(ranked > 0, ranked, np.nan)
    assert np.isnan(expected).any()
    np.testing.assert_allclose(actual[["contribution_1", "contribution_2"]], expected)
    top_name = np.array(contributions.features)[contributions.margin.argmax(axis=1)]
    assert (
        actual["reason_1"].fillna("").tolist() == np.where(ranked[:, 0] > 0, top_name, "").tolist()
    )


def test_reasons_report_their_scale_and_validate_the_count(run, run_failing, model):
    assert "log-odds margin" in run("predict m.mboost test.csv --reasons 1").stderr
    for reason_count in (0, 4):
        message = run_failing(f"predict m.mboost test.csv --reasons {reason_count}")
        assert "--reasons must be from 1 to the number of features, 3" in message


def test_temperature_is_reported_because_contributions_exclude_it(run, claims, model, tmp_path):
    model.set_params(calibration=None).fit(claims.drop(columns="claim"), claims["claim"])
    model.save(tmp_path / "m.mboost")
    assert "temperature" not in run("predict m.mboost test.csv --reasons 1").stderr
    model.set_params(calibration="temperature").fit(claims.drop(columns="claim"), claims["claim"])
    model.save(tmp_path / "m.mboost")
    output = " ".join(run("predict m.mboost test.csv --reasons 1").stderr.split())
    assert f"temperature, {model.temperature_:.4g}," in output


def test_flip_value_of_each_reason_changes_the_prediction(run, claims):
    model = mb.AdaBoostClassifier(n_estimators=20, max_depth=2).fit(claims, "claim")
    model.save("model.mboost")
    rows = claims[400:].drop(columns="claim").reset_index(drop=True)
    output = pd.read_csv(
        io.StringIO(run("predict model.mboost test.csv --reasons 2").stdout),
        float_precision="round_trip",
    )
    assert output["flip_value_1"][output["reason_1"] == "area"].isna().all()
    for rank in (1, 2):
        flips = output[output[f"reason_{rank}"] == "value"].dropna(subset=f"flip_value_{rank}")
        changed = rows.loc[flips.index].assign(value=flips[f"flip_value_{rank}"])
        assert len(flips) > 5
        assert (model.predict(changed) != flips["prediction"]).all()
