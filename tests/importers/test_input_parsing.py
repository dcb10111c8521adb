"""An imported model parses a file like pandas, and a frame like its native library."""

from itertools import product

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import marginboost as mb
from marginboost.sources import columns
from marginboost.sources.factory import open_source
from marginboost.sources.files import stored_table
from marginboost.sources.schema import Schema

from optional import catboost, requires_catboost

pytestmark = pytest.mark.filterwarnings("error::marginboost.utils.errors.InputWarning")

N_ROWS = 120
CATBOOST_PARAMS = {"iterations": 8, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
LIGHTGBM_PARAMS = {"verbose": -1, "n_jobs": 1, "min_child_samples": 2, "min_data_per_group": 2}
# The CSV cells of each column type. An empty cell is a missing value.
CELLS = {
    "booleans": ["TRUE", "FALSE"],
    "booleans with nulls": ["true", "False", ""],
    "padded booleans": [" TRUE", " FALSE"],
    "codes": ["007", "08", "9"],
    "codes with nulls": ["10", "20", "NA"],
    "mixed codes": ["007", "7", "V1"],
    "padded text": [" owner", " tenant", "owner", "owner "],
    "text with nulls": ["None", "gold", "?", "NA", " NA", ""],
    "accents": ["K\xf6ln", "Ko\u0308ln", "Oslo"],
    "numbers": ["0.1", "2.5e3", " -7", "inf", "None", ""],
    "dates": ["2023-01-31", "2024-02-29", "2024-12-01 08:30"],
}


def write_table(directory, column_types, seed, suffix):
    """Write a file whose columns all predict the label. Return its path, and pandas's X and y."""
    rng = np.random.default_rng(seed)
    cell_indices = {name: rng.integers(len(CELLS[name]), size=N_ROWS) for name in column_types}
    for codes in cell_indices.values():
        codes[: N_ROWS // 2] %= 2  # So the first batches have no nulls and lack some categories.
    signal = sum(codes % 2 for codes in cell_indices.values()) + rng.normal(0, 0.3, N_ROWS)
    cells = {name: np.array(CELLS[name])[codes] for name, codes in cell_indices.items()}
    path = directory / "rows.csv"
    pd.DataFrame(cells).assign(y=(signal > np.median(signal)) * 1).to_csv(path, index=False)
    frame = pd.read_csv(path)
    if suffix == "parquet":
        if "dates" in frame:
            frame["dates"] = pd.to_datetime(frame["dates"], format="ISO8601").dt.as_unit("ns")
        if "padded text" in frame:
            frame["padded text"] = frame["padded text"].astype("category")
        frame.to_parquet(path := directory / "rows.parquet", row_group_size=25)
        frame = pd.read_parquet(path)
    return path, frame.drop(columns="y"), frame["y"]


def as_categorical_frame(X):
    """Convert the non-numeric columns as an XGBoost or LightGBM user would."""
    X = X.select_dtypes(exclude="datetime").replace(np.inf, np.nan)
    boolean_columns = X.columns.intersection(["booleans with nulls"])
    X = X.astype(dict.fromkeys(boolean_columns, float)).drop(columns="numbers", errors="ignore")
    return X.astype(dict.fromkeys(X.select_dtypes(exclude=["number", "bool"]), "category"))


def fit_xgboost(X, y, path):
    X = as_categorical_frame(X)
    model = xgb.XGBClassifier(n_estimators=5, enable_categorical=True, n_jobs=1).fit(X, y)
    model.save_model(path := path.with_suffix(".ubj"))
    return model, path, model.predict(X, output_margin=True)


def fit_lightgbm(X, y, path):
    X = as_categorical_frame(X).join(X.filter(["numbers"]))
    model = lgb.LGBMClassifier(n_estimators=5, **LIGHTGBM_PARAMS).fit(X, y)
    model.booster_.save_model(path)
    return model, path, model.predict(X, raw_score=True)


def fit_catboost(X, y, path):
    numeric_columns = X.select_dtypes(["float", "datetime"]).columns
    X = X[[name for name in X if name in numeric_columns or not X[name].hasnans]]
    model = catboost.CatBoostClassifier(
        **CATBOOST_PARAMS, cat_features=[n for n in X if n not in numeric_columns]
    )
    model.fit(X, y).save_model(str(path))
    return model, path, model.predict(X, "RawFormulaVal")


def fit_histogram_boosting(X, y, path):
    X = as_categorical_frame(X)
    model = HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=2).fit(X, y)
    return model, None, model.decision_function(X)


def as_repr(frame):
    return frame.map(repr)  # `repr` distinguishes 1 from 1.0, and None from NaN.


def fit_pipeline(X, y, path):
    discrete_columns = X.select_dtypes(exclude=["datetime", "float"]).columns.tolist()
    repr_encoder = make_pipeline(FunctionTransformer(as_repr), OneHotEncoder())
    encoder = make_column_transformer((OneHotEncoder(), discrete_columns), (repr_encoder, list(X)))
    model = make_pipeline(encoder, lgb.LGBMClassifier(n_estimators=5, **LIGHTGBM_PARAMS)).fit(X, y)
    return model, None, model.predict(X, raw_score=True)


def assert_scores(model, path, y, raw_scores):
    actual = mb.margins(model, path, "y").raw
    np.testing.assert_allclose(actual, (2 * np.asarray(y) - 1) * raw_scores / 2, atol=2e-6)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "fit",
    [
        fit_xgboost,
        fit_lightgbm,
        pytest.param(fit_catboost, marks=requires_catboost),
        fit_histogram_boosting,
        fit_pipeline,
    ],
)
@settings(max_examples=6)
@given(
    column_types=st.lists(st.sampled_from(list(CELLS)), min_size=3, unique=True),
    seed=st.integers(0, 99),
    batch_rows=st.sampled_from([20, 1000]),
)
def test_file_scores_equal_native_scores_on_pandas_frame(
    tmp_path_factory, fit, suffix, column_types, seed, batch_rows
):
    directory = tmp_path_factory.mktemp("rows")
    column_types = list(dict.fromkeys(["booleans", *column_types]))
    path, X, y = write_table(directory, column_types, seed, suffix)
    live_model, model_path, raw_scores = fit(X, y, directory / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored_table, "BATCH_CELLS", batch_rows * (len(column_types) + 1))
        for model in filter(None, (live_model, model_path)):
            assert_scores(model, path, y, raw_scores)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_batch_dtypes_equal_pandas_dtypes_of_full_file(tmp_path, monkeypatch, suffix):
    path, X, _ = write_table(tmp_path, list(CELLS), 0, suffix)
    monkeypatch.setattr(stored_table, "BATCH_CELLS", 20 * (len(CELLS) + 1))
    batches = [
        batch.X
        for batch in open_source(path, "y", schema=Schema((), is_foreign=True)).read_batches()
    ]
    assert len(batches) == 6
    for index, batch in enumerate(batches):
        expected = X[20 * index : 20 * index + 20].reset_index(drop=True)
        pd.testing.assert_frame_equal(batch, expected)
        pd.testing.assert_frame_equal(as_repr(batch), as_repr(expected))


@pytest.fixture
def flag_data():
    rng = np.random.default_rng(0)
    flag = rng.random(300) < 0.5
    return flag, rng.normal(size=300), (flag ^ (rng.random(300) < 0.15)) * 1


@requires_catboost
def test_catboost_parses_excel_booleans_like_pandas(tmp_path, flag_data):
    flag, noise, y = flag_data
    pd.DataFrame({"flag": flag, "x": noise, "y": y}).to_excel(tmp_path / "a.xlsx", index=False)
    X = pd.read_excel(tmp_path / "a.xlsx").drop(columns="y")
    model = catboost.CatBoostClassifier(**CATBOOST_PARAMS, cat_features=["flag"]).fit(X, y)
    assert_scores(model, tmp_path / "a.xlsx", y, model.predict(X, "RawFormulaVal"))


@requires_catboost
def test_catboost_rejects_na_string_absent_from_training(tmp_path, flag_data):
    flag, noise, y = flag_data
    frame = pd.DataFrame({"flag": np.where(flag, "NA", "EU"), "x": noise, "y": y})
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    X = pd.read_csv(path).drop(columns="y").fillna({"flag": "missing"})
    model = catboost.CatBoostClassifier(**CATBOOST_PARAMS, cat_features=["flag"]).fit(X, y)
    with pytest.raises(mb.InputError, match="no missing categories"):
        mb.margins(model, path, "y")


@pytest.mark.parametrize("dtype", ["M8[ns]", "m8[ns]"])
@requires_catboost
def test_catboost_reads_datetimes_as_nanoseconds(tmp_path, flag_data, dtype):
    _, noise, y = flag_data
    X = pd.DataFrame({"at": pd.Series(10**6 * y + np.arange(300)).astype(dtype), "x": noise})
    model = catboost.CatBoostClassifier(**CATBOOST_PARAMS).fit(X, y)
    model.save_model(str(tmp_path / "model.json"), format="json")
    for source in (model, tmp_path / "model.json"):
        assert mb.margins(source, X, y).error == 0
        with pytest.raises(mb.InputError, match="'at' holds dates"):
            mb.margins(source, X.assign(at=X["at"].dt.as_unit("us")), y)


def test_xgboost_rejects_datetime_column(flag_data, tmp_path):
    _, noise, y = flag_data
    X = pd.DataFrame({"at": 10**6 * y, "x": noise})
    xgb.XGBClassifier(n_estimators=2).fit(X, y).save_model(tmp_path / "model.json")
    with pytest.raises(mb.InputError, match="'at' holds dates"):
        mb.margins(tmp_path / "model.json", X.astype({"at": "M8[s]"}), y)


@pytest.mark.parametrize(
    ("header", "fit"),
    [*product(["a, b, y", "b, b,y", "a,a,y"], [fit_xgboost, fit_lightgbm]), (",a,y", fit_xgboost)],
)
def test_column_names_match_pandas(tmp_path, flag_data, header, fit):
    rows = (f"{x},{int(flag)},{label}" for flag, x, label in zip(*flag_data, strict=True))
    (path := tmp_path / "a.csv").write_text("\n".join([header, *rows]))
    frame = pd.read_csv(path)
    live_model, model_path, raw_scores = fit(frame.iloc[:, :2], flag_data[2], tmp_path / "model")
    assert_scores(live_model, path, flag_data[2], raw_scores)
    assert_scores(model_path, path, flag_data[2], raw_scores)


def test_lightgbm_from_binary_dataset_uses_frame_codes(tmp_path, flag_data):
    flag, noise, y = flag_data
    X = pd.DataFrame({"x": noise, "flag": pd.Categorical(np.where(flag, 10, 20))})
    lgb.Dataset(X, y, params={"verbose": -1}).save_binary(tmp_path / "rows.bin")
    rows = lgb.Dataset(tmp_path / "rows.bin")
    booster = lgb.train({"objective": "binary", "verbose": -1}, rows, 5)
    booster.save_model(model_path := tmp_path / "model.txt")
    raw_scores = booster.predict(X, raw_score=True)
    for model in (booster, model_path):
        np.testing.assert_allclose(mb.import_model(model).scores(X)[:, 0], raw_scores / 2)
    X.assign(y=y).to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(mb.InputError, match=r"'flag' lacks the codes.*categories="):
        mb.margins(model_path, path, "y")
    assert_scores(mb.load(model_path, categories={"flag": [10, 20]}), path, y, raw_scores)


@pytest.mark.parametrize(
    "labels", [pd.MultiIndex.from_tuples([("a", "x"), ("a", "flag")]), [10, 20], [0, 1], ["a", 1]]
)
def test_non_string_column_names_are_matched_by_name(tmp_path, flag_data, labels):
    flag, noise, y = flag_data
    X = pd.DataFrame(np.c_[noise, flag], columns=labels)
    live_model = xgb.XGBClassifier(n_estimators=5).fit(X, y)
    live_model.save_model(model_path := tmp_path / "model.json")
    raw_scores = live_model.predict(X, output_margin=True)
    for model in (live_model, model_path):
        actual = mb.import_model(model).scores(X.iloc[:, ::-1])
        np.testing.assert_allclose(actual[:, 0], raw_scores / 2, atol=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        xgb.XGBClassifier(n_estimators=3),
        lgb.LGBMClassifier(n_estimators=3, **LIGHTGBM_PARAMS),
        pytest.param(catboost.CatBoostClassifier(**CATBOOST_PARAMS), marks=requires_catboost),
        RandomForestClassifier(3),
    ],
)
def test_verifier_detects_incorrect_frame_conversion(monkeypatch, flag_data, model):
    flag, noise, y = flag_data
    X = pd.DataFrame({"x": noise, "flag": flag})
    model.fit(X, y)
    monkeypatch.setattr(columns, "_from_pandas", lambda values, _: 1 - values.to_numpy())
    with pytest.raises(mb.InputError, match="does not reproduce"):
        mb.margins(model, X, y)


@pytest.mark.parametrize("first_code", [10**18, -(2**63), 2**63 - 3, 2**64 - 3])
@pytest.mark.parametrize("fit", [fit_pipeline, pytest.param(fit_catboost, marks=requires_catboost)])
def test_large_integer_codes_keep_full_precision(fit, first_code, flag_data, tmp_path):
    flag, _, y = flag_data
    rows = (f"{first_code + int(offset)},{label}" for offset, label in zip(flag, y, strict=True))
    (path := tmp_path / "a.csv").write_text("\n".join(["code,y", *rows]))
    live_model, _, raw_scores = fit(pd.read_csv(path)[["code"]], y, tmp_path / "model")
    assert_scores(live_model, path, y, raw_scores)
