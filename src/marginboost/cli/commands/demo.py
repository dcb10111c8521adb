"""`marginboost demo`."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any

from marginboost.cli.options import make_option
from marginboost.cli.terminal import print_note, print_result

_REPORT_PATH = Path("marginboost-demo.html")
_N_ROUNDS = 200
_TEST_FRACTION = 0.4
_FAULTY_COLUMN = "worst perimeter"
_UNIT_FACTOR = 10  # As from millimetres to centimetres.


def demo(
    report: Annotated[Path, make_option("Where to write the report.", "FILE.html")] = _REPORT_PATH,
) -> None:
    """Fit a model of real data, plant a fault in its new rows, and let a review find it."""
    from marginboost.cli.output import check_outputs

    check_outputs({"--report": report}, [])
    with _precompile_in_background():
        model, train, test = _fit_breast_cancer()
    from marginboost.inspection.assembly import review

    result = review(model, label="diagnosis", train=train, test=test, title="Tumour classifier")
    print_result(str(result))
    print_note(f"The report, with every round's margins, is in {result.save(report)}")
    command = "marginboost review MODEL --label COLUMN --train FILE --test FILE"
    print_note(f"For your own model: {command}")


def _precompile_in_background() -> AbstractContextManager[None]:
    """On a first run, compile the review's kernels in a subprocess while this process fits."""
    from marginboost.boosting.tree.grower import run_growth_steps
    from marginboost.cli import precompile
    from marginboost.jit.cache import find_writable_directory
    from marginboost.jit.decorators import is_cached
    from marginboost.utils.parallel import resolve_n_threads

    if is_cached(run_growth_steps):
        return nullcontext()
    print_note("The first run compiles the kernels, once; later runs start in seconds.")
    if find_writable_directory() is None or resolve_n_threads(None) <= 1:
        return nullcontext()
    return precompile.run_in_background(precompile.DEMO_JOB)


def _fit_breast_cancer() -> tuple[Any, Any, Any]:
    """Return the fitted model, its training rows and held-out rows with a faulty column."""
    from sklearn.datasets import load_breast_cancer

    from marginboost.boosting.estimator import AdaBoostClassifier
    from marginboost.sources.labels import make_holdout_mask

    data = load_breast_cancer(as_frame=True)
    print_note(
        f"The data: {len(data.target)} breast tumours from the University of Wisconsin, each "
        f"benign or malignant, with {len(data.feature_names)} measurements."
    )
    rows = data.data.assign(diagnosis=data.target_names[data.target])
    is_held_out = make_holdout_mask(data.target.to_numpy(), _TEST_FRACTION, seed=0)
    train, test = rows[~is_held_out], rows[is_held_out]
    test = test.assign(**{_FAULTY_COLUMN: test[_FAULTY_COLUMN] / _UNIT_FACTOR})
    print_note(f"The planted fault: in the new rows, {_FAULTY_COLUMN} is in another unit.")
    return AdaBoostClassifier(n_estimators=_N_ROUNDS).fit(train, "diagnosis"), train, test
