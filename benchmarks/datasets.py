"""Synthetic data sets, and real ones from the --data directory."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.model_selection import RepeatedStratifiedKFold

# Each file's training row count, if it has a standard split. The label is the last column.
REAL_FILES = {
    "letter.csv": 16_000,
    "adult.csv.gz": 32_561,
    "car_claims.csv.gz": None,
    "german_credit.csv": None,
    "vehicle.csv": None,
    "house_votes.csv": None,
    "ionosphere.csv": None,
    "sonar.csv": None,
}

# Files in their published form: the `read_csv` options, and the identifier columns to drop.
RAW_FILES = {
    "raw/bank-full.csv": ({"sep": ";"}, []),
    "raw/diabetic_data.csv.gz": (
        {"na_values": "?", "low_memory": False},
        ["encounter_id", "patient_nbr"],
    ),
}


def make_diffuse(n_rows, n_columns=20, n_classes=2, seed=0):
    """Return noisy data with a weak signal in every column. Splits fall near the median."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns))
    directions = np.random.default_rng(0).normal(size=(n_columns, n_classes)) / np.sqrt(n_columns)
    return X, (X @ directions + 0.7 * rng.normal(size=(n_rows, n_classes))).argmax(axis=1)


def make_hastie(n_rows, n_columns=20, seed=0):
    """Return Hastie's ten-dimensional sphere plus noise columns. Splits are unbalanced."""
    X = np.random.default_rng(seed).normal(size=(n_rows, n_columns))
    return X, (np.square(X[:, :10]).sum(axis=1) > 9.34).astype(int)


def make_tabular(n_rows, seed=0):
    """Return 27 columns like a business table's: flags, small counts and mostly-zero amounts."""
    rng = np.random.default_rng(seed)
    shape = n_rows, 9
    flags = rng.random(shape) < np.linspace(0.02, 0.5, 9)
    counts = rng.poisson(np.linspace(0.2, 3, 9), shape)
    amounts = rng.lognormal(size=shape) * (rng.random(shape) < np.linspace(0.02, 0.2, 9))
    X = np.hstack([flags, counts, amounts])[:, np.random.default_rng(0).permutation(27)]
    signal = np.log1p(X) @ np.random.default_rng(0).normal(size=27)
    return X, (signal - np.median(signal) + signal.std() * rng.normal(size=n_rows) > 0).astype(int)


def with_missing(X, y):
    return np.where(np.random.default_rng(1).random(X.shape) < 0.1, np.nan, X), y


def with_categories(X, y, n_categories=30):
    """Convert every second column to a categorical with randomly permuted codes."""
    frame = pd.DataFrame(X).add_prefix("x")
    permutation = np.random.default_rng(2).permutation(n_categories)
    categories = [f"c{code}" for code in range(n_categories)]
    for column in frame.columns[::2]:
        codes = permutation[pd.qcut(frame[column], n_categories, labels=False)]
        frame[column] = pd.Categorical.from_codes(codes, categories)
    return frame, y


def make_sparse(n_rows, n_columns, density):
    rng = np.random.default_rng(0)
    X = sparse.csr_matrix(sparse.random_array((n_rows, n_columns), density=density, rng=rng))
    return X, (X @ rng.normal(size=n_columns) + rng.normal(size=n_rows) > 0).astype(int)


def load_real(directory, name):
    """Load a real data set, with text columns as categoricals and labels as integers from 0."""
    options, id_columns = RAW_FILES.get(name, ({}, []))
    frame = pd.read_csv(directory / name, **options).drop(columns=id_columns)
    y = np.unique(frame.pop(frame.columns[-1]), return_inverse=True)[1]
    text_columns = frame.select_dtypes(exclude="number").columns
    return frame.astype(dict.fromkeys(text_columns, "category")), y


def make_splits(name, y):
    """Return the standard split, or else five folds, repeated four times for a small file."""
    if n_train := REAL_FILES.get(name):
        return [np.split(np.arange(len(y)), [n_train])]
    repeats = 1 if len(y) > 10_000 else 4
    return list(RepeatedStratifiedKFold(n_splits=5, n_repeats=repeats, random_state=0).split(y, y))


def get_stem(name):
    return name.removeprefix("raw/").split(".")[0]


def get_categorical_columns(X):
    return list(X.select_dtypes("category")) if isinstance(X, pd.DataFrame) else []


def to_sklearn_input(X):
    """One-hot encode and impute `X`: scikit-learn's AdaBoost accepts neither categories nor NaN."""
    if get_categorical_columns(X):
        X = pd.get_dummies(X, dummy_na=True, dtype=np.float32).to_numpy(np.float32)
    return np.nan_to_num(X) if isinstance(X, np.ndarray) else X


def to_catboost_input(X):
    """Fill missing categories, which CatBoost rejects."""
    null_columns = [name for name in get_categorical_columns(X) if X[name].hasnans]
    return (
        X.assign(**{name: X[name].cat.add_categories("?").fillna("?") for name in null_columns})
        if null_columns
        else X
    )
