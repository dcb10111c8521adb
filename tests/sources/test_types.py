"""Column type inference uses all cells, and rejects ambiguous or invalid ones."""

from datetime import datetime

import pytest

import marginboost as mb


@pytest.fixture
def read_column(write_file, read_file):
    """Read `cells` as one column of a file."""

    def read_column(cells, **options):
        path = write_file("x\ty\n" + "".join(f"{cell}\t1\n" for cell in cells))
        return read_file(path, **options)["x"]

    return read_column


def test_float_in_last_batch_sets_type_of_all_batches(write_file, small_batches):
    frames = list(mb.DataFile(write_file("x,y\n" + "1,a\n" * 500 + "1.5,b\n")).read_frames())
    assert len(frames) > 10
    assert len({frame.schema for frame in frames}) == 1
    assert frames[-1]["x"][-1].as_py() == 1.5


def test_integers_above_float_precision_are_exact(read_column):
    assert read_column([2**60, 2**60 + 1]) == [2**60, 2**60 + 1]


def test_na_values_are_missing(read_column):
    expected = [1, None, None, None, 1e3, -float("inf")]
    assert read_column(["+1", "?", "NA", "", "1e3", "-inf"]) == expected
    assert read_column(["None", "?", "Norm"]) == ["None", None, "Norm"]
    assert read_column(["1", "n.a.", "-999.0"], missing=["n.a.", -999]) == [1, None, None]
    assert read_column(["EU", "NA", "?"], categories=["x"]) == ["EU", "NA", None]


@pytest.mark.parametrize(
    ("invalid_cell", "hint"),
    [
        ("n.a.", "DataFile(missing='n.a.')"),
        ("#DIV/0!", "missing="),
        ("O12", "categories=['x']"),
        ("about 7", "plain number"),
        ("1,234.5", "thousands="),
    ],
)
def test_parse_error_names_column_value_and_row(read_column, small_batches, invalid_cell, hint):
    with pytest.raises(mb.InputError) as exc_info:
        read_column([*range(400), invalid_cell, 0.5])
    for fragment in ("column 'x'", repr(invalid_cell), "data row 401", hint):
        assert fragment in str(exc_info.value)


@pytest.mark.parametrize("template", ["${}", "{}%", "({})", "{} kg", "1,{}00", "1 {}00,5"])
def test_formatted_numbers_are_rejected(read_column, template):
    cells = [template.format(value % 10 if "00" in template else value) for value in range(1, 30)]
    with pytest.raises(mb.InputError, match="should hold numbers"):
        read_column(cells)


def test_numeric_column_with_frequent_unknown_na_value_is_rejected(read_column):
    with pytest.raises(mb.InputError, match="missing='unknown'"):
        read_column([*range(30), *["unknown"] * 200])


@pytest.mark.parametrize(
    "cells",
    [
        [*map(str, range(400, 700)), "250.83", "V57", "V58", "V45", "E909", "E888"],
        ["36 months", "60 months"],
        ["9th", "11th", "HS-grad", "Masters"],
        ["[0-10)", "[10-20)"],
        ["0", "low", "high"],
    ],
)
def test_codes_and_names_are_categories(read_column, small_batches, cells):
    assert read_column(cells) == cells


def test_declared_categories_are_not_parsed_as_numbers(read_column):
    assert read_column(["01", "1", "3+"], categories=["x"]) == ["01", "1", "3+"]


def test_decimal_and_thousands_separators_are_applied(read_column):
    assert read_column(["1,234", "5"], decimal=",") == [1.234, 5]
    assert read_column(["1,234", "5"], thousands=",") == [1234, 5]
    assert read_column(["1.234,5", "2.000"], thousands=".") == [1234.5, 2000]
    assert read_column(["1\xa0234,5", "7,5"], thousands=" ") == [1234.5, 7.5]
    with pytest.raises(mb.InputError, match=r"'1\.234'"):
        read_column(["29,5", "1.234"], decimal=",")
    with pytest.raises(mb.InputError, match="'12,34'"):
        read_column(["1,234", "12,34"], thousands=",")


def test_booleans_are_case_insensitive(read_column):
    assert read_column(["TRUE", "false", "", "True"]) == [True, False, None, True]


@pytest.mark.parametrize(
    "template", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y %H:%M"]
)
def test_date_format_is_inferred(read_column, small_batches, template):
    dates = [datetime(2024, 2, 1)] * 50 + [datetime(2023, 12, 31)]
    assert read_column([date.strftime(template) for date in dates]) == dates


def test_time_zones_are_converted_to_utc(read_column):
    cells = ["2024-01-01T12:00:00+02:00", "2024-01-01 10:00:00.000000001Z", "2024-01-01 10:00"]
    assert read_column(cells) == [datetime(2024, 1, 1, 10)] * 3


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "03/04/2024"], "day first or month first"),
        (["31/01/24", "30/01/24"], "date_format="),
        (["2024-01-31", "2024-02-30"], "'2024-02-30' in data row 2"),
        (["2024-01-31", "2024-02-01", "soon"], "'soon' in data row 3"),
    ],
)
def test_ambiguous_or_invalid_dates_are_rejected(read_column, cells, message):
    with pytest.raises(mb.InputError, match=message):
        read_column(cells)


def test_date_format_option_resolves_ambiguity(read_column):
    assert read_column(["01/02/24"], date_format="%d/%m/%y") == [datetime(2024, 2, 1)]
    assert read_column(["2024 week-day 02-01"], date_format="%Y week-day %m-%d") == [
        datetime(2024, 2, 1)
    ]


def test_decimal_point_is_ambiguous_in_semicolon_separated_file(write_file, read_file):
    path = write_file("x;y\n950;a\n1.234;b\n")
    with pytest.raises(mb.InputError, match=r"'1\.234' .* decimals or thousands"):
        read_file(path)
    assert read_file(path, thousands=".")["x"] == [950, 1234]
    assert read_file(write_file("x;y\n9.5;a\n1.234;b\n"))["x"] == [9.5, 1.234]
