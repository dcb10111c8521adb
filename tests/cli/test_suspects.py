"""`suspects`, which must name the line of each row however the file is laid out."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import marginboost as mb

WRONG_ROW = 70
ROWS = pd.DataFrame({"x": np.arange(100) + 0.5, "note": "ok"})
ROWS["y"] = np.where((ROWS["x"] > 50) & (ROWS.index != WRONG_ROW), "high", "low")
LINES = ROWS.to_csv(index=False).splitlines()
TEXTS = {
    "plain": LINES,
    "title and blank lines": ["Export", "", *LINES[:30], "", "  ", ",,", *LINES[30:], ""],
    "repeated header": [*LINES[:40], LINES[0], *LINES[40:]],
    "cell of three lines": [*LINES[:5], LINES[5].replace("ok", '"a\nb\nc"'), *LINES[6:]],
    "separator line": ["sep=;", *(line.replace(",", ";") for line in LINES)],
}


@pytest.fixture
def find_suspect(run):
    mb.AdaBoostClassifier(n_estimators=3).fit(ROWS[["x"]], ROWS["y"]).save("model.mboost")

    def get_location(path):
        command = f"suspects model.mboost '{path}' --label y --top 2"
        records = json.loads(run(f"{command} --format json").stdout)
        (record,) = (item for item in records if item["label"] == "low")
        assert f"{record['file']}:{record['line']} " in run(command).stdout
        return record["file"], record["line"]

    return get_location


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("layout", TEXTS)
def test_line_is_that_of_the_text_file(find_suspect, layout, newline):
    text = "\n".join(TEXTS[layout])
    Path("rows.csv").write_text(text, "utf-8-sig", newline=newline)
    file, line = find_suspect("rows.csv")
    assert file == "rows.csv"
    assert text.split("\n")[line - 1].startswith(f"{WRONG_ROW}.5")


def test_row_is_located_in_its_part(find_suspect):
    for index, part in enumerate((ROWS[:60], ROWS[60:])):
        part.to_csv(f"part{index}.csv.gz", index=False)
        part.to_parquet(f"part{index}.parquet", index=False)
    ROWS.to_excel("rows.xlsx", index=False, startrow=3)
    assert find_suspect("part*.csv.gz") == ("part1.csv.gz", 12)
    assert find_suspect("part*.parquet") == ("part1.parquet", 11)
    assert find_suspect("rows.xlsx") == ("rows.xlsx", WRONG_ROW + 5)


def test_invalid_count_is_rejected(run_failing):
    assert "--top must be at least 1" in run_failing("suspects m.mboost r.csv --label y --top 0")
