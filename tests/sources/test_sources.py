"""Files as sources for a model, and Parquet types and partitioning."""

import pickle
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier

import marginboost as mb
from marginboost.sources.factory import open_source
from marginboost.sources.files import text_readers
from marginboost.sources.files.file_source import open_file
from marginboost.sources.sampling import sample_rows
from marginboost.sources.schema import Feature, Schema


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=300), rng.choice([" a", "NA", "7"], 300)
    y = np.where(x + (group == "NA") + rng.normal(size=300) > 0, "yes", "no")
    x[::17] = np.nan
    columns = {"x": x, "group": pd.Categorical(group), "w": rng.integers(0, 4, 300), "y": y}
    return pd.DataFrame(columns)


@pytest.mark.parametrize("batches", ["one", "many"])
@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet"])
def test_file_trace_equals_data_frame_trace(frame, tmp_path, request, suffix, batches):
    if batches == "many":
        request.getfixturevalue("small_batches")
    model = HistGradientBoostingClassifier(max_iter=8).fit(frame[["x", "group"]], frame["y"])
    path, reordered = tmp_path / f"data.{suffix}", frame[["y", "w", "group", "x"]]
    if suffix == "parquet":
        reordered.to_parquet(path, row_group_size=41)
    else:
        reordered.to_csv(path, index=False)
    actual = mb.trace(model, path, "y", sample_weight="w", by="group")
    expected = mb.trace(
        model, frame[["x", "group"]], frame["y"], sample_weight=frame["w"], by="group"
    )
    assert list(actual.segments) == list(expected.segments)
    for name, values in expected.to_columns().items():
        is_exact = name.startswith(("quantile", "error", "tail", "min"))
        np.testing.assert_allclose(actual.to_columns()[name], values, rtol=0 if is_exact else 1e-12)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["yes", "no"], ["yes", "no"]),
        (["TRUE", "FALSE"], ["TRUE", "FALSE"]),
        (["+1", "-1"], [1, -1]),
        (["1.0", "0.0"], [1, 0]),
        (["01", "02"], ["01", "02"]),
    ],
)
def test_labels_are_strings_unless_unformatted_numbers(write_file, cells, labels):
    path = write_file("x,y\n" + "".join(f"5,{cell}\n" for cell in cells))
    assert repr(open_source(path, "y").single_batch.y.to_pylist()) == repr(labels)


def test_missing_label_error_names_the_row(write_file, small_batches):
    source = open_source(write_file("x,y\n" + "1,a\n" * 70 + "2,\n"), "y")
    with pytest.raises(mb.InputError, match="data row 71 has no label in column 'y'"):
        list(source.read_batches())


@pytest.mark.parametrize("classes", [("no", "yes"), (0, 1)])
def test_unknown_label_error_lists_both_label_sets(write_file, classes):
    batch = open_source(write_file("x,y\n1,no.\n2,yes.\n"), "y", classes=classes).single_batch
    with pytest.raises(mb.InputError, match=rf"{classes[1]!r}; this dataset's are 'no\.', 'yes\.'"):
        batch.encode_labels(classes, 2)


def test_schema_determines_types_and_selects_columns(write_file):
    schema = Schema((Feature(levels=("007", "V1")), Feature(), Feature()), ("code", "a b", "flag"))
    path = write_file("junk,A_B,code,flag,y\n1,2,007,True,True\nn.a.,3,8,false,False\n")
    batch = open_source(path, "y", schema=schema, classes=(False, True)).single_batch
    assert batch.X.to_pydict() == {"code": ["007", "8"], "a b": [2, 3], "flag": [1, 0]}
    assert batch.y.to_pylist() == [True, False]
    with pytest.raises(mb.InputError, match=r"'junk' should hold numbers, but has 'n\.a\.'"):
        open_source(path, schema=Schema((Feature(),), ("junk",)))


def test_unnamed_schema_matches_columns_by_position(write_file):
    path, schema = write_file("id,a,y,b\n9,1,0,2\n"), Schema((Feature(), Feature()))
    with pytest.raises(mb.InputError, match=r"DataFile\(drop="):
        open_source(path, "y", schema=schema)
    batch = open_source(mb.DataFile(path, drop=["id"]), "y", schema=schema).single_batch
    assert batch.X.to_pylist() == [{"a": 1, "b": 2}]


def test_dropped_column_can_define_segments(write_file):
    file = mb.DataFile(write_file("x,g,y\n1,3,a\n"), drop="g")
    batch = open_source(file, "y", by="g").single_batch
    assert (batch.X.column_names, batch.segment.to_pylist()) == (["x"], [3])


def test_single_batch_file_is_parsed_once(write_file, monkeypatch):
    calls, reader = [], text_readers.DelimitedText
    read_blocks = reader.read_blocks
    monkeypatch.setattr(reader, "read_blocks", lambda *args: calls.append(1) or read_blocks(*args))
    source = open_source(write_file("x,y\n1,a\n2,b\n"), "y")
    assert [len(batch.X) for _ in range(3) for batch in source.read_batches()] == [2, 2, 2]
    assert len(calls) == 1


def test_loaders_are_picklable_and_load_same_rows(frame, tmp_path, small_batches):
    for index, (start, stop) in enumerate([(0, 100), (100, 100), (100, 300)]):
        frame[start:stop].to_parquet(tmp_path / f"{index}.parquet", row_group_size=23)
    (tmp_path / "_SUCCESS").touch()
    mask = (np.arange(300) % 3 > 0) & (np.arange(300) > 40)
    source = open_file(mb.DataFile(tmp_path).open(), "y", "w", row_mask=mask)
    loaded_batches = [pickle.loads(pickle.dumps(loader))() for loader in source.loaders]
    for batches in (loaded_batches, list(source.read_batches())):
        assert [batch.index for batch in batches] == list(range(len(batches)))
        actual = np.concatenate([batch.X["x"].to_numpy() for batch in batches])
        np.testing.assert_array_equal(actual, frame["x"][mask])


def test_hive_partition_directories_are_columns(tmp_path, read_file):
    table = pa.table({"x": [1.5, 2.5], "year": [2023, 2024], "area": ["a/b", "c"]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["year", "area"])
    assert read_file(tmp_path) == read_file(tmp_path / "**/*.parquet") == table.to_pydict()


def test_parquet_types_are_converted(tmp_path, read_file):
    noon = datetime(2024, 1, 1, 12)
    columns = {"money": [Decimal("0.30"), None], "at": [noon.replace(tzinfo=UTC), None]}
    columns |= {"zip": [75, None], "n": [1, -999], "tags": [["a"], []]}
    pq.write_table(pa.table(columns), path := tmp_path / "data.parquet")
    with pytest.raises(mb.InputError, match=r"drop=\['tags'\]"):
        read_file(path)
    assert read_file(path, drop=["tags"], categories=["zip"], missing=["-999"]) == {
        "money": [0.3, None],
        "at": [noon, None],
        "zip": ["75", None],
        "n": [1, None],
    }


def test_stored_pandas_index_is_excluded(frame, tmp_path, read_file):
    frame.sample(frac=1, random_state=0).to_parquet(path := tmp_path / "data.parquet")
    assert list(read_file(path)) == list(frame)


def test_float_formatted_codes_match_categories(write_file):
    schema = Schema((Feature(levels=("75", "92")),), ("zip",))
    batch = open_source(write_file("zip,n\n75.0,1\n,1\n92,1\n13,1\n"), schema=schema).single_batch
    assert batch.X["zip"].to_pylist() == ["75", None, "92", "13"]


def test_non_text_codec_is_rejected():
    with pytest.raises(mb.InputError, match="text encoding; got 'hex'"):
        mb.DataFile("any.csv", encoding="hex")


@pytest.mark.parametrize("mask", [None, (np.arange(300) % 3 > 0) & (np.arange(300) > 40)])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_file_of_known_length_is_sampled_in_one_pass(frame, tmp_path, small_batches, suffix, mask):
    frame = frame[["x", "w", "y"]][:299].assign(x=np.arange(299.0))
    mask = None if mask is None else mask[:299]
    getattr(frame, f"to_{suffix}")(path := tmp_path / "data", index=False)
    source = open_file(mb.DataFile(path).open(), "y", row_mask=mask)
    read_batches = source.read_batches
    passes = []
    source.read_batches = lambda: passes.append(1) or read_batches()
    actual = sample_rows(source, 50, 1)
    expected = sample_rows(open_source(frame if mask is None else frame[mask], "y"), 50, 1)
    assert (len(passes), actual.n_rows) == (1, expected.n_rows)
    values = np.concatenate([batch.X["x"].to_numpy() for batch in actual.source.read_batches()])
    np.testing.assert_array_equal(values, expected.source.single_batch.X["x"])


def test_duplicate_parquet_column_names_are_rejected(tmp_path):
    pq.write_table(pa.table([[1], [2], [0]], ["a", "a", "y"]), path := tmp_path / "data.parquet")
    with pytest.raises(mb.InputError, match=r"data\.parquet: column names must be unique.*'a'"):
        open_source(path, "y")


@pytest.mark.parametrize("parameter", ["y", "weight", "by", "offset"])
def test_empty_column_name_is_rejected(write_file, parameter):
    with pytest.raises(mb.InputError, match="There is no column ''"):
        open_source(write_file("x,y\n1,a\n"), **{parameter: ""})


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_column_is_blank_only_if_every_row_is(tmp_path, small_batches, suffix):
    blank_cells = {"none": None, "nan": np.nan, "empty": "", "spaces": " "}
    frame = pd.DataFrame({"x": range(100), **blank_cells, "last": [None] * 99 + ["a"], "na": "NA"})
    getattr(frame, f"to_{suffix}")(path := tmp_path / "data", index=False)
    table = mb.DataFile(path).open()
    assert list(filter(table.is_blank, table.names)) == list(blank_cells)
