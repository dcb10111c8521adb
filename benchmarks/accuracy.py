"""Accuracy and fit time against scikit-learn's AdaBoost and the gradient boosters' defaults."""

import time

import numpy as np
from lightgbm import LGBMClassifier
from scipy.special import log_softmax
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine, make_hastie_10_2
from sklearn.metrics import log_loss, roc_auc_score
from xgboost import XGBClassifier

import marginboost as mb
from benchmarks import datasets, peers
from benchmarks.harness import N_THREADS, format_ratio, format_seconds, print_header, print_row

# Depth, minimum rows per leaf, rounds, and the published test error nearest to those settings.
SETTINGS = {
    "letter.csv": (20, 2, 200, "2.6% (SAMME, 200 rounds)"),
    "adult.csv.gz": (1, 1, 400, "-"),
    "car_claims.csv.gz": (1, 1, 100, "-"),
    "german_credit.csv": (1, 1, 100, "24.9%"),
    "vehicle.csv": (8, 2, 100, "22.6% (boosted C4.5)"),
    "house_votes.csv": (1, 1, 100, "3.7%"),
    "ionosphere.csv": (1, 1, 100, "8.5%"),
    "sonar.csv": (1, 1, 100, "16.5%"),
}

# The settings that the manual recommends for all data.
RECOMMENDED_PARAMS = {
    "algorithm": "gentle",
    "multiclass": "ovr",
    "n_estimators": 80,
    "learning_rate": 0.2,
    "max_leaf_nodes": 24,
    "min_samples_leaf": 10,
    "max_features": 0.3,
    "random_state": 0,
}


def make_adaboost(rounds, **options):
    return mb.AdaBoostClassifier(n_estimators=rounds, n_jobs=N_THREADS, **options)


def compare_with_sklearn(directory, name):
    depth, min_leaf_rows, rounds, published_error = SETTINGS[name]
    X, y = datasets.load_real(directory, name)
    adaboost = make_adaboost(
        rounds, max_depth=depth, min_samples_leaf=min_leaf_rows, calibration=None
    ).fit(X, y)
    candidates = (
        (adaboost, X),
        (peers.make_sklearn(depth, rounds, min_leaf_rows), datasets.to_sklearn_input(X)),
    )
    n_errors, n_tests, elapsed = np.zeros((2, len(y))), np.zeros(len(y)), np.zeros(2)
    for train, test in datasets.make_splits(name, y):
        n_tests[test] += 1
        for index, (model, rows) in enumerate(candidates):
            start_time = time.perf_counter()
            model.fit(rows.take(train, axis=0), y[train])
            elapsed[index] += time.perf_counter() - start_time
            n_errors[index, test] += model.predict(rows.take(test, axis=0)) != y[test]
    errors = n_errors[:, n_tests > 0] / n_tests[n_tests > 0]
    deltas = 100 * (errors[0] - errors[1])
    difference = f"{deltas.mean():+.2f} ± {1.96 * deltas.std() / np.sqrt(len(deltas)):.2f}"
    percentages = (f"{error:.2%}" for error in errors.mean(axis=1))
    print_row(
        datasets.get_stem(name),
        depth,
        rounds,
        *percentages,
        difference,
        published_error,
        format_ratio(elapsed[1] / elapsed[0]),
    )


def evaluate_splits(model, X, y, splits):
    """Return the mean error, AUC (macro-averaged if multiclass), log loss and fit seconds."""
    results = []
    for train, test in splits:
        start_time = time.perf_counter()
        model.fit(X.take(train), y[train])
        elapsed = time.perf_counter() - start_time
        proba = model.predict_proba(X.take(test))
        scores = proba[:, 1] if proba.shape[1] == 2 else proba
        auc = roc_auc_score(y[test], scores, multi_class="ovr")
        error = np.mean(proba.argmax(axis=1) != y[test])
        results.append((error, auc, log_loss(y[test], proba), elapsed))
    return np.mean(results, axis=0)


def compare_recipe(directory, name):
    """Print a row, and return the log loss and fit time relative to the best peer's."""
    X, y = datasets.load_real(directory, name)
    models = (
        mb.AdaBoostClassifier(**RECOMMENDED_PARAMS, n_jobs=N_THREADS),
        LGBMClassifier(n_jobs=N_THREADS, verbose=-1),
        XGBClassifier(n_jobs=N_THREADS, enable_categorical=True),
    )
    subset = np.random.default_rng(0).permutation(len(y))[:2000]
    for model in models:  # Compile the kernels and load the libraries.
        model.fit(X.take(subset), y[subset])
    splits = datasets.make_splits(name, y)
    errors, aucs, losses, times = np.transpose([evaluate_splits(m, X, y, splits) for m in models])
    ratios = losses[0] / losses[1:].min(), times[0] / times[1:].min()
    print_row(
        datasets.get_stem(name),
        " / ".join(f"{error:.2%}" for error in errors),
        " / ".join(f"{auc:.4f}" for auc in aucs),
        " / ".join(f"{loss:.4f}" for loss in losses),
        f"{ratios[0] - 1:+.1%}",
        " / ".join(map(format_seconds, times)),
        f"{ratios[1]:.2f}",
    )
    return ratios


def compare_calibration(name, X, y):
    """Print the held-out log loss with no temperature, the fitted one and the optimal one."""
    scores, log_proba, labels = [], [], []
    for train, test in datasets.make_splits(name, y):
        model = make_adaboost(50).fit(X.take(train, axis=0), y[train])
        scores.append(model.decision_function(X.take(test, axis=0)))
        log_proba.append(model.predict_log_proba(X.take(test, axis=0)))
        labels.append(y[test])
    scores, log_proba, labels = map(np.concatenate, (scores, log_proba, labels))
    true_class = np.arange(len(labels)), labels
    raw_loss, *grid_losses = (
        -log_softmax(2 * scores / temperature, axis=1)[true_class].mean()
        for temperature in (1, *np.geomspace(0.3, 300, 200))
    )
    calibrated_loss, best_loss = -log_proba[true_class].mean(), min(grid_losses)
    print_row(
        datasets.get_stem(name),
        f"{raw_loss:.3f}",
        f"{calibrated_loss:.3f}",
        f"{best_loss:.3f}",
        f"{calibrated_loss / best_loss - 1:+.1%}",
    )


def measure_hastie_error(n_train, **options):
    errors = []
    for seed in range(5):
        X, y = make_hastie_10_2(n_train + 50_000, random_state=seed)
        model = make_adaboost(400, **options).fit(X[:n_train], y[:n_train])
        errors.append(1 - model.score(X[n_train:], y[n_train:]))
    return f"{np.mean(errors):.2%}"


def measure_label_noise_auc(X, y):
    aucs = []
    for seed in range(5):
        rng, n_classes = np.random.default_rng(seed), y.max() + 1
        is_flipped = rng.random(len(y)) < 0.1
        y_noisy = (y + is_flipped * rng.integers(1, n_classes, len(y))) % n_classes
        diagnostics = mb.diagnose(make_adaboost(50).fit(X, y_noisy), X, y_noisy)
        aucs.append(roc_auc_score(is_flipped, -diagnostics.mean_margin))
    return f"{np.mean(aucs):.3f}"


def main(runner):
    all_files = [*datasets.REAL_FILES, *datasets.RAW_FILES] if runner.data else []
    if names := [name for name in all_files if runner.is_selected(f"recipe {name}")]:
        columns = ("error", "AUC", "log loss", "against the better", "fit", "over the quicker")
        print_header("The recipe / LightGBM / XGBoost", "data", *columns)
        loss, elapsed = np.mean([compare_recipe(runner.data, name) for name in names], axis=0)
        print_row("mean", "", "", "", f"{loss - 1:+.1%}", "", f"{elapsed:.2f}")
    if runner.is_selected("calibration"):
        columns = ("no temperature", "ours", "best temperature", "excess")
        print_header("Log loss of many classes at the defaults", "data", *columns)
        for name, load in (("iris", load_iris), ("wine", load_wine), ("digits", load_digits)):
            compare_calibration(name, *load(return_X_y=True))
        for name in all_files:
            X, y = datasets.load_real(runner.data, name)
            if y.max() > 1:
                compare_calibration(name, X, y)
    if runner.data and any(runner.is_selected(f"scikit-learn {name}") for name in SETTINGS):
        columns = (
            "depth",
            "rounds",
            "our error",
            "scikit-learn's",
            "difference, points",
            "published",
        )
        print_header("Accuracy on real data", "data", *columns, "fit speed")
        for name in SETTINGS:
            if runner.is_selected(f"scikit-learn {name}"):
                compare_with_sklearn(runner.data, name)
    if not runner.is_selected("other checks"):
        return
    print_header("Other checks of accuracy", "check", "result")
    print_row(
        "Hastie, 20,000 rows, 400 stumps: error with default bins", measure_hastie_error(20_000)
    )
    print_row("the same with every threshold", measure_hastie_error(20_000, max_bins=None))
    print_row(
        "Hastie, 2,000 rows, 400 stumps: error of real AdaBoost",
        measure_hastie_error(2000, algorithm="real"),
    )
    for name, load in (("breast cancer", load_breast_cancer), ("digits", load_digits)):
        print_row(
            f"{name}, 10% of labels flipped: AUC of the ranking",
            measure_label_noise_auc(*load(return_X_y=True)),
        )
    if runner.data:
        X, y = datasets.load_real(runner.data, "letter.csv")
        error = 1 - mb.AdaBoostClassifier().fit(X[:16_000], y[:16_000]).score(
            X[16_000:], y[16_000:]
        )
        print_row("letter, default settings: error", f"{error:.2%}")
        model = make_adaboost(200, max_depth=20, min_samples_leaf=2).fit(X[:16_000], y[:16_000])
        min_margins = mb.trace(model, X[:16_000], y[:16_000]).min_margin[[4, 99, 199]]
        print_row(
            "letter, depth 20: least training margin at rounds 5, 100, 200",
            ", ".join(f"{m:.2f}" for m in min_margins),
        )
