"""The `fit` and `demo` commands, compared with the Python API."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import marginboost as mb
from marginboost.cli.validation import read_labels
from marginboost.sources.files import stored_table
from marginboost.sources.labels import encode_classes, make_holdout_mask

FIT = "fit train.csv --label claim --rounds 12"


def read_table(result):
    return pd.read_csv(io.StringIO(result.stdout))


def test_csv_output_equals_the_python_trace(run, claims):
    options = "--depth 2 --algorithm real --learning-rate 0.5 --weight exposure --ties correct"
    actual = read_table(run(f"{FIT} --test test.csv {options} --threshold 0.1,0.25 --format csv"))
    X, y, weight = claims[["value", "area"]], claims["claim"], claims["exposure"]
    model = mb.AdaBoostClassifier(n_estimators=12, max_depth=2, algorithm="real", learning_rate=0.5)
    model.fit(X[:400], y[:400], sample_weight=weight[:400])
    for role, row_slice in {"train": slice(400), "held-out": slice(400, None)}.items():
        expected = mb.trace(
            model,
            X[row_slice],
            y[row_slice],
            sample_weight=weight[row_slice],
            thresholds=[0.1, 0.25],
            ties="correct",
        )
        for name, values in expected.to_columns().items():
            np.testing.assert_allclose(actual[actual["sample"] == role][name], values, rtol=1e-12)
    assert set(actual["ties"]) == {"correct"}


def test_table_states_conventions_in_80_columns_without_ansi_codes(run, claims):
    result = run(f"{FIT} --test-fraction 0.25 --validation test.csv --show 3,12")
    for phrase in ("train: 300 rows", "held-out: 100 rows", "normalized", "counts as an error"):
        assert phrase in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert "\x1b" not in result.stdout + result.stderr
    assert "Validation error is least at round" in result.stderr


def test_json_with_segments_and_a_base_rate_cutoff(run, claims):
    result = run(
        f"{FIT} --test test.csv --weight exposure --by area --cutoff base-rate --format json"
    )
    document = json.loads(result.stdout, parse_constant=pytest.fail)
    train = claims[:400]
    base_rate = np.average(train["claim"] == "yes", weights=train["exposure"])
    assert document["cutoff"] == pytest.approx(base_rate)
    row_counts = {part["segment"]: part["rows"] for part in document["samples"][1]["segments"]}
    assert row_counts == claims[400:]["area"].value_counts().to_dict()


def test_by_class_gives_one_segment_per_class(run_csv, claims):
    assert {row["segment"] for row in run_csv(f"{FIT} --by class --format csv")} == {
        "",
        "no",
        "yes",
    }


def test_split_is_stratified_seeded_and_independent_of_batch_size(claims, tmp_path, monkeypatch):
    def compute_split(seed):
        labels = read_labels(mb.DataFile(tmp_path / "train.csv").open(), "claim")
        return make_holdout_mask(encode_classes(labels), 0.3, seed)

    baseline = compute_split(0)
    assert baseline.sum() == 120
    for label in ("yes", "no"):
        class_mask = baseline[claims["claim"][:400] == label]
        assert abs(class_mask.sum() - 0.3 * len(class_mask)) <= 1
    assert (baseline != compute_split(1)).any()
    monkeypatch.setattr(stored_table, "BATCH_CELLS", 28)
    assert (baseline == compute_split(0)).all()


def test_streamed_fit_equals_in_memory_fit(run, claims, monkeypatch):
    command = f"{FIT} --test-fraction 0.3 --drop value --format csv"
    baseline = read_table(run(command))
    monkeypatch.setattr(stored_table, "BATCH_CELLS", 200)
    pd.testing.assert_frame_equal(read_table(run(command)), baseline, rtol=1e-9)


def test_stdin_input_equals_file_input(run, claims):
    options = "--label claim --rounds 5 --test-fraction 0.2"
    stdin_result = run(f"fit - {options}", stdin=Path("train.csv").read_bytes())
    assert stdin_result.stdout == run(f"fit train.csv {options}").stdout


def test_duplicated_test_rows_are_counted(run, claims):
    assert "training rows" not in run(f"{FIT} --test test.csv").stderr
    claims[393:500].iloc[:, ::-1].to_parquet("leaky.parquet")
    notes = run(f"{FIT} --test leaky.parquet").stderr
    assert "7 rows" in notes
    assert "training rows" in notes


def test_estimator_warning_is_printed_as_a_note(run):
    Path("xor.csv").write_text("a,b,y\n0,0,0\n0,1,1\n1,0,1\n1,1,0\n")
    output = run("fit xor.csv --label y --depth 1").stderr.splitlines()
    assert output
    assert all(line.startswith("Note: ") for line in output)


def test_identifiers_and_regression_targets_are_rejected(run, run_failing, claims):
    claims.assign(policy=[f"P-{row}" for row in claims.index]).to_csv("train.csv", index=False)
    assert "'policy' is different in most rows" in run_failing(FIT)
    assert "regression target" in run_failing("fit train.csv --label value --drop policy")
    run(f"{FIT} --drop policy")
    run(f"{FIT} --categories policy")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--label clam", "Did you mean 'claim'?"),
        ("--test absent.csv", "absent.csv: there is no such file"),
        ("--test test.csv --test-fraction 0.2", "not both"),
        ("--test train.csv --test test.csv", "--test takes one value, but was given 2 times"),
        ("--header --no-header", "--header takes one value"),
        ("--sheet 2024", "--sheet does not apply to the format of train.csv"),
        ("--test-fraction 25", "between 0 and 1"),
        ("--test-fraction 0.0001", "leaves none"),
        ("--threshold 2", "--scale raw"),
        ("--quantile 5", "from 0 to 1"),
        ("--cutoff 1", "--cutoff"),
        ("--show 99 --save model", "no round 99"),
        ("--label area --cutoff 0.3 --save model", "--cutoff needs two classes, but there are 3"),
        ("--validation - --test -", "Only one sample"),
        ("--nu 0.1", "only to --algorithm adaboost-star"),
        ("--learning-rate 3", "--learning-rate"),
        ("--jobs 0", "--jobs must be a nonzero integer"),
        ("--weight area", "'area' should hold numbers"),
        ("--weight claim", "cannot be the label and a weight"),
        ("--save train.csv", "also an input"),
        ("--test test.csv --report ./test.csv", "also an input"),
        ("--save same --report same", "the same file"),
        ("--report absent/report.html", "directory does not exist"),
    ],
)
def test_invalid_options_are_rejected_without_writing_files(run_failing, claims, options, message):
    original_files = {path: path.read_bytes() for path in Path().iterdir()}
    prefix = FIT.replace("--label claim", "") if "--label" in options else FIT
    assert message in run_failing(f"{prefix} {options}")
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_files


@pytest.mark.parametrize(
    ("column", "last_cell", "message"),
    [
        ("claim", "yes.", "never saw the label 'yes.'. Its labels are 'no', 'yes'"),
        ("value", "n.a.", "'n.a.' in data row 600"),
        ("exposure", -1, "--weight must be finite and not negative"),
        ("exposure", None, "data row 600 has no weight"),
    ],
)
def test_invalid_test_file_is_rejected_before_the_fit(
    run_failing, claims, monkeypatch, column, last_cell, message
):
    monkeypatch.setattr(stored_table, "BATCH_CELLS", 400)
    cells = [*claims[column][:-1], last_cell]
    claims.assign(**{column: cells}).to_csv("test.csv", index=False)
    output = run_failing(f"{FIT} --test test.csv --weight exposure --save model")
    assert output.startswith("Error: test.csv: ")
    assert message in output
    assert not Path("model").exists()


def test_too_many_segments_are_rejected_before_the_fit(run_failing):
    Path("many.csv").write_text("x,y\n" + "".join(f"{row},{row % 2}\n" for row in range(1100)))
    assert "1,100 different values" in run_failing("fit many.csv --label y --by x --save model")
    assert not Path("model").exists()


def test_control_characters_and_markup_are_not_interpreted(run, run_failing):
    Path("odd.csv").write_text("x,y\n1,[red]a\n2,\x1b[2Jb\n3,[red]a\n")
    output = run("fit odd.csv --label y --by class").stdout
    assert "[red]a" in output
    assert "\x1b" not in output + run_failing("fit '\x1b[2J.csv' --label y")


def test_demo_prints_a_review_and_writes_a_report(run):
    result = run("demo")
    text = " ".join(result.stdout.split())
    assert "does not hold up. The cause is a data error in worst perimeter." in text
    assert "worst perimeter is about 0.1 times what it was" in text
    (report,) = Path().iterdir()
    assert str(report.absolute()) in result.stderr
    assert "<html" in report.read_text("utf-8")


@pytest.mark.parametrize("spelling", ["Good", "good.", "\uff47ood"])
def test_near_duplicate_labels_are_rejected_unless_declared_categorical(run, spelling):
    Path("rows.csv").write_text(f"x,risk\n1,good\n2,bad\n3,{spelling}\n4,bad\n", "utf-8")
    assert "look like one class" in run("fit rows.csv --label risk", 2).stderr
    assert "3 classes" in run("fit rows.csv --label risk --categories risk").stdout
