"""Unseen categories are reported identically for data frames, files and Dask collections."""

import warnings

import dask.dataframe as dd
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import marginboost as mb

AREA = np.resize(["north", "south", "west"], 120)
X, y = pd.DataFrame({"x": np.arange(120) % 7, "area": pd.Categorical(AREA)}), (AREA == "west") * 1
MODELS = {
    "marginboost": mb.AdaBoostClassifier(),
    "XGBoost": xgb.XGBClassifier(n_estimators=3, enable_categorical=True),
    "LightGBM": lgb.LGBMClassifier(n_estimators=3, verbose=-1),
    "linear trees": lgb.LGBMClassifier(n_estimators=3, verbose=-1, linear_tree=True),
    "histograms": HistGradientBoostingClassifier(max_iter=3),
    "pipeline": make_pipeline(
        make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["area"])),
        xgb.XGBClassifier(n_estimators=3),
    ),
}


def make_uppercased(n_rows):
    """Return the dataset with `area` in upper case in the last `n_rows` rows."""
    return X.assign(area=np.where(np.arange(120) < 120 - n_rows, AREA, np.char.upper(AREA)), y=y)


def as_files(frame, directory):
    for index in range(2):
        frame[60 * index : 60 * index + 60].to_csv(directory / f"{index}.csv", index=False)
    return directory / "*.csv"


@pytest.fixture(params=["frame", "files", "dask"])
def convert(request, tmp_path, small_batches):
    converters = {
        "frame": lambda frame: frame,
        "files": lambda frame: as_files(frame, tmp_path),
        "dask": lambda frame: dd.from_pandas(frame, 4),
    }
    return converters[request.param]


def capture_warnings(action):
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        action()
    return [str(warning.message) for warning in records if "never saw" in str(warning.message)]


@pytest.mark.parametrize("name", [name for name in MODELS if name != "linear trees"])
def test_unseen_minority_warns_once_and_majority_raises(convert, name):
    model = MODELS[name].fit(X, y)
    assert not capture_warnings(lambda: mb.trace(model, convert(make_uppercased(0)), "y"))
    (message,) = capture_warnings(lambda: mb.trace(model, convert(make_uppercased(30)), "y"))
    assert all(fragment in message for fragment in ("'area'", "30 of 120 rows", "'NORTH'"))
    with pytest.raises(mb.InputError, match=r"'area'.*90 of 120 rows.*allow_unseen=True"):
        mb.margins(model, convert(make_uppercased(90)), "y")
    imported = mb.import_model(model, allow_unseen=True)
    assert (
        len(capture_warnings(lambda: mb.margins(imported, convert(make_uppercased(90)), "y"))) == 1
    )


def test_staged_scores_model_rejects_unseen_categories():
    with pytest.raises(mb.InputError, match="120 of 120 rows"):
        mb.margins(MODELS["linear trees"].fit(X, y), make_uppercased(120), "y")


def test_predict_rejects_unseen_majority_but_accepts_single_row():
    model = mb.AdaBoostClassifier().fit(X, y)
    assert len(capture_warnings(lambda: model.predict(make_uppercased(120)[:1]))) == 1
    with pytest.raises(mb.InputError, match="never saw"):
        model.predict(make_uppercased(120))


def test_unused_feature_is_not_checked():
    model = mb.AdaBoostClassifier().fit(X, X["x"] > 3)
    assert not capture_warnings(lambda: model.predict(make_uppercased(120)))


def test_allow_unseen_turns_error_into_warning(tmp_path):
    model = mb.AdaBoostClassifier().fit(X, y)
    model.save(tmp_path / "model.mboost")
    X_renamed = X.assign(area=X["area"].str.upper())
    with pytest.raises(mb.InputError, match="allow_unseen=True"):
        model.predict(X_renamed)
    with pytest.warns(UserWarning, match="never saw in 120 of 120 rows"):
        mb.load(tmp_path / "model.mboost", allow_unseen=True).predict(X_renamed)


def test_fit_reports_only_validation_rows_once():
    y_noisy = np.where(np.arange(120) % 5, y, 1 - y)
    model = mb.AdaBoostClassifier(n_estimators=60, n_iter_no_change=30)
    X_unseen = X.assign(area=np.where(np.arange(120) < 3, "east", AREA))
    with pytest.warns(UserWarning, match="never saw in 3 of 120 rows") as records:
        model.fit(X, y_noisy, X_val=X_unseen, y_val=y_noisy)
    assert len(records) == 1
    with pytest.raises(mb.InputError, match="never saw in 120 of 120 rows"):
        model.fit(X, y_noisy, X_val=X.assign(area=X["area"].str.upper()), y_val=y_noisy)
    with warnings.catch_warnings(action="error"):
        model.fit(X_unseen, y_noisy, sample_weight=np.arange(120) >= 3)


def test_validation_and_warm_start_files_use_training_schema(tmp_path):
    codes = np.resize(["01", "02", "x", "xx", "xxx"], 120)
    table = pd.DataFrame({"code": codes, "x": np.arange(120) % 7, "y": (codes == "02") * 1})
    table.loc[::11, "y"] = 0
    table.to_csv(tmp_path / "train.csv", index=False)
    table[np.char.isdigit(codes)].to_csv(tmp_path / "digits.csv", index=False)
    model = mb.AdaBoostClassifier(n_estimators=2, early_stopping=True)
    with warnings.catch_warnings(action="error"):
        train = mb.DataFile(tmp_path / "train.csv", categories=["code"])
        model.fit(train, "y", X_val=tmp_path / "digits.csv", y_val="y")
        assert model.validation_errors_[0] < 0.1
        model.set_params(early_stopping=False, warm_start=True, n_estimators=4)
        assert model.fit(tmp_path / "digits.csv", "y").score(tmp_path / "digits.csv", "y") > 0.9


def test_declared_categories_are_fitted_as_categorical(tmp_path):
    pd.DataFrame({"code": np.arange(120) % 3, "y": np.arange(120) % 3 == 1}).to_csv(
        tmp_path / "codes.csv", index=False
    )
    file = mb.DataFile(tmp_path / "codes.csv", categories=["code"])
    assert mb.AdaBoostClassifier(n_estimators=1).fit(file, "y").score(file, "y") == 1


def test_near_duplicate_labels_warn():
    with pytest.warns(UserWarning, match="'Good.' and 'good' look like one class"):
        mb.AdaBoostClassifier().fit([[0], [1], [2]], ["good", "Good.", "bad"])
