"""Generated data and fitted models that the tests of the review share. The label is `y`."""

import lightgbm as lgb
import numpy as np
import pandas as pd
from scipy.special import expit

import marginboost as mb

FEATURES = ["income", "debt", "noise"]


def draw_labels(log_odds, seed):
    """Draw from a stream that is independent of `default_rng(seed)`."""
    return (np.random.default_rng([seed, 1]).random(len(log_odds)) < expit(log_odds)) * 1


def make_data(seed, n_rows=3000, intercept=-1.0, slope=1.0, shift=0.0, income_factor=1.0):
    """Return standard normal `FEATURES` and a logistic label. `shift` is the mean of `debt`."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=FEATURES)
    X["debt"] += shift
    log_odds = intercept + slope * (X.debt - income_factor * X.income)
    return X.assign(y=(rng.random(n_rows) < expit(log_odds)) * 1)


def make_multiclass_data(seed, n_rows=3000, intercepts=(0, 0, 0, 0)):
    X = make_data(seed, n_rows)[FEATURES]
    logits = np.column_stack([X.debt, -X.debt, X.income, -X.income]) * 1.5 + intercepts
    noise = np.random.default_rng([seed, 1]).gumbel(size=logits.shape)
    return X.assign(y=np.array(list("abcd"))[(logits + noise).argmax(axis=1)])


def make_applications(seed, n_rows=3000):
    """Return rows whose columns have different units and types. `tenure` has a small effect."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "salary": rng.lognormal(10.5, 0.5, n_rows).round(),
            "age": rng.uniform(20, 70, n_rows).round(1),
            "utilization": rng.beta(2, 3, n_rows),
            "tenure": rng.gamma(3, 2, n_rows),
            "housing": pd.Categorical(
                rng.choice(["Own", "Rent", "Family"], n_rows, p=[0.5, 0.3, 0.2])
            ),
        }
    )
    log_odds = -1.3 - 1.6 * (np.log(X.salary) - 10.5) - 0.04 * (X.age - 45)
    log_odds += 4 * (X.utilization - 0.4) - 0.1 * (X.tenure - 6) + 1.4 * (X.housing == "Rent")
    return X.assign(y=draw_labels(log_odds, seed))


def make_customer_rows(seed, n_customers, rows_per_customer, effect=1.5):
    """Return repeated customers, whose `noise` and random effect on the log-odds are fixed."""
    rng = np.random.default_rng([seed, 2])
    customer = np.repeat(np.arange(n_customers), rows_per_customer)
    X = make_data(seed, len(customer))[FEATURES].assign(
        noise=rng.normal(size=n_customers)[customer]
    )
    log_odds = X.debt - X.income - 1 + effect * rng.normal(size=n_customers)[customer]
    return X.assign(y=draw_labels(log_odds, seed), customer=customer + seed * n_customers)


def make_lightgbm(**params):
    defaults = {"n_estimators": 60, "num_leaves": 4, "verbose": -1, "n_jobs": 1}
    return lgb.LGBMClassifier(**defaults | params)


def fit_lightgbm(train, features=FEATURES, **params):
    return make_lightgbm(**params).fit(train[features], train["y"])


TRAIN, TEST = make_data(0, 6000), make_data(1)
MODEL = fit_lightgbm(TRAIN)
OVERFITTED_MODEL = fit_lightgbm(TRAIN, n_estimators=50, num_leaves=31, learning_rate=0.5)


def run_review(model=MODEL, **options):
    """Review `model`. The default training sample is a subset of `TRAIN`, to save time."""
    defaults = {"label": "y", "train": TRAIN[:2000], "test": TEST, "n_jobs": 1}
    return mb.review(model, **defaults | options)


def get_statuses(result):
    return {name: check.status for name, check in result.checks.items()}


def get_outcome(result, name):
    return result.checks[name].status, result.checks[name].reason


def get_figures(result, name):
    """Return the figures of the check `name` on its first sample."""
    return result.checks[name].findings[0].figures


def list_codes(result):
    return [cause.code for cause in result.causes]
