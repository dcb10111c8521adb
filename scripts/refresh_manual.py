"""Run the manual's examples, and write their output and images into it: make manual

A page's `python` blocks run in order, in a temporary directory. A `text` block directly after one
receives its standard output, and an image receives its figure. An `sh` block runs only if a `text`
block follows it. `tests/test_docs.py` runs the pages the same way.

Pass page names to refresh only those. The prose quotes some of the numbers, so review the diff.
"""

import io
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import marginboost as mb

ROOT = Path(__file__).resolve().parents[1]
IMAGES = ROOT / "docs" / "images"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(
    r"^```(?P<language>python|sh)\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?"
    r"(?:\n!\[[^\]]*\]\(images/(?P<image>[^)]+)\))?",
    re.DOTALL | re.MULTILINE,
)


def run_page(page: Path, image_directory: Path) -> str:
    """Run `page`, save its figures to `image_directory`, and return its updated text."""
    plt.switch_backend("agg")
    namespace: dict[str, object] = {}

    def run_example(example: re.Match[str]) -> str:
        output = ""
        if example["language"] == "python":
            with redirect_stdout(io.StringIO()) as stream:
                exec(compile(example["code"], page.name, "exec"), namespace)
            output = stream.getvalue()
            if example["image"]:
                (figure_number,) = plt.get_fignums()
                save_figure(plt.figure(figure_number), image_directory / example["image"])
            plt.close("all")
        elif example["output"] is not None:
            output = "".join(map(run_command, example["code"].replace("\\\n", "").splitlines()))
        if example["output"] is None:
            return example[0]
        prefix = example.string[example.start() : example.start("output")]
        suffix = example.string[example.end("output") : example.end()]
        return prefix + re.sub(r" +\n", "\n", output) + suffix

    return EXAMPLE.sub(run_example, page.read_text("utf-8"))


def run_command(line: str) -> str:
    program, *arguments = shlex.split(line, comments=True)
    if program == "python":
        arguments[0] = str(ROOT / arguments[0])
    else:
        arguments = ["-m", program, *arguments]
    return subprocess.check_output([sys.executable, *arguments], text=True)


def save_figure(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=100)
    compress_image(path)


def compress_image(path: Path) -> None:
    """Convert the image at `path` to a 256-color palette, which takes a third of the size."""
    with Image.open(path) as image:
        quantized_image = image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    quantized_image.save(path, optimize=True)


def draw_growing_margins() -> None:
    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.4, random_state=0)
    model = mb.AdaBoostClassifier(n_estimators=500, max_depth=6).fit(X_train, y_train)
    train_trace = mb.trace(model, X_train, y_train, role="train")
    test_trace = mb.trace(model, X_test, y_test, role="held-out")

    figure = Figure(figsize=(12.6, 3.9), layout="constrained")
    error_ax, distribution_ax, histogram_ax = figure.subplots(1, 3, gridspec_kw={"wspace": 0.06})
    mb.plot.curves([train_trace, test_trace], ax=error_ax, show="error")
    mb.plot.distributions(train_trace, rounds=[5, 25, 500], ax=distribution_ax)
    mb.plot.histogram(test_trace, ax=histogram_ax)
    titles = {
        error_ax: "Training error soon reaches 0,",
        distribution_ax: "but the least margins keep growing.",
        histogram_ax: "Held-out margins after round 500",
    }
    for ax, title in titles.items():
        ax.set_title(title, fontsize="large", pad=18)
    save_figure(figure, IMAGES / "margins.png")


def draw_definitions() -> None:
    """Draw the error, the tail and the fragile fraction as intervals over one histogram."""
    margins = mb.margins(mb.load("model.json"), "test.csv", "default", role="held-out")
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    ax = mb.plot.histogram(margins, ax=figure.subplots())
    x_min, y_max = ax.get_xlim()[0], ax.get_ylim()[1]
    intervals = [
        (f"error: {margins.error:.0%}", x_min, 0),
        (f"near the boundary: {margins.near_boundary(0.5):.0%}", 0, 0.5),
        (f"tail: {margins.tail(0.5):.0%}", x_min, 0.5),
        (f"fragile: {margins.fragile(0.5):.0%}", -0.5, 0.5),
    ]
    for index, (name, low, high) in enumerate(intervals):
        height = y_max * (1.36 - 0.11 * index)
        ax.plot([low, high], [height, height], color="0.25", linewidth=5, solid_capstyle="butt")
        ax.text(0.8, height, name, verticalalignment="center")
    ax.set_ylim(top=1.45 * y_max)
    ax.get_legend().remove()
    save_figure(figure, IMAGES / "definitions.png")


def draw_scales() -> None:
    """Draw one model's margins on each of the three scales."""
    margins = mb.margins(mb.load("model.json"), "test.csv", "default", role="held-out")
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for ax, scale in zip(figure.subplots(1, 3), ["raw", "log-odds", "normalized"], strict=True):
        mb.plot.histogram(margins, ax=ax, scale=scale)
        ax.set_ylim(top=1.25 * ax.get_ylim()[1])  # Space for the legend.
    save_figure(figure, IMAGES / "scales.png")


def capture_first_screen(page_path: str, image_name: str) -> None:
    """Take a screenshot of the first screen of a report. This requires Chromium."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_context(offline=True, viewport={"width": 1280, "height": 800}).new_page()
        page.goto(Path(page_path).resolve().as_uri())
        height = page.evaluate("verdict.getBoundingClientRect().bottom") + 16
        clip = {"x": 0, "y": 0, "width": 1280, "height": height}
        page.screenshot(path=IMAGES / image_name, clip=clip)
    compress_image(IMAGES / image_name)


def main(page_names: list[str]) -> None:
    for page in PAGES:
        if page_names and page.name not in page_names:
            continue
        with TemporaryDirectory() as directory, chdir(directory):
            page.write_text(run_page(page, IMAGES), "utf-8")
            if page.name == "index.md":  # These images use the files that this page writes.
                draw_definitions()
                draw_scales()
                capture_first_screen("review.html", "review.png")
            if page.name == "README.md":
                run_command("marginboost demo")
                capture_first_screen("marginboost-demo.html", "demo.png")
            if page.name == "margins.md":
                draw_growing_margins()
        print(f"Refreshed {page.name}")


if __name__ == "__main__":
    main(sys.argv[1:])
