"""Detection of the separator, encoding, header and layout of text files and workbooks."""

import csv
import gzip
import io
import os
import sys
import tempfile
import threading
from datetime import date, datetime

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import marginboost as mb

BASE_CSV = "age,city,rate,y\n31,Köln,1.5,yes\n45,New York,-0.25,no\n,Köln,2,yes\n28,Oslo,3,no\n"
EXPECTED_TABLE = {
    "age": [31, 45, None, 28],
    "city": ["Köln", "New York", "Köln", "Oslo"],
    "rate": [1.5, -0.25, 2, 3],
    "y": ["yes", "no", "yes", "no"],
}
VARIANTS = {
    "clean": BASE_CSV,
    "tabs": BASE_CSV.replace(",", "\t"),
    "bars": BASE_CSV.replace(",", "|"),
    "semicolons": BASE_CSV.replace(",", ";"),
    "decimal commas": BASE_CSV.replace(",", ";").replace(".", ","),
    "byte-order mark": "\ufeff" + BASE_CSV,
    "Windows line ends": BASE_CSV.replace("\n", "\r\n"),
    "old Mac line ends": BASE_CSV.replace("\n", "\r"),
    "mixed line ends": BASE_CSV.replace("\n", "\r\n", 2),
    "no last line end": BASE_CSV.rstrip(),
    "title": "Claims, 2024\n\n" + BASE_CSV,
    "padded title": "Claims,,,\n,,,\n" + BASE_CSV,
    "separator line": "sep=,\n" + BASE_CSV,
    "empty rows": BASE_CSV.replace("no\n", "no\n\n,,,\n   \n , , , \n"),
    "spaces": BASE_CSV.replace(",", " , "),
    "space, then quotes": BASE_CSV.replace(",New York", ', "New York"'),
    "no-break space": BASE_CSV.replace("New York", "New\xa0York"),
    "decomposed accent": BASE_CSV.replace("ö", "o\u0308", 1),
    "typographic minus": BASE_CSV.replace("-", "\N{MINUS SIGN}"),
    "trailing separator": BASE_CSV.replace("\n", ",\n"),
    "row numbers": "".join(
        f"{index - 1 if index else ''},{line}\n" for index, line in enumerate(BASE_CSV.splitlines())
    ),
    "missing-value marker": BASE_CSV.replace("\n,", "\n ?,"),
    "gzip": gzip.compress(BASE_CSV.encode(), mtime=0),
}


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_layout_variants_parse_to_same_table(write_file, read_file, content):
    assert read_file(write_file(content)) == EXPECTED_TABLE


@pytest.mark.parametrize("encoding", ["cp1252", "cp850"])
def test_non_utf8_file_requires_encoding_option(write_file, read_file, encoding):
    path = write_file(BASE_CSV.encode(encoding))
    with pytest.raises(mb.InputError, match=r"DataFile\(encoding="):
        read_file(path)
    assert read_file(path, encoding=encoding) == EXPECTED_TABLE


def test_invalid_byte_after_head_rows_suggests_encoding_option(write_file, read_file):
    with pytest.raises(mb.InputError, match=r"DataFile\(encoding="):
        read_file(write_file(b"a,b\n" + b"1,x\n" * 20_000 + b"2,K\xf6ln\n"))


def test_without_a_header_columns_are_named_by_position(write_file, read_file):
    table = read_file(write_file("|a remark\n39, State, <=50K\n50, ?, >50K\n38, State, <=50K\n"))
    assert table == {
        "column1": [39, 50, 38],
        "column2": ["State", None, "State"],
        "column3": ["<=50K", ">50K", "<=50K"],
    }


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("A11 6 1\nA12 48 2\nA11 12 1\n", ["column1", "column2", "column3"]),
        ("n,y,red\ny,y,blue\nn,n,red\n", ["column1", "column2", "column3"]),
        ("v1,v2,party\ny,y,blue\nn,n,red\n", ["v1", "v2", "party"]),
        ("0,1,2\n0.5,1.5,1\n2.5,3.5,0\n", ["0", "1", "2"]),
        ("2023,2024,y\n5,6,1\n7,8,0\n", ["2023", "2024", "y"]),
        ("Max,max\n1,2\n", ["Max", "max"]),
    ],
)
def test_header_is_detected(write_file, read_file, content, names):
    assert list(read_file(write_file(content))) == names


@pytest.mark.parametrize("cell", ["1.5", "north"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
def test_repeated_header_of_concatenated_files_is_dropped(write_file, read_file, cell, bom):
    header, body = f"{bom}place,vote\n", f"{cell},yes\n{cell},no\n" * 200
    assert read_file(write_file(2 * (header + body))) == read_file(
        write_file(header + 2 * body, "clean.csv")
    )


def test_row_equal_to_numeric_header_is_data(write_file, read_file):
    assert read_file(write_file("0,1,2\n5,6,7\n0,1,2\n")) == {"0": [5, 0], "1": [6, 1], "2": [7, 2]}


def test_options_override_detection(write_file, read_file):
    path = write_file("a:b\nc:d\n7:8\n1:2\n")
    assert read_file(path, separator=":", skip=2, header=True) == {"7": [1], "8": [2]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("a,b\n", "no rows"),
        ("a,b,a\n1,2,3\n", "repeated: 'a'"),
        ("a,b,c\n1,2,3\n4,5,6,7\n8,9,10\n", "line 3 has 4 cells, not 3"),
        ("a,b,c\n1,2,3\n4,5,6\n8,9", "line 4 has 2 cells, not 3"),
        ("a,b,c\n1,2,3,4\n5,6,7,8\n", "line 1 has 3 cells"),
        ('a,b\n1,x\n2,x\n3,"y\n4,x\n5,y\n', "never closed"),
        (gzip.compress(BASE_CSV.encode(), mtime=0)[:-20], "cannot be read"),
        (b"PAR1 and no more", "cannot be read"),
        (b"PK\x03\x04 and no more", "not a zip file"),
    ],
)
def test_malformed_files_are_rejected(write_file, read_file, content, message):
    with pytest.raises(mb.InputError, match=message):
        read_file(write_file(content))


def test_space_aligned_columns_are_parsed(write_file, read_file):
    assert read_file(write_file(" 1 10\n10  1\n")) == {"column1": [1, 10], "column2": [10, 1]}


def test_unknown_column_error_suggests_closest_name(write_file):
    with pytest.raises(mb.InputError, match="Did you mean 'city'"):
        mb.DataFile(write_file(BASE_CSV), drop=["cty"]).read_frames()


def test_special_characters_in_paths_are_literal(write_file, read_file):
    write_file("a,b\n1,2\n", "x1.csv")
    assert read_file(write_file(BASE_CSV, "x[1].csv")) == EXPECTED_TABLE
    assert read_file(write_file(BASE_CSV, "it's (a) 袄/*.CSV")) == EXPECTED_TABLE
    with pytest.raises(mb.InputError, match="only local files"):
        read_file("scheme://no/such.csv")


def test_glob_concatenates_files_by_column_name(write_file, read_file, tmp_path):
    write_file("a,b\n1,x\n", "1.csv")
    write_file("b;a\ny;2\n", "2.csv")
    assert read_file(tmp_path / "*.csv") == {"a": [1, 2], "b": ["x", "y"]}
    write_file("a,c\n1,x\n", "3.csv")
    with pytest.raises(mb.InputError, match="only some of these files have 'b', 'c'"):
        read_file(tmp_path / "*.csv")


def test_stdin_is_rereadable_and_its_copy_is_deleted(monkeypatch, tmp_path, small_batches):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    content = gzip.compress(("a,b\n" + "1,2\n" * 100).encode(), mtime=0)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    file = mb.DataFile("-")
    assert [sum(map(len, file.read_frames())) for _ in range(2)] == [100, 100]
    del file
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_named_pipe_is_read(read_file, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=[BASE_CSV.encode()]).start()
    assert read_file(pipe) == EXPECTED_TABLE


def test_workbook_sheet_is_parsed(read_file, tmp_path):
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet("Claims")
    for row in (
        ["Claims in 2024"],
        [],
        ["amount", "day", "code", "paid"],
        [0.1 + 0.7, date(2024, 1, 31), 12, True],
        [],
        ["n/a", datetime(2024, 2, 1, 8, 30), 7, False],
    ):
        sheet.append(row)
    workbook.save(path := tmp_path / "book.xlsx")
    assert read_file(path, categories=["code"]) == {
        "amount": [0.1 + 0.7, None],
        "day": [datetime(2024, 1, 31), datetime(2024, 2, 1, 8, 30)],
        "code": ["12", "7"],
        "paid": [True, False],
    }
    with pytest.raises(mb.InputError, match="sheets are 'Sheet', 'Claims'"):
        read_file(path, sheet="claim")


strings = st.text('ab,;"\n\t é', max_size=6).map(lambda text: f"w{text}w")


@given(
    st.lists(st.tuples(st.floats(allow_nan=False), strings, st.integers(-99, 99)), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_csv_writer_output_round_trips(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("csv") / "data.csv"
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, delimiter=separator).writerows([("x", "word", "n"), *rows])
    (table,) = mb.DataFile(path).read_frames()
    assert [tuple(row.values()) for row in table.to_pylist()] == rows
