"""`trace` and `predict`, on `.mboost` files and on other libraries' model files."""

import io
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import marginboost as mb
from marginboost.sources.files import stored_table

NUMERIC_COLUMNS = ["value", "exposure"]


@pytest.fixture
def fit_output(run, claims):
    """The standard output of the `fit` command that wrote model.mboost."""
    command = "fit train.csv --label claim --test test.csv --rounds 9 --format csv"
    return run(f"{command} --save model.mboost").stdout


def test_trace_reproduces_the_output_of_fit(run, fit_output):
    command = "trace model.mboost --label claim --train train.csv --test test.csv --format csv"
    assert run(command).stdout == fit_output


def test_predict_keeps_order_and_ids(run_csv, fit_output, claims, monkeypatch):
    monkeypatch.setattr(stored_table, "BATCH_CELLS", 100)
    ids = [f"{row:05}" for row in claims.index]
    claims.drop(columns="claim").assign(id=ids).iloc[:, ::-1].to_csv("new.csv", index=False)
    actual = pd.DataFrame(run_csv("predict model.mboost new.csv --id id"))
    model = mb.load("model.mboost")
    X = claims.drop(columns="claim")
    assert list(actual) == ["id", "prediction", "probability_no", "probability_yes", "score"]
    assert actual["id"].tolist() == ids
    assert actual["prediction"].tolist() == model.predict(X).tolist()
    assert list(map(float, actual["probability_yes"])) == model.predict_proba(X)[:, 1].tolist()


def test_predict_at_a_cutoff_and_a_round(run_csv, fit_output, claims):
    actual = run_csv("predict model.mboost test.csv --cutoff 0.2 --round 3")
    stages = list(mb.load("model.mboost").staged_predict_proba(claims[400:].drop(columns="claim")))
    assert [row["prediction"] == "yes" for row in actual] == (stages[2][:, 1] > 0.2).tolist()


def test_formulas_are_escaped_in_csv_but_not_in_json_or_parquet(run, run_csv, fit_output, claims):
    cells = ["=1+1", "@SUM(A1)", "-2+3", " +cmd", "-5", 'a,"b"', "a;=1"]
    claims[:7].assign(**{"=id": cells}).to_csv("new.csv", index=False)
    command = "predict model.mboost new.csv --id =id"
    assert [row["'=id"] for row in run_csv(command)] == [
        *(f"'{cell}" for cell in cells[:4]),
        *cells[4:],
    ]
    assert '"a;=1"' in run(command).stdout
    assert [row["=id"] for row in json.loads(run(f"{command} --format json").stdout)] == cells
    run(f"{command} -o out.parquet")
    assert pd.read_parquet("out.parquet")["=id"].tolist() == cells


def test_error_in_a_later_batch_preserves_the_existing_output(run_failing, fit_output, monkeypatch):
    monkeypatch.setattr(stored_table, "BATCH_CELLS", 100)
    Path("test.csv").write_text(Path("test.csv").read_text() + "oops,A,1,no\n")
    Path("out.csv").write_text("old")
    assert "'oops' in data row 201" in run_failing("predict model.mboost test.csv --output out.csv")
    assert Path("out.csv").read_text() == "old"
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("output", ["test.csv", "model.mboost", "link.csv"])
def test_output_is_never_an_input(run_failing, fit_output, output):
    Path("link.csv").symlink_to("test.csv")
    assert "also an input" in run_failing(f"predict model.mboost 't*.csv' --output {output}")


def test_xgboost_file_with_classes_and_an_offset(run, run_csv, run_failing, claims):
    claims["start"] = np.log(claims["exposure"])
    claims.to_csv("all.csv", index=False)
    is_claim = claims["claim"] == "yes"
    matrix = xgboost.DMatrix(claims[NUMERIC_COLUMNS], is_claim, base_margin=claims["start"])
    booster = xgboost.train({"objective": "binary:logistic", "max_depth": 2}, matrix, 6)
    booster.save_model("model.json")
    assert "--classes" in run_failing("trace model.json --label claim --test all.csv")
    options = "--classes no,yes --offset start"
    last_row = run_csv(f"trace model.json --label claim --test all.csv {options} --format csv")[-1]
    proba = booster.predict(matrix)
    assert (float(last_row["error"]), last_row["scale"]) == (
        np.mean((proba > 0.5) != is_claim),
        "log-odds",
    )
    actual = pd.read_csv(io.StringIO(run(f"predict model.json all.csv {options}").stdout))
    np.testing.assert_allclose(actual["probability_yes"], proba, atol=1e-6)


def test_offset_replaces_intercept_in_multi_batch_file(run_csv, claims, monkeypatch):
    claims.assign(start=np.log(claims["exposure"])).to_csv("all.csv", index=False)
    is_claim, offset = claims["claim"] == "yes", np.log(claims["exposure"])
    matrix = xgboost.DMatrix(claims[NUMERIC_COLUMNS], is_claim, base_margin=offset)
    booster = xgboost.train({"objective": "binary:logistic", "base_score": 0.2}, matrix, 6)
    booster.save_model("model.json")
    monkeypatch.setattr(stored_table, "BATCH_CELLS", 200)
    options = "--classes no,yes --offset start --format csv"
    last = run_csv(f"trace model.json --label claim --test all.csv {options}")[-1]
    raw_margins = np.where(is_claim, 1, -1) * booster.predict(matrix, output_margin=True) / 2
    assert float(last["exp_loss"]) == pytest.approx(np.exp(-raw_margins).mean(), rel=1e-5)
    assert "total_weight" not in last


def test_pickle_requires_allow_pickle(run_csv, run_failing, claims):
    model = GradientBoostingClassifier(n_estimators=4).fit(claims[NUMERIC_COLUMNS], claims["area"])
    Path("model.pkl").write_bytes(pickle.dumps(model))
    assert "--allow-pickle" in run_failing("predict model.pkl test.csv")
    actual = run_csv("predict model.pkl test.csv --allow-pickle")
    assert [row["prediction"] for row in actual] == model.predict(
        claims[NUMERIC_COLUMNS][400:]
    ).tolist()


def test_a_pipeline_reads_the_columns_of_its_first_step(run_csv, claims):
    encoder = make_column_transformer((OneHotEncoder(), ["area"]), remainder="passthrough")
    model = make_pipeline(encoder, GradientBoostingClassifier(n_estimators=30))
    X, y = claims.drop(columns="claim"), claims["claim"]
    Path("model.pkl").write_bytes(pickle.dumps(model.fit(X, y)))
    actual = run_csv("predict model.pkl test.csv --allow-pickle")
    assert [row["prediction"] for row in actual] == model.predict(X[400:]).tolist()
    last = run_csv("trace model.pkl --test test.csv --label claim --allow-pickle --format csv")[-1]
    assert float(last["error"]) == pytest.approx(1 - model.score(X[400:], y[400:]))


def test_scores_that_are_not_log_odds_give_no_probabilities(run_csv, claims):
    model = mb.AdaBoostClassifier(algorithm="arc-gv").fit(
        claims[NUMERIC_COLUMNS].values, claims["claim"]
    )
    Path("model.pkl").write_bytes(pickle.dumps(model))
    actual = run_csv("predict model.pkl test.csv --allow-pickle --id area --drop claim")
    assert list(actual[0]) == ["area", "prediction", "score"]


def start_process(arguments, **kwargs):
    command = [sys.executable, "-m", "marginboost", *arguments.split()]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **kwargs)


def test_closed_pipe_prints_no_error(fit_output):
    with start_process("predict model.mboost test.csv") as process:
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_signal_removes_temporary_files_without_a_traceback(fit_output, name):
    signum = getattr(signal, name)
    temp_directory = Path("spool").absolute()
    temp_directory.mkdir()
    with start_process(
        "predict model.mboost - --output out.csv",
        stdin=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(temp_directory)},
        preexec_fn=lambda: signal.signal(signum, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not list(temp_directory.glob("marginboost-*")):
            time.sleep(0.05)
        time.sleep(0.05)
        process.send_signal(signum)
        assert process.wait() == 128 + signum
        assert b"Traceback" not in process.stderr.read()
    assert not list(temp_directory.iterdir())
    assert not Path("out.csv").exists()


def test_catboost_reads_na_tokens_as_categories(run_csv, run_failing, claims):
    catboost = pytest.importorskip("catboost")
    X = claims[["value", "area"]].replace({"area": {"B": "?", "C": "nan"}})
    model = catboost.CatBoostClassifier(10, cat_features=["area"], allow_writing_files=False)
    model.fit(X, claims["claim"], verbose=False).save_model("model.cbm")
    X.to_csv("new.csv", index=False)
    actual = [float(row["probability_yes"]) for row in run_csv("predict model.cbm new.csv")]
    np.testing.assert_allclose(actual, model.predict_proba(X)[:, 1])

    X.replace({"area": {"?": ""}}).to_csv("new.csv", index=False)
    assert "missing categories, but there are some in 'area'" in run_failing(
        "predict model.cbm new.csv"
    )


def test_saved_model_stores_its_na_values(run, claims):
    claims.assign(value=claims["value"].where(claims["claim"] == "no", -999)).to_csv("all.csv")
    options = "--label claim --format csv"
    fit_stdout = run(f"fit all.csv {options} --missing -999 --rounds 5 --save model").stdout
    assert run(f"trace model --train all.csv {options}").stdout == fit_stdout


def test_messages_format_parameters_as_options_but_not_cell_values(
    run, run_failing, fit_output, claims
):
    Path("odd.csv").write_text("value,area,exposure\nsample_weight n_jobs,A,1\n")
    assert "use --missing 'sample_weight n_jobs'." in run_failing("predict model.mboost odd.csv")
    claims.assign(area=claims["area"].str.lower()).to_csv("odd.csv", index=False)
    assert "use --allow-unseen." in run_failing("predict model.mboost odd.csv -o out.csv")
    assert "600 of 600 rows" in run("predict model.mboost odd.csv --allow-unseen").stderr


def test_predict_uses_early_stopping_round(run_csv, claims):
    X, y = claims[NUMERIC_COLUMNS], (claims["claim"] == "yes") * 1
    model = xgboost.XGBClassifier(early_stopping_rounds=20, learning_rate=1)
    model.fit(X[:400], y[:400], eval_set=[(X[400:], y[400:])], verbose=False).save_model("m.json")
    actual = [int(row["prediction"]) for row in run_csv("predict m.json test.csv")]
    assert actual == model.predict(X[400:]).tolist()
