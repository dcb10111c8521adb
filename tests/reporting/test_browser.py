"""The interactive margins of the report, in real browsers with no network."""

import numpy as np
import pandas as pd
import pytest

import marginboost as mb

from voters import MARKUP_NAMES, compute_vote_margins, make_edge_case_traces, make_trace

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]
only_chromium = pytest.mark.parametrize("browser_page", ["chromium"], indirect=True)

HAS_OVERFLOW_SCRIPT = "document.documentElement.scrollWidth > innerWidth"


def make_two_traces():
    return [make_trace(0, role="train"), make_trace(1, role="held-out")]


def assert_shows_round(page, round_number):
    assert page.inner_text("#shown-round") == str(round_number)
    for seed, figure in enumerate(page.locator(".sample").all()):
        raw, normalized = (values[round_number - 1] for values in compute_vote_margins(seed))
        masks = raw <= 0, (raw > 0) & (normalized <= 0.1), normalized <= 0.1
        assert figure.locator("tbody td").all_inner_texts() == [
            *(text for mask in masks for text in (str(mask.sum()), f"{mask.mean():.2%}")),
            *(
                f"{value:.4f}"
                for value in (np.exp(-raw).mean(), normalized.min(), normalized.mean())
            ),
        ]


def test_slider_updates_the_table(open_page):
    page = open_page(make_two_traces())
    assert_shows_round(page, 30)
    page.locator("#round").fill("12")
    assert_shows_round(page, 12)
    assert page.input_value("#round-number") == "12"


def test_round_can_be_selected_by_keyboard(open_page):
    page = open_page(make_two_traces())
    page.locator("#margins a").first.focus()
    for key in ("Tab", "ArrowLeft", "ArrowLeft"):
        page.keyboard.press(key)
    assert_shows_round(page, 28)
    page.keyboard.press("Tab")
    page.keyboard.type("7")
    assert_shows_round(page, 7)
    page.keyboard.type("00")
    assert_shows_round(page, 30)


def test_slider_updates_the_histogram(open_page):
    page = open_page(make_two_traces())
    page.locator("#round").fill("1")
    for seed, figure in enumerate(page.locator(".sample").all()):
        error_height, correct_height = (
            float(bar.get_attribute("height")) for bar in figure.locator(".bar").all()
        )
        assert error_height / (error_height + correct_height) == pytest.approx(
            np.mean(compute_vote_margins(seed)[0][0] < 0), 1e-3
        )


def test_fixed_margin_axis_does_not_change_with_the_round(open_page):
    page = open_page(make_two_traces())
    ticks = page.locator(".sample svg").first.locator("[text-anchor=middle]")
    labels = ticks.all_text_contents()
    page.locator("#round").fill("2")
    early_labels = ticks.all_text_contents()
    page.check("#hold")
    page.locator("#round").fill("30")
    assert ticks.all_text_contents() == early_labels != labels
    page.uncheck("#hold")
    assert ticks.all_text_contents() == labels


@pytest.mark.parametrize(("held_round", "shown_round"), [(700, 5), (1, 100)])
def test_fixed_axes_keep_bars_in_proportion(open_page, held_round, shown_round):
    page = open_page(make_trace(0, 400, 700))
    script = "bars => bars.map(bar => [bar.y.baseVal.value, bar.height.baseVal.value])"
    page.locator("#round").fill(str(shown_round))
    _, expected = np.transpose(page.locator(".bar").evaluate_all(script))
    page.locator("#round").fill(str(held_round))
    page.check("#hold")
    page.locator("#round").fill(str(shown_round))
    tops, heights = np.transpose(page.locator(".bar").evaluate_all(script))
    assert tops.min() >= page.locator(".sample clipPath rect").evaluate("r => r.y.baseVal.value")
    assert heights.max() > 0.25 * expected.max()
    np.testing.assert_allclose(heights / heights.max(), expected / expected.max(), atol=0.03)


def test_arrow_key_moves_the_chart_under_the_pointer(open_page):
    page = open_page(make_two_traces())
    chart = page.locator("#curves .chart").first
    chart.locator("svg").first.hover(position={"x": 2, "y": 50})
    assert chart.locator("text").last.text_content() == "round 1"
    page.keyboard.press("ArrowRight")
    assert chart.locator("text").last.text_content() == "round 2"


def test_fixed_axes_expand_to_include_all_bars(open_page):
    page = open_page(make_trace(0, 200, 500))
    page.check("#hold")
    page.locator("#round").fill("1")
    chart_box = page.locator(".sample svg").bounding_box()
    for bar in (bar.bounding_box() for bar in page.locator(".bar").all()):
        assert chart_box["x"] + 40 < bar["x"] < chart_box["x"] + chart_box["width"] - 10


def test_every_table_round_is_selectable_by_pointer_keyboard_and_touch(open_page):
    page = open_page([make_trace(0, 200, 500), make_trace(1, 200, 500)])
    expected = {f"round {text}" for text in page.locator("#rounds tbody th").all_inner_texts()}
    chart = page.locator("#curves .chart").first
    visited_rounds = chart.locator("svg").first.evaluate("""svg => {
        const { left, width } = svg.getBoundingClientRect();
        return Array.from({ length: width }, (_, step) => {
            const eventInit = { clientX: Math.ceil(left) + step, pointerType: "touch" };
            for (const type of ["pointerdown", "pointerleave"]) {
                svg.dispatchEvent(new PointerEvent(type, eventInit));
            }
            return [...svg.querySelectorAll("text")].at(-1).textContent;
        });
    }""")
    assert expected <= set(visited_rounds)
    chart.focus()
    for keys, round_number in ((["End", "PageDown"], 200), (["ArrowLeft"], 199), (["Home"], 1)):
        for key in keys:
            page.keyboard.press(key)
        assert chart.locator("text").last.text_content() == f"round {round_number}"
    assert "arrow keys" in page.inner_text("#curves .hint")


@only_chromium
def test_dark_mode_has_light_text_and_prints_on_white(open_page):
    page = open_page(make_two_traces())
    script = "() => ['backgroundColor', 'color'].map(key => getComputedStyle(document.body)[key])"
    light_colors = page.evaluate(script)
    page.emulate_media(color_scheme="dark")
    background, foreground = (int(color[4:].split(",")[0]) for color in page.evaluate(script))
    assert background < 50 < 200 < foreground
    page.emulate_media(media="print")
    assert page.evaluate(script) == light_colors


def test_segment_tables_are_sorted_with_held_out_first(open_page):
    by = pd.Series(np.arange(200) % 5, name="branch")
    page = open_page([make_trace(0, role="train", by=by), make_trace(1, role="held-out", by=by)])
    table = page.locator("#segments table").first
    assert table.locator("caption").inner_text() == "held-out"
    assert table.locator("th").first.inner_text() == "branch"
    errors = [float(text[:-1]) for text in table.locator("td:nth-child(3)").all_inner_texts()]
    assert errors == sorted(errors, reverse=True)


def test_hover_shows_the_curve_value(open_page):
    chart = open_page(make_two_traces()).locator("#curves .chart").first
    chart.locator("svg").first.hover(position={"x": 2, "y": 50})
    assert f"train {100 * np.mean(compute_vote_margins()[0][0] <= 0):.4g}%" in chart.inner_text()


def test_special_characters_in_names_are_escaped(open_page):
    for name in MARKUP_NAMES:
        votes, labels = [[name], ["other"]], [name, "other"]
        page = open_page(mb.trace(mb.Votes([1]), votes, labels, name=name, by="class"), title=name)
        assert page.title() == name
        for selector in (
            "h1",
            "#findings",
            "dt >> nth=1",
            "#conventions dd >> nth=1",
            ".legend",
            "#segments tbody",
        ):
            assert name in page.locator(selector).first.inner_text()


def test_edge_case_traces_render_every_chart(open_page):
    for traces in make_edge_case_traces().values():
        page = open_page(traces)
        assert page.locator(".chart > svg").count() == page.locator(".chart").count()
        assert page.locator(".sample:has(.bar)").count() == len(traces)
        page.locator("#round").evaluate("s => { s.value = 1; s.dispatchEvent(new Event('input')) }")
        for invalid_text in ("NaN", "nan", "Infinity", "undefined", ">inf"):
            assert invalid_text not in page.inner_html("main")


@only_chromium
def test_page_fits_a_narrow_viewport_and_prints_without_controls(open_page):
    long_name = "x" * 90
    page = open_page([make_trace(name=long_name, by=[long_name] * 200), make_trace(1)])
    page.set_viewport_size({"width": 360, "height": 700})
    assert not page.evaluate(HAS_OVERFLOW_SCRIPT)
    page.set_viewport_size({"width": 690, "height": 1000})
    page.emulate_media(media="print")
    assert not page.evaluate(HAS_OVERFLOW_SCRIPT)
    assert not page.is_visible("#round")


def test_interval_bars_fit_a_narrow_viewport(open_page):
    page = open_page(make_trace(by=["north", "south"] * 100))
    page.set_viewport_size({"width": 360, "height": 700})
    bar_box = page.locator(".interval span").first.bounding_box()
    container_box = page.locator("#segments .scroll").bounding_box()
    assert bar_box["x"] + bar_box["width"] <= container_box["x"] + container_box["width"]
