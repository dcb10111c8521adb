"""How often a review's first cause is the one that was planted. It needs --data."""

import warnings
from collections import Counter
from itertools import product
from typing import NamedTuple

from joblib import Parallel, delayed

import marginboost as mb
from benchmarks.datasets import get_stem, load_real
from benchmarks.faults import FAULTS, LABEL, LIBRARIES, Experiment
from benchmarks.harness import N_THREADS, print_header, print_row

FILES = (
    "adult.csv.gz",
    "raw/bank-full.csv",
    "car_claims.csv.gz",
    "german_credit.csv",
    "raw/diabetic_data.csv.gz",
    "vehicle.csv",
    "letter.csv",
)


_FORM_STEP = 7


class Outcome(NamedTuple):
    planted: str
    is_strong: bool
    feature: str | None
    causes: tuple
    verdict: str


def run_experiment(directory, file_name, library, seed, form):
    """Plant every fault in one split. Return an `Outcome` for each, or None if it did no harm."""
    warnings.simplefilter("ignore")
    experiment = Experiment(*load_real(directory, file_name), library, 100 * seed + form, form)
    outcomes = []
    for (code, plant), is_strong in product(FAULTS.items(), (True, False)):
        if code == "none" and not is_strong:
            continue
        if (trial := plant(experiment, is_strong)) is None:
            outcomes.append(None)
            continue
        result = mb.review(trial.model, label=LABEL, train=trial.train, test=trial.test, n_jobs=1)
        outcomes.append(Outcome(code, is_strong, trial.feature, result.causes, result.verdict))
    return outcomes


def list_experiments(runner):
    """Return the arguments of `run_experiment` by name. Each repeat is a new split."""
    experiments = {}
    for row, (seed, file_name) in enumerate(product(range(runner.repeats), FILES)):
        for column, library in enumerate(LIBRARIES):
            # The step is coprime with each fault's number of forms, so that libraries rotate.
            form = _FORM_STEP * row + column
            name = f"{get_stem(file_name)}, {library}, split {seed}"
            if runner.is_selected(name):
                experiments[name] = runner.data, file_name, library, seed, form
    return experiments


def main(runner):
    if runner.data is None:
        return
    experiments = list_experiments(runner)
    results = Parallel(N_THREADS)(delayed(run_experiment)(*item) for item in experiments.values())
    tables = {True: Counter(), False: Counter()}
    n_named, n_false_failures, misses = Counter(), 0, []
    n_harmless = sum(outcomes.count(None) for outcomes in results)
    for name, outcomes in zip(experiments, results, strict=True):
        for code, is_strong, feature, causes, verdict in filter(None, outcomes):
            tables[is_strong][code, causes[0].code if causes else "none"] += 1
            if code == "none":
                is_right = not any(cause.status == "fail" for cause in causes)
                n_false_failures += not is_right
            else:
                is_right = (
                    bool(causes)
                    and causes[0].code == code
                    and feature in (None, *causes[0].features)
                )
                n_named[is_strong] += is_right
            if is_strong and not is_right:
                misses.append((name, code, verdict))
    for is_strong, table in tables.items():
        print_header(
            f"First cause of {'strong' if is_strong else 'weak'} faults",
            "planted",
            *(code.replace("_", " ") for code in FAULTS),
        )
        for code in list(FAULTS)[not is_strong :]:
            print_row(code, *(table[code, found] or "" for found in FAULTS))
        n_planted = sum(n_trials for (code, _), n_trials in table.items() if code != "none")
        print(f"\nThe cause and its feature are right in {n_named[is_strong]} of {n_planted}.")
    n_sound = sum(tables[True]["none", found] for found in FAULTS)
    print(f"\n{n_false_failures} of {n_sound} sound models have a failing cause.")
    print(f"{n_harmless} attempts to overfit or underfit did no harm, and are left out.")
    print_header("Missed strong faults, and false failures", "case", "planted", "verdict")
    for miss in misses:
        print_row(*miss)
