"""Each cause of a failed review, planted in real data at two strengths and in several forms."""

from dataclasses import dataclass, replace
from functools import cached_property

import lightgbm
import numpy as np
import pandas as pd

import marginboost as mb
from benchmarks import peers
from benchmarks.datasets import get_categorical_columns, to_catboost_input

LABEL, LEAK = "label", "leak"
LIBRARIES = ("LightGBM", "XGBoost", "CatBoost", "AdaBoost")
_MAX_ROWS = 12_000
_MAX_CELLS = 150_000  # Rows times classes.
_MAX_ROUNDS, _STOPPING_ROUNDS = 1500, 30
# A model that is meant to be overfitted or underfitted must lose this much to a sound one.
_MIN_LOSS_RATIO = 1.05
_OVERFIT_ROWS = 1500


@dataclass
class Trial:
    """A review's inputs. The cause must name `feature`, if there is one."""

    model: object
    train: pd.DataFrame
    test: pd.DataFrame
    feature: str | None = None


class Experiment:
    """One split of a data set, and one library. `form` selects among the forms of a fault."""

    def __init__(self, X, y, library, seed, form):
        self.library, self.form = library, form
        self.rng = np.random.default_rng(seed)
        rows = (to_catboost_input(X) if library == "CatBoost" else X).assign(**{LABEL: y})
        n_rows = min(_MAX_ROWS, _MAX_CELLS // (y.max() + 1))
        rows = rows.iloc[self.rng.permutation(len(rows))[:n_rows]].reset_index(drop=True)
        first, second = int(0.45 * len(rows)), int(0.6 * len(rows))
        self.train, self.validation, self.test = rows[:first], rows[first:second], rows[second:]

    def choose(self, *forms):
        return forms[self.form % len(forms)]

    def fit(self, train, validation=None, depth=3, rounds=_MAX_ROUNDS, learning_rate=0.15):
        """Fit and import a model, stopping early if there is a `validation` sample."""
        X, y = train.drop(columns=LABEL), train[LABEL]
        stop = validation is not None and (validation.drop(columns=LABEL), validation[LABEL])
        options = {}
        if self.library == "LightGBM":
            model = peers.make_lightgbm(depth, rounds).set_params(min_child_weight=0.05, n_jobs=1)
            callbacks = [lightgbm.early_stopping(_STOPPING_ROUNDS, verbose=False)]
            options = stop and {"eval_set": [stop], "callbacks": callbacks}
        elif self.library == "XGBoost":
            model = peers.make_xgboost(depth, rounds)
            model.set_params(n_jobs=1, early_stopping_rounds=_STOPPING_ROUNDS if stop else None)
            options = stop and {"eval_set": [stop], "verbose": False}
        elif self.library == "CatBoost":
            model = peers.make_catboost(depth, rounds, get_categorical_columns(X))
            model.set_params(
                one_hot_max_size=64, max_ctr_complexity=1, border_count=32, thread_count=1
            )
            options = stop and {"eval_set": stop, "early_stopping_rounds": _STOPPING_ROUNDS}
        else:
            return self._fit_adaboost(X, y, validation, depth, rounds, learning_rate)
        return mb.import_model(
            model.set_params(learning_rate=learning_rate).fit(X, y, **options or {})
        )

    def _fit_adaboost(self, X, y, validation, depth, rounds, learning_rate):
        """Fit real AdaBoost for two classes, and SAMME for more, with deep trees for many."""
        n_classes = y.nunique()
        depth += 5 if n_classes > 10 else -1
        model = mb.AdaBoostClassifier(n_estimators=rounds, max_depth=depth, n_jobs=1)
        if n_classes == 2:
            model.set_params(algorithm="real", learning_rate=min(2 * learning_rate, 1))
        if validation is None:
            # A fitted temperature would undo most of the harm to real-valued scores.
            model.set_params(**{"calibration": None} if n_classes == 2 else {})
            return mb.import_model(model.fit(X, y))
        model.set_params(early_stopping=True, n_iter_no_change=_STOPPING_ROUNDS)
        return mb.import_model(
            model.fit(X, y, X_val=validation[X.columns], y_val=validation[LABEL])
        )

    @cached_property
    def model(self):
        return self.fit(self.train, self.validation, depth=3 if self.train[LABEL].max() < 10 else 5)

    @cached_property
    def features(self):
        """The features, in descending order of the loss that shuffling each one adds."""
        rng = np.random.default_rng(0)
        losses = {}
        for name in self.test.columns.drop(LABEL):
            shuffled = self.test[name].array.take(rng.permutation(len(self.test)))
            losses[name] = mb.margins(
                self.model, self.test.assign(**{name: shuffled}), LABEL
            ).log_loss
        return sorted(losses, key=losses.get, reverse=True)

    @property
    def numeric_features(self):
        return [name for name in self.features if name not in get_categorical_columns(self.test)]

    @property
    def varied_feature(self):
        """The most important feature that has no dominant value."""
        fractions = {
            name: self.test[name].value_counts(normalize=True).max() for name in self.features
        }
        return next(name for name, fraction in fractions.items() if fraction < 0.6)

    def rank_rows(self, name):
        """Return each test row's rank from 0 to 1 in a feature; for categories, by mean label."""
        values = self.test[name]
        if values.dtype == "category":
            means = self.train.groupby(name, observed=False)[LABEL].mean()
            values = values.astype(object).map(means).astype(float)
        return values.rank(pct=True).fillna(0.5).to_numpy()

    def make_trial(self, test, feature=None):
        return Trial(self.model, self.train, test, feature)


def plant_nothing(experiment, _is_strong):
    return experiment.make_trial(experiment.test)


def plant_data_error(experiment, is_strong):
    """Break the most important feature of a suitable type: in all rows, or in 15% of them."""
    test = experiment.test.copy()
    rows = experiment.rng.random(len(test)) < (1 if is_strong else 0.15)
    name, other = experiment.numeric_features[:2]
    categories = [item for item in experiment.features[:3] if item in get_categorical_columns(test)]
    form = experiment.choose("missing", "zero", "rescaled", "swapped", "respelled")
    if form == "respelled" and categories:
        name = categories[0]
        text = test[name].astype(object)
        test[name] = text.mask(rows, text.str.swapcase() + " ").astype("category")
    elif form == "swapped":
        test[name], test[other] = (
            test[name].mask(rows, test[other]),
            test[other].mask(rows, test[name]),
        )
    else:
        values = {"missing": np.nan, "zero": 0, "rescaled": test[name] * 100}.get(form, -999)
        test[name] = test[name].mask(rows, values)
    return experiment.make_trial(test, name)


def plant_leakage(experiment, is_strong):
    """Add a noisy copy of the label, to all samples or to all but the test sample."""
    rng, form = experiment.rng, experiment.choose("continuous", "flag", "training only")

    def add_leak(rows, labels):
        if form == "flag":
            is_random = rng.random(len(rows)) < (0.03 if is_strong else 0.15)
            return rows.assign(**{LEAK: np.where(is_random, rng.permutation(labels), labels)})
        return rows.assign(**{LEAK: labels + rng.normal(0, 0.2 if is_strong else 0.33, len(rows))})

    train, validation = (
        add_leak(rows, rows[LABEL]) for rows in (experiment.train, experiment.validation)
    )
    labels = experiment.test[LABEL].to_numpy()
    test = add_leak(experiment.test, rng.permutation(labels) if form == "training only" else labels)
    return Trial(experiment.fit(train, validation, rounds=100), train, test, LEAK)


def plant_contamination(experiment, is_strong):
    """Replace 40% or 8% of the test rows with training rows, exact or moved by 1%."""
    n_copies = int(len(experiment.test) * (0.4 if is_strong else 0.08))
    copies = experiment.train[:n_copies].copy()
    if experiment.choose(False, True):
        for name in experiment.numeric_features:
            copies[name] = copies[name] + experiment.rng.normal(
                0, 0.01 * copies[name].std(), n_copies
            )
    return experiment.make_trial(pd.concat([copies, experiment.test[n_copies:]]))


def plant_overfitting(experiment, is_strong):
    """Fit deep trees to few rows, without stopping early. Return None if that does no harm."""
    train = experiment.train[:_OVERFIT_ROWS]
    model = experiment.fit(train, depth=5, rounds=250 if is_strong else 50, learning_rate=0.3)
    trace = mb.trace(model, experiment.test, LABEL, quantiles=[])
    losses = trace.compute_criterion()
    is_planted = losses[-1] > _MIN_LOSS_RATIO * losses.min()
    return Trial(model, train, experiment.test) if is_planted or not is_strong else None


def plant_underfitting(experiment, is_strong):
    """Stop after a few rounds at a low learning rate. Return None if that does no harm."""
    model = experiment.fit(experiment.train, rounds=6 if is_strong else 25, learning_rate=0.04)
    loss, sound_loss = (
        mb.margins(item, experiment.test, LABEL).log_loss for item in (model, experiment.model)
    )
    is_planted = loss > _MIN_LOSS_RATIO * sound_loss
    return Trial(model, experiment.train, experiment.test) if is_planted or not is_strong else None


def plant_prior_shift(experiment, is_strong):
    """Drop rows of every second class, which divides its odds by 4 or 1.7."""
    test = experiment.test
    is_affected = test[LABEL] % 2 == experiment.choose(0, 1)
    is_kept = experiment.rng.random(len(test)) < (0.25 if is_strong else 0.6)
    return experiment.make_trial(test[~is_affected | is_kept])


def plant_covariate_shift(experiment, is_strong):
    """Select rows by their rank in one feature."""
    test = experiment.test
    name = experiment.varied_feature
    ranks = experiment.rank_rows(name)
    ranks = experiment.choose(ranks, 1 - ranks)
    probabilities = np.exp((3.5 if is_strong else 1.5) * (ranks - ranks.max()))
    return experiment.make_trial(test[experiment.rng.random(len(test)) < probabilities], name)


def plant_concept_shift(experiment, is_strong):
    """Change the labels at one end of a feature, or reverse that feature's relation."""
    test, name = experiment.test.copy(), experiment.varied_feature
    ranks = experiment.rank_rows(name)
    order = np.lexsort([experiment.rng.random(len(test)), ranks])
    if experiment.choose(True, False):
        rows = order[-int(len(test) * (0.35 if is_strong else 0.08)) :]
        labels = test[LABEL].to_numpy(copy=True)
        labels[rows] = (labels[rows] + 1) % (labels.max() + 1)
        return experiment.make_trial(test.assign(**{LABEL: labels}), name)
    # Mirroring the ranks keeps the feature's distribution.
    rows = order[experiment.rng.random(len(test)) < (1 if is_strong else 0.3)]
    donors = np.arange(len(test))
    donors[rows] = rows[::-1]
    return experiment.make_trial(test.assign(**{name: test[name].array.take(donors)}), name)


def plant_miscalibration(experiment, is_strong):
    """Multiply or divide the model's scores by 2.2 or 1.5."""
    model = experiment.model
    factor = (2.2 if is_strong else 1.5) ** experiment.choose(1, -1)
    leaves = replace(
        model.leaves, value=model.leaves.value * factor, intercept=model.leaves.intercept * factor
    )
    return Trial(
        replace(model.without_verification(), leaves=leaves), experiment.train, experiment.test
    )


FAULTS = {
    "none": plant_nothing,
    "data_error": plant_data_error,
    "leakage": plant_leakage,
    "contamination": plant_contamination,
    "overfitting": plant_overfitting,
    "underfitting": plant_underfitting,
    "prior_shift": plant_prior_shift,
    "covariate_shift": plant_covariate_shift,
    "concept_shift": plant_concept_shift,
    "miscalibration": plant_miscalibration,
}
