"""The other libraries at a given depth and number of rounds, otherwise at their defaults."""

from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.ensemble import AdaBoostClassifier
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from benchmarks.harness import N_THREADS

BOOSTERS = ("XGBoost", "LightGBM", "CatBoost")


def make_xgboost(depth, rounds):
    return XGBClassifier(
        n_estimators=rounds, max_depth=depth, n_jobs=N_THREADS, enable_categorical=True
    )


def make_lightgbm(depth, rounds):
    """Use LightGBM's default of 31 leaves if `depth` is None."""
    tree_params = {"max_depth": depth, "num_leaves": min(2**depth, 4096)} if depth else {}
    return LGBMClassifier(n_estimators=rounds, n_jobs=N_THREADS, verbose=-1, **tree_params)


def make_catboost(depth, rounds, categories=()):
    return CatBoostClassifier(
        iterations=rounds,
        depth=depth,
        cat_features=list(categories) or None,
        thread_count=N_THREADS,
        verbose=False,
        allow_writing_files=False,
    )


def make_sklearn(depth, rounds, min_samples_leaf=1):
    tree = DecisionTreeClassifier(max_depth=depth, min_samples_leaf=min_samples_leaf)
    return AdaBoostClassifier(tree, n_estimators=rounds, random_state=0)
