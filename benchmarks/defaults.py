"""The default fit at each depth: accuracy against scikit-learn, and the cost of calibration."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.datasets import make_classification

import marginboost as mb
from benchmarks import datasets, peers
from benchmarks.harness import N_THREADS, format_seconds, print_header, print_row

DEPTHS = (1, 3, 6, 20, None)
NOISE_FRACTIONS = (0, 0.05)
N_ROUNDS = 50
MAX_ONE_HOT_CATEGORIES = 32  # Above this, a column is ordinal-encoded for scikit-learn.
MAX_ROWS_FOR_FOLDS = 10_000  # Larger files use one split.
Z_95 = 1.96


class Result(NamedTuple):
    """Held-out means. `half_width` is that of the 95% interval of the difference in error."""

    error: float
    peer_error: float
    half_width: float
    log_loss: float
    peer_log_loss: float
    constant_log_loss: float
    best_log_loss: float

    @property
    def is_worse(self):
        return self.error - self.peer_error > self.half_width

    @property
    def loses_to_constant(self):
        return self.peer_log_loss < self.constant_log_loss <= self.log_loss


def add_label_noise(y, fraction):
    rng = np.random.default_rng(0)
    n_classes = y.max() + 1
    return (y + (rng.random(len(y)) < fraction) * rng.integers(1, n_classes, len(y))) % n_classes


def encode_for_peer(X):
    ordinal_columns = [
        name
        for name in datasets.get_categorical_columns(X)
        if X[name].nunique() > MAX_ONE_HOT_CATEGORIES
    ]
    return np.asarray(
        datasets.to_sklearn_input(X.assign(**{name: X[name].cat.codes for name in ordinal_columns}))
    )


def compute_best_log_loss(scores, y):
    """Return the log loss of `decision_function` values at their optimal temperature."""
    if scores.ndim == 1:
        scores = np.column_stack([np.zeros(len(y)), scores])

    def compute_loss(log_temperature):
        return -log_softmax(scores / np.exp(log_temperature), axis=1)[np.arange(len(y)), y].mean()

    return minimize_scalar(compute_loss, bounds=(-8, 12), method="bounded").fun


def evaluate_depth(name, X, y, depth, noise_fraction):
    """Fit both models on noisy labels, and test them on the true labels."""
    y_noisy, peer_X = add_label_noise(y, noise_fraction), encode_for_peer(X)
    splits = datasets.make_splits(name, y)
    differences, n_tests = np.zeros((2, len(y)))
    errors, losses, scores, labels = [], [], [], []
    for train, test in splits[:1] if len(y) > MAX_ROWS_FOR_FOLDS else splits:
        model = mb.AdaBoostClassifier(max_depth=depth, n_estimators=N_ROUNDS, n_jobs=N_THREADS)
        model.fit(X.take(train), y_noisy[train])
        peer = peers.make_sklearn(depth, N_ROUNDS).fit(peer_X[train], y_noisy[train])
        is_error = np.array([model.predict(X.take(test)), peer.predict(peer_X[test])]) != y[test]
        differences[test] += 1.0 * is_error[0] - is_error[1]
        n_tests[test] += 1
        errors.append(is_error)
        true_class = np.arange(len(test)), y[test]
        losses.append(
            [
                -model.predict_log_proba(X.take(test))[true_class],
                -peer.predict_log_proba(peer_X[test])[true_class],
                -np.log(np.bincount(y_noisy[train])[y[test]] / len(train)),
            ]
        )
        scores.append(model.decision_function(X.take(test)) / model.temperature_)
        labels.append(y[test])
    differences = differences[n_tests > 0] / n_tests[n_tests > 0]
    return Result(
        *np.hstack(errors).mean(axis=1),
        Z_95 * differences.std() / np.sqrt(len(differences)),
        *np.hstack(losses).mean(axis=1),
        compute_best_log_loss(np.concatenate(scores), np.concatenate(labels)),
    )


def format_error(result):
    text = f"{100 * result.error:.1f} / {100 * result.peer_error:.1f}"
    return f"**{text}**" if result.is_worse else text


def format_log_loss(result):
    excess_loss = result.log_loss / result.best_log_loss - 1
    text = f"{result.log_loss:.3f} ({excess_loss:+.0%}) / {result.peer_log_loss:.3f}"
    return f"**{text}**" if result.loses_to_constant else text


def print_accuracy(runner, names):
    results = {}
    for name in names:
        X, y = datasets.load_real(runner.data, name)
        for fraction in NOISE_FRACTIONS:
            label = datasets.get_stem(name) + (f", {fraction:.0%} noise" if fraction else "")
            results[label] = [evaluate_depth(name, X, y, depth, fraction) for depth in DEPTHS]
    columns = [f"depth {depth}" if depth else "unlimited" for depth in DEPTHS]
    print_header("Held-out error in percent, ours / scikit-learn's", "data", *columns)
    for label, metrics in results.items():
        print_row(label, *map(format_error, metrics))
    title = "Held-out log loss, ours (above the best temperature's) / scikit-learn's"
    print_header(title, "data", "constant", *columns)
    for label, metrics in results.items():
        print_row(label, f"{metrics[0].constant_log_loss:.3f}", *map(format_log_loss, metrics))


def print_calibration_cost(runner):
    print_header(
        "Time of a default two-class fit over one with calibration=None",
        "data",
        "rounds",
        *(f"depth {depth}" for depth in (1, 3, 6, 12)),
    )
    samples = {
        "noisy, 100,000 x 27": datasets.make_diffuse(100_000, 27),
        "separable, 100,000 x 20": make_classification(
            100_000, n_informative=15, flip_y=0, random_state=0
        ),
        "noisy, 2,000 x 27": datasets.make_diffuse(2000, 27),
    }
    for name, (X, y) in samples.items():
        for n_rounds in (50, 200):
            cells = []
            for depth in (1, 3, 6, 12):
                make_model = partial(
                    mb.AdaBoostClassifier, max_depth=depth, n_estimators=n_rounds, n_jobs=N_THREADS
                )
                make_model(n_estimators=2).fit(X, y)  # This loads the kernels.
                candidates = {
                    method: partial(make_model(calibration=method).fit, X, y)
                    for method in ("auto", None)
                }
                times = runner.time_all(candidates)
                cells.append(f"{times['auto'] / times[None]:.2f} of {format_seconds(times[None])}")
            print_row(name, n_rounds, *cells)


def main(runner):
    all_files = [*datasets.REAL_FILES, *datasets.RAW_FILES] if runner.data else []
    if names := [name for name in all_files if runner.is_selected(f"accuracy {name}")]:
        print_accuracy(runner, names)
    if runner.is_selected("calibration cost"):
        print_calibration_cost(runner)
