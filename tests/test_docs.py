"""Execution of the examples in the manual and in docstrings."""

import doctest
import importlib
import re
import runpy
from pathlib import Path

import pytest

import marginboost

ROOT = Path(__file__).parents[1]
MANUAL = runpy.run_path(str(ROOT / "scripts" / "refresh_manual.py"))
PAGES = [page for page in MANUAL["PAGES"] if "```python" in page.read_text("utf-8")]
# Pages whose output is compared exactly. The output of other pages depends on library versions.
EXACT_PAGES = {"by-hand.md"}
PACKAGE_DIRECTORY = Path(marginboost.__file__).parent
MODULES = [
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run(page, tmp_path, monkeypatch):
    if "import onnxruntime" in page.read_text("utf-8"):
        pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    refreshed_text = MANUAL["run_page"](page, tmp_path)
    assert "```text\n```" not in refreshed_text
    if page.name in EXACT_PAGES:
        assert refreshed_text == page.read_text("utf-8")


def test_image_files_match_page_references():
    referenced_images = {
        page.parent / path
        for page in MANUAL["PAGES"]
        for path in re.findall(r"!\[[^\]]+\]\(([^)]+)\)", page.read_text("utf-8"))
    }
    assert referenced_images == set(MANUAL["IMAGES"].glob("*.png"))


@pytest.mark.parametrize("name", MODULES)
def test_doctests_pass(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = doctest.testmod(importlib.import_module(name))
    assert result.attempted > 0
    assert result.failed == 0


def test_every_public_name_loads_and_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    for name in marginboost.__all__:
        assert getattr(marginboost, name).__name__.endswith(name)
        assert name in reference
