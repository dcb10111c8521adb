"""Browsers with no network, and the reviews whose pages the tests read."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from period_data import add_dates
from review_data import (
    FEATURES,
    OVERFITTED_MODEL,
    TEST,
    TRAIN,
    fit_lightgbm,
    make_applications,
    make_data,
    run_review,
)

import marginboost as mb

CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


def find_program(*names):
    return next(filter(None, map(shutil.which, names)), None)


@pytest.fixture(scope="session")
def playwright():
    sync_api = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    with sync_api.sync_playwright() as instance:
        yield instance


@pytest.fixture(scope="session")
def chromium(playwright):
    program = find_program("chromium", "chromium-browser", "google-chrome")
    program = program or playwright.chromium.executable_path
    if not Path(program).exists():
        pytest.skip("No Chromium: put one on PATH, or run `playwright install chromium`")
    return playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="session")
def firefox(playwright):
    if (program := find_program("firefox-esr", "firefox")) is None:
        pytest.skip("No Firefox on PATH")
    return playwright.firefox.launch(channel="moz-firefox", executable_path=program)


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser_page(request):
    """Yield a page, and the list of its console output, errors and network requests."""
    context = request.getfixturevalue(request.param).new_context(offline=True)
    page, problems = context.new_page(), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on(
        "request", lambda item: item.url.startswith(("file:", "data:")) or problems.append(item)
    )
    yield page, problems
    context.close()


@pytest.fixture
def open_page(browser_page, tmp_path):
    """Yield a function that opens a review or a report of traces. Any problem fails the test."""
    page, problems = browser_page
    problems.clear()
    page.set_viewport_size({"width": 1280, "height": 800})
    page.mouse.move(0, 0)

    def open_result(result, **options):
        path = tmp_path / "report.html"
        is_review = isinstance(result, mb.Review)
        saved = result.save(path, **options) if is_review else mb.report(result, path, **options)
        page.goto(saved.as_uri())
        return page

    yield open_result
    if page.context.browser.browser_type.name == "chromium":
        page.emulate_media(media="null", color_scheme="light")
    assert not problems


def review_applications(test, **options):
    train = make_applications(0)
    return run_review(
        fit_lightgbm(train, list(train.columns[:-1])), train=train, test=test, **options
    )


def review_months():
    rows = add_dates(make_applications(1, 24 * 400), 400)
    rows["salary"] /= np.where(rows.index >= 15 * 400, 1000, 1)
    return review_applications(rows.assign(y=rows["y"].mask(rows.index >= 21 * 400)), time="date")


def review_letters():
    rng = np.random.default_rng(0)
    codes = rng.integers(26, size=3000)
    rows = pd.DataFrame(rng.normal(size=(26, 6))[codes] * 4 + rng.normal(size=(3000, 6)))
    rows = rows.add_prefix("x").assign(y=[chr(ord("A") + code) for code in codes])
    model = mb.AdaBoostClassifier(n_estimators=20, max_depth=8).fit(rows[:1500], "y")
    return run_review(model, train=rows[:1500], test=rows[1500:])


def review_many_faults():
    test = make_applications(1)
    test = pd.concat([test, make_applications(0)[:900]], ignore_index=True)
    test["housing"] = test["housing"].mask(test.index % 2 == 0)
    is_kept = (test["y"] == 0) | (test.index % 3 == 0)
    tests = {"north": test, "south": make_applications(2)[is_kept[:3000]].assign(age=99.0)}
    tests["west"] = make_applications(3).query("y == 0 or index % 4 == 0")
    return review_applications(tests, monotone={"salary": 1}, by="housing")


REVIEWS = {
    "sound": lambda: run_review(challenger=fit_lightgbm(TRAIN, n_estimators=3)),
    "overfitting": lambda: run_review(OVERFITTED_MODEL, train=TRAIN),
    "contamination": lambda: run_review(test=pd.concat([TEST[:1000], TRAIN[:1000]])),
    "many faults": review_many_faults,
    "24 months": review_months,
    "ten samples": lambda: run_review(
        test={f"Q{n}": make_data(n, 600)[[*FEATURES, "y"][: 3 + (n < 9)]] for n in range(1, 11)}
    ),
    "26 classes": review_letters,
    "voting": lambda: run_review(mb.AdaBoostClassifier(n_estimators=60).fit(TRAIN, "y")),
    "unlabelled": lambda: run_review(train=None, test=TEST[FEATURES], label=None),
}


@pytest.fixture(scope="session")
def get_review():
    """Return a function from a key of `REVIEWS` to that review, which is made once."""
    return cache(lambda name: REVIEWS[name]())


@pytest.fixture(params=REVIEWS)
def each_review(request, get_review):
    return get_review(request.param)
