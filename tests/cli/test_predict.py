"""`predict`: predictions, identifier columns and output paths."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb

import marginboost as mb
from marginboost.cli.batch_prediction import BatchPredictor
from marginboost.sources.files import stored_table


@pytest.fixture
def model(run, claims):
    run("fit train.csv --label claim --rounds 5 --save m.mboost")


@pytest.mark.parametrize("cutoff", ["0.2", "base-rate"])
def test_saved_model_keeps_cutoff_of_fit(cutoff, run, claims):
    run(f"fit train.csv --label claim --cutoff {cutoff} --algorithm gentle --save m.mboost")
    run("predict m.mboost test.csv -o scored.csv")
    output = pd.read_csv("scored.csv")
    expected = 0.2 if cutoff == "0.2" else np.mean(claims["claim"][:400] == "yes")
    assert ((output["prediction"] == "yes") == (output["probability_yes"] > expected)).all()
    assert mb.load("m.mboost").predict("test.csv").tolist() == output["prediction"].tolist()


@pytest.mark.usefixtures("model")
def test_escaped_identifiers_are_reported_and_parquet_keeps_them(run, claims):
    claims.assign(key=[f"-Nx{row}" for row in range(600)]).to_csv("new.csv", index=False)
    result = run("predict m.mboost new.csv --id key")
    assert result.stdout.splitlines()[1].startswith("'-Nx0,")
    assert "'key'" in result.stderr
    assert "--format parquet" in result.stderr
    assert not run("predict m.mboost new.csv --id key -o scored.parquet").stderr
    assert (
        pd.read_parquet("scored.parquet")["key"].tolist() == pd.read_csv("new.csv")["key"].tolist()
    )


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize(
    "arguments",
    [
        "rows -o rows/scored.parquet",
        "rows -o rows/../rows/scored --format parquet",
        "'rows/*.parquet' -o rows/scored.parquet",
        "'t*.csv' -o total.csv",
    ],
)
def test_output_that_matches_an_input_pattern_is_rejected(arguments, run, run_failing, claims):
    Path("rows").mkdir()
    claims.to_parquet("rows/p0.parquet")
    assert "would become part of the input" in run_failing(f"predict m.mboost {arguments}")
    run("predict m.mboost rows -o rows/scored.csv")


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize(
    ("content", "message"), [(b"", "is empty"), (b"<html>", "is not a Parquet")]
)
def test_error_names_unreadable_file_in_directory(content, message, run_failing, claims):
    Path("rows").mkdir()
    claims.to_parquet("rows/p0.parquet")
    Path("rows/p1.parquet").write_bytes(content)
    assert f"p1.parquet' {message}" in run_failing("predict m.mboost rows")


@pytest.mark.usefixtures("model")
def test_header_may_have_a_trailing_comma(run):
    Path("new.csv").write_text(Path("test.csv").read_text().replace("\n", ",\n", 1))
    assert run("predict m.mboost new.csv").stdout == run("predict m.mboost test.csv").stdout


@pytest.mark.filterwarnings("ignore:The model never predicts")
def test_batch_size_decreases_with_class_count(run, monkeypatch):
    frame = pd.DataFrame({"x": np.arange(600), "y": np.arange(600) // 6})
    mb.AdaBoostClassifier(n_estimators=2).fit(frame, "y").save("m.mboost")
    frame.to_csv("rows.csv", index=False)
    expected = run("predict m.mboost rows.csv --id x").stdout
    batch_sizes = []
    predict_batch = BatchPredictor.__call__

    def record_batch(self, batch, n_threads):
        batch_sizes.append(len(batch.X.original))
        return predict_batch(self, batch, n_threads)

    monkeypatch.setattr(BatchPredictor, "__call__", record_batch)
    monkeypatch.setattr(stored_table, "BATCH_CELLS", 10_000)
    assert run("predict m.mboost rows.csv --id x").stdout == expected
    assert max(batch_sizes) == 100


def test_unrecorded_missing_value_error_suggests_valid_option(run, run_failing, claims):
    X = claims[["value"]].mask((claims["claim"] == "yes") & (claims["exposure"] > 1), -999, axis=0)
    model = xgb.XGBClassifier(n_estimators=20, max_depth=2, missing=-999).fit(
        X, claims["claim"] == "yes"
    )
    model.save_model("model.json")
    X.to_csv("new.csv", index=False)
    message = run_failing("predict model.json new.csv")
    assert "--model-missing -999" in message
    assert "--model-missing nan" in message
    run("predict model.json new.csv --model-missing -999 -o scored.csv")
    assert pd.read_csv("scored.csv")["prediction"].tolist() == model.predict(X).tolist()
