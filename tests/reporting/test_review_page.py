"""A review's page in real browsers, as a manager, an auditor and a phone's user read it."""

import io
import re
import sys
from pathlib import Path

import pytest
from pypdf import PdfReader

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]
only_chromium = pytest.mark.parametrize("browser_page", ["chromium"], indirect=True)

AXE_PATH = Path(sys.prefix, "node_modules", "axe-core", "axe.min.js")
OPEN_DETAILS_SCRIPT = "document.querySelectorAll('details').forEach(item => item.open = true)"
# Returns each table that is wider than the page, and each word that is broken over two lines.
LAYOUT_FAULTS_SCRIPT = """() => {
    const faults = [...document.querySelectorAll("table")]
        .filter(table => table.getBoundingClientRect().right > innerWidth
            || table.parentNode.scrollWidth > table.parentNode.clientWidth + 1)
        .map(table => table.textContent.slice(0, 60));
    for (const cell of document.querySelectorAll("table:not(.statuses) :is(th, td):not(.long)")) {
        for (const word of cell.firstChild?.data?.matchAll(/\\w+/g) ?? []) {
            const range = new Range();
            range.setStart(cell.firstChild, word.index);
            range.setEnd(cell.firstChild, word.index + word[0].length);
            if (range.getClientRects().length > 1) faults.push(word[0]);
        }
    }
    return faults;
}"""


def read_printed_pages(page):
    return [item.extract_text() for item in PdfReader(io.BytesIO(page.pdf(format="A4"))).pages]


def read_cells(page, check, name):
    """Return the text of the row `name` in the evidence of `check`."""
    rows = page.locator(f"#evidence-{check} tr")
    return rows.filter(has=page.get_by_text(re.compile(f"^{name}"))).first.inner_text()


def test_first_screen_has_the_decision_and_the_phone_layout_fits(open_page, each_review):
    page = open_page(each_review)
    screen = page.locator("#verdict")
    box, text = screen.bounding_box(), screen.inner_text()
    assert box["y"] + box["height"] <= 800
    assert each_review.verdict in text
    assert all(cause.advice in text for cause in each_review.causes[:3])
    assert all(name in text for name in each_review.get_check_names("not assessed"))
    assert screen.locator(".lead > *").count() >= 1
    broken_links = "links => links.map(a => a.hash).filter(hash => !document.querySelector(hash))"
    assert page.locator("a").evaluate_all(broken_links) == []
    assert not re.search(r"\bnan\b|\binf\b|NaN|undefined", page.inner_html("main"))

    page.set_viewport_size({"width": 390, "height": 800})
    page.evaluate(OPEN_DETAILS_SCRIPT)
    assert page.evaluate(LAYOUT_FAULTS_SCRIPT) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_every_deciding_figure_is_in_a_table_of_its_section(open_page, get_review):
    review = get_review("contamination")
    page = open_page(review)
    figures = {
        name: check.findings[0].figures for name, check in review.checks.items() if check.findings
    }
    low, high = figures["skill"]["auc"]["interval"]
    assert f"{low:.3f} to {high:.3f}" in read_cells(page, "skill", "AUC")
    slope = figures["calibration"]["slope"]["value"]
    assert f"{slope:.2f}" in read_cells(page, "calibration", "calibration slope")
    assert "1,000" in read_cells(page, "duplicates", "rows equal to a training row")
    assert f"{figures['fragile']['flagged']:.2%}" in read_cells(page, "fragile", "flagged")
    for tile in page.locator("#verdict .figure").all():
        assert tile.locator("b").inner_text() in page.inner_text(tile.get_attribute("href"))


def test_link_opens_its_folded_details(open_page, get_review):
    page = open_page(get_review("24 months"))
    assert not page.is_visible("#period-table")
    page.click("#periods a[href='#period-table']")
    page.locator("#period-table").wait_for(timeout=5000)


def test_many_samples_form_a_trend_that_includes_unlabelled_ones(open_page, get_review):
    page = open_page(get_review("ten samples"))
    auc_chart = page.locator("#periods figure").first
    assert auc_chart.locator("circle.joined").count() == 8
    assert auc_chart.locator("circle.estimates").count() == 10
    assert page.locator(".statuses thead th").count() == 10
    colours = page.locator(".sample").evaluate_all("items => items.map(item => item.style.cssText)")
    assert len(set(colours)) == len(colours)


def test_many_classes_have_a_table_and_distinct_grades(open_page, get_review):
    page = open_page(get_review("26 classes"))
    table = page.locator("#evidence-skill table", has_text="Recall by class")
    assert sorted(table.locator("tbody th").all_inner_texts()) == list("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
    grades = page.locator("#evidence-calibration .wide tbody th").all_inner_texts()
    assert len(set(grades)) == len(grades) > 0
    assert "100.00% to 100.00%" not in grades


def test_voting_model_has_one_margin_scale(open_page, get_review):
    review = get_review("voting")
    page = open_page(review)
    figures = review.checks["fragile"].findings[0].figures
    limit = f"normalized margin of {figures['margin_limit']:.3g}"
    assert limit in read_cells(page, "fragile", "fragile decisions")
    page.evaluate(OPEN_DETAILS_SCRIPT)
    assert "near the boundary" not in page.inner_text("main")
    captions = page.locator("figcaption, svg text").all_text_contents()
    assert not any("log-odds" in text for text in captions)
    assert "%" not in page.locator("#evidence-overfit svg").first.text_content()
    assert "%" not in read_cells(page, "overfit", "recalibrated log loss")


def test_overfitting_shows_in_the_margins(open_page, get_review):
    review = get_review("overfitting")
    best_round = review.causes[0].figures["round"]
    section = open_page(review).locator("#margins")
    assert f"part at round {best_round}" in section.inner_text()
    captions = section.locator(".static figcaption").all_inner_texts()
    assert [text.split()[-1] for text in captions[1:]] == [str(best_round), "50"]


def test_notes_stay_text(open_page, get_review):
    notes = "<script>alert(1)</script> & <b>bold</b>\n\n  {{ 7 * 7 }} </p>"
    page = open_page(get_review("sound"), notes=f"{notes}\x1b")
    assert page.inner_text("#notes p") == f"{notes}\\x1b"


@only_chromium
@pytest.mark.parametrize(("name", "width"), [("24 months", 390), ("ten samples", 700)])
def test_printout_is_short_and_has_no_blank_page(open_page, get_review, name, width):
    page = open_page(get_review(name))
    page.set_viewport_size({"width": width, "height": 800})
    pages = read_printed_pages(page)
    assert all(len(text.strip()) > 40 for text in pages)
    appendix_start = next(i for i, text in enumerate(pages) if text.startswith("Appendix"))
    assert appendix_start <= 12
    assert "Limits" in "".join(pages[appendix_start:])
    assert "significance=0.01" in "".join(pages[appendix_start:])


@only_chromium
@pytest.mark.skipif(not AXE_PATH.exists(), reason="axe-core is not installed; `make test` adds it")
@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.parametrize("name", ["24 months", "many faults"])
def test_axe_finds_no_serious_violation(open_page, get_review, name, theme):
    page = open_page(get_review(name), notes="Approved.")
    page.emulate_media(color_scheme=theme)
    page.evaluate(OPEN_DETAILS_SCRIPT)
    page.add_script_tag(path=AXE_PATH)
    violations = page.evaluate("axe.run({ resultTypes: ['violations'] })")["violations"]
    serious = [item for item in violations if item["impact"] in ("serious", "critical")]
    assert [(item["id"], item["nodes"][0]["html"]) for item in serious] == []


@only_chromium
def test_notebook_shows_the_first_screen_without_styling_its_host(browser_page, get_review):
    page, _ = browser_page
    review = get_review("overfitting")
    page.set_content(f"<h1 id='host'>Host</h1><table><tr><td>1</table>{review._repr_html_()}")
    assert review.causes[0].advice in page.inner_text(".marginboost")
    assert page.locator(".marginboost svg[role=img]").count() == 2
    assert page.locator("a, script").count() == 0
    assert page.locator("#host").evaluate("item => getComputedStyle(item).fontSize") == "32px"
