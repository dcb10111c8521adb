"""Supported and unsupported file formats, and detection of silent row loss."""

import bz2
import gzip
import io
import lzma
import zipfile
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import marginboost as mb
from marginboost.sources.factory import open_source

BASE_CSV = "age,city,y\n31,Köln,yes\n45,Bath,no\n8,Köln,no\n"
TABLE = {"age": [31, 45, 8], "city": ["Köln", "Bath", "Köln"], "y": ["yes", "no", "no"]}


def make_zip(*names):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, BASE_CSV)
    return content.getvalue()


def serialize_table(method, **options):
    content = io.BytesIO()
    frame = pd.DataFrame(TABLE).replace("Köln", "Koln" if method == "to_stata" else "Köln")
    getattr(frame, method)(content, **options)
    return content.getvalue()


SUPPORTED_FILES = {
    "UTF-16": BASE_CSV.encode("utf-16"),
    "UTF-16 in gzip": gzip.compress(BASE_CSV.replace(",", "\t").encode("utf-16")),
    "bz2": bz2.compress(BASE_CSV.encode()),
    "xz": lzma.compress(BASE_CSV.encode()),
    "zip": make_zip("a.csv", "__MACOSX/._a.csv"),
    "Feather": serialize_table("to_feather"),
    "write.table": '"age" "city" "y"\n"1" 31 "Köln" "yes"\n"2" 45 "Bath" "no"\n"3" 8 "Köln" "no"\n',
    "write.table with commas": '"age","city","y"\n"1",31,"Köln","yes"\n'
    '"2",45,"Bath","no"\n"3",8,"Köln","no"\n',
    "aligned": "age  city  y\n 31  Köln  yes \n 45  Bath  no\n\n  8  Köln  no\n",
    "a comma after each row of data": BASE_CSV.replace("s\n", "s,\n").replace("o\n", "o,\n"),
    "saved twice": ",Unnamed: 0,age,city,y\n0,0,31,Köln,yes\n1,1,45,Bath,no\n2,2,8,Köln,no\n",
    "saved twice by R": '"","X","age","city","y"\n"1",1,31,Köln,yes\n'
    '"2",2,45,Bath,no\n"3",3,8,Köln,no\n',
    "reset_index": "index,age,city,y\n0,31,Köln,yes\n1,45,Bath,no\n5,8,Köln,no\n",
    "export details": "Exported,2024-01-31\nBy,the bank\n\n" + BASE_CSV,
}
UNSUPPORTED_FILES = {
    "ARFF": "% Iris\n\n@RELATION iris\n@ATTRIBUTE a REAL\n@DATA\n1,2\n",
    "LibSVM": "1 0:5.8 1:2.7\n0 0:5.1 1:3.5\n",
    "Stata": serialize_table("to_stata"),
    "SAS": b"HEADER RECORD*******LIBRARY HEADER RECORD!!!!!!!",
    "SPSS": b"$FL2@(#) IBM SPSS STATISTICS",
    "JSON": serialize_table("to_json", orient="records", lines=True),
    "pickle": serialize_table("to_pickle"),
    "R data": gzip.compress(b"X\n\0\0\0\3"),
    "archive of several files": make_zip("a.csv", "b.csv"),
    "Parquet file inside gzip": gzip.compress(serialize_table("to_parquet")),
}


@pytest.mark.parametrize("content", SUPPORTED_FILES.values(), ids=SUPPORTED_FILES)
def test_supported_formats_are_parsed(write_file, read_file, content):
    assert read_file(write_file(content)) == TABLE


@pytest.mark.parametrize("name", UNSUPPORTED_FILES)
def test_unsupported_format_error_names_the_format(write_file, read_file, name):
    with pytest.raises(mb.InputError, match=name):
        read_file(write_file(UNSUPPORTED_FILES[name]))


def test_sep_directive_sets_separator(write_file, read_file):
    assert read_file(write_file("sep=;\nx;y\n1,5;a\n")) == {"x": [1.5], "y": ["a"]}


def test_database_and_pandas_na_values_are_missing(write_file, read_file):
    table = read_file(write_file("x,at,y\n1,2024-01-31,a\n\\N,NaT,a\n<NA>,,a\n"))
    assert (table["x"], table["at"]) == ([1, None, None], [datetime(2024, 1, 31), None, None])


@pytest.mark.parametrize(
    ("cell", "options", "expected"),
    [
        ("2023-03-26 15:05:00 UTC", {}, datetime(2023, 3, 26, 15, 5)),
        ("3/26/2023 3:05:00 PM", {}, datetime(2023, 3, 26, 15, 5)),
        ("26.03.2023 15:05:00.25", {}, datetime(2023, 3, 26, 15, 5, 0, 250_000)),
        ("230326 05.25", {"date_format": "%y%m%d %S.%f"}, datetime(2023, 3, 26, 0, 0, 5, 250_000)),
        ("26MAR2023", {}, datetime(2023, 3, 26)),
        ("2023-03", {}, datetime(2023, 3, 1)),
        ("Mar-2023", {}, datetime(2023, 3, 1)),
        ("9999-12-31", {}, datetime(9999, 12, 31)),
    ],
)
def test_date_formats_are_parsed(write_file, read_file, cell, options, expected):
    assert read_file(write_file(f"at,y\n{cell},1\n"), **options)["at"] == [expected]


@pytest.mark.parametrize("cell", ["26MAR23", "Mar-23", "26MAR2023:10:00:00"])
def test_unparseable_dates_are_rejected(write_file, read_file, cell):
    with pytest.raises(mb.InputError, match="should hold dates"):
        read_file(write_file(f"at,y\n{cell},1\n"))


def test_int96_timestamps_do_not_overflow(tmp_path, read_file):
    table = pa.table({"until": [datetime(9999, 12, 31)]})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    assert read_file(tmp_path / "a.parquet") == table.to_pydict()


def test_ambiguous_decimal_point_after_head_rows_is_rejected(write_file, read_file):
    path = write_file("amount;y\n" + "950;a\n" * 400 + "2.550;b\n")
    with pytest.raises(mb.InputError, match=r"'2\.550' in data row 401"):
        read_file(path)
    assert read_file(path, thousands=".")["amount"][-1] == 2550


@pytest.mark.parametrize("options", [{}, {"header": False}])
def test_sparse_first_data_row_is_not_skipped_as_title(write_file, read_file, options):
    assert len(read_file(write_file("x,,,,3\n" + "x,1,2,3,4\n" * 9), **options)["column1"]) == 10


@pytest.mark.parametrize("row_template", ["{}\t{}\ta\n", "{1}\t{0}\ta\n", "{1}\ta\t{0}\n"])
def test_unclosed_quote_is_rejected(write_file, read_file, row_template):
    cells = ["a", '"Big', "b", "c", '32"', "d"]
    path = write_file(
        "p\tq\tr\n" + "".join(row_template.format(cell, index) for index, cell in enumerate(cells))
    )
    with pytest.raises(mb.InputError, match=r"'Big.*never closed.*quotes=False"):
        read_file(path)
    assert cells in read_file(path, quotes=False).values()
    assert len(read_file(path, quotes=True)["p"]) == 3


def test_skip_counts_empty_worksheet_rows(tmp_path, read_file):
    workbook = openpyxl.Workbook()
    for row in ([], [], ["a", "b"], [1, 2], [3, 4], [5, 6]):
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    assert read_file(tmp_path / "a.xlsx", skip=2) == {"a": [1, 3, 5], "b": [2, 4, 6]}


@pytest.mark.parametrize("pattern", ["", "*.parquet", "**/*"])
@pytest.mark.parametrize(
    ("table_format", "log_path"),
    [("Delta", "_delta_log/0.json"), ("Iceberg", "metadata/v1.metadata.json")],
)
def test_table_with_transaction_log_is_rejected(
    write_file, read_file, tmp_path, pattern, table_format, log_path
):
    write_file(serialize_table("to_parquet"), "part-0.parquet")
    write_file("{}", log_path)
    with pytest.raises(mb.InputError, match=f"{table_format} table"):
        read_file(tmp_path / pattern)


@pytest.mark.parametrize("pattern", ["", "**/*.parquet", "*"])
def test_spark_temporary_files_are_ignored(write_file, read_file, tmp_path, pattern):
    for name in ("part-0.parquet", "_temporary/0/part-0.parquet"):
        write_file(serialize_table("to_parquet"), name)
    write_file("", "_SUCCESS")
    assert read_file(tmp_path / pattern) == TABLE


def test_part_files_are_read_in_natural_sort_order(write_file, read_file, tmp_path):
    for index in range(12):
        write_file(f"x,y\n{index},a\n", f"part.{index}")
    assert read_file(tmp_path / "part.*")["x"] == list(range(12))


def test_parquet_index_column_is_excluded(tmp_path, read_file):
    pd.DataFrame({"Unnamed: 0": range(3)} | TABLE).to_parquet(tmp_path / "a.parquet")
    assert read_file(tmp_path / "a.parquet") == TABLE


def test_file_modified_between_passes_is_rejected(write_file, small_batches):
    source = open_source(write_file("x,y\n" + "1,a\n" * 90), "y")
    assert sum(len(batch.X) for batch in source.read_batches()) == 90
    write_file("x,y\n" + "2,a\n" * 91)
    with pytest.raises(mb.InputError, match="changed while it was being read"):
        list(source.read_batches())


def test_data_file_cache_is_invalidated_by_file_changes(write_file, tmp_path):
    write_file("x,y\n1,a\n", "1.csv")
    file = mb.DataFile(tmp_path / "*.csv")
    for content, name, expected in [
        (None, None, [1]),
        ("x,y\nlow,a\n", "1.csv", ["low"]),
        ("x,y\nhigh,a\n", "2.csv", ["low", "high"]),
    ]:
        if content:
            write_file(content, name)
        assert pa.concat_tables(file.read_frames())["x"].to_pylist() == expected


@pytest.mark.parametrize("options", [{"skip": 1}, {"separator": ";"}, {"sheet": "a"}])
def test_option_unsupported_by_format_is_rejected(write_file, read_file, options):
    with pytest.raises(mb.InputError, match="does not apply") as exc_info:
        read_file(write_file(serialize_table("to_parquet")), **options)
    assert [parameter.name for parameter in exc_info.value.parameters] == list(options)


def test_options_are_not_overridden_by_a_model(write_file):
    path = write_file("x,area,y\n" + "1,NA,a\n2,EU,b\n" * 9)
    model = mb.AdaBoostClassifier().fit(mb.DataFile(path, categories="area", drop="x"), "y")
    assert mb.margins(model, path, "y").error == 0
    schema = model.to_ensemble().schema
    batch = open_source(mb.DataFile(path, missing="NA"), schema=schema).single_batch
    assert batch.X["area"].null_count == 9
    with pytest.raises(mb.InputError, match="the model needs 'area'"):
        model.predict(mb.DataFile(path, drop="area"))


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["-999", "5", "7"], {"missing": -999}),
        (["n.a.", "5", "7"], {"missing": "n.a."}),
        (["2.550", "950", "1.200"], {"thousands": "."}),
        (["01/02/24", "02/01/24", "03/01/24"], {"date_format": "%d/%m/%y"}),
        (["01/02/2024", "02/01/2024", "13/01/2024"], {}),
    ],
)
def test_model_stores_parsing_options(write_file, tmp_path, cells, options):
    rows = [f"{cell}\t{label}\n" for cell, label in zip(cells, "aba", strict=True)]
    file = mb.DataFile(write_file("x\ty\n" + "".join(rows * 5)), **options)
    model = mb.AdaBoostClassifier().fit(file, "y")
    model.save(tmp_path / "model")
    expected = model.decision_function(file)[:2]
    assert expected[0] < 0 < expected[1]
    for estimator in (model, mb.load(tmp_path / "model")):
        actual = estimator.decision_function(write_file("x\ty\n" + "".join(rows[:2]), "new.tsv"))
        np.testing.assert_array_equal(actual, expected)


def test_stored_na_value_applies_to_data_frames(write_file):
    path = write_file("x,y\n" + "-999,a\n1,b\n5,a\n" * 5)
    model = mb.AdaBoostClassifier(n_estimators=1).fit(mb.DataFile(path, missing=-999), "y")
    assert model.predict(pd.read_csv(path)).tolist() == ["a", "b", "a"] * 5
