"""Input conversion for a model's native library, and verification against its scores."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from marginboost.ensemble.leaves import as_outputs
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.protocol import Model
from marginboost.importers.parsing import validate_n_features
from marginboost.sources.columns import as_array, is_pandas
from marginboost.sources.matrix import Matrix
from marginboost.sources.schema import Feature, Schema
from marginboost.sources.table import as_table, is_sparse, take_rows
from marginboost.utils.arrays import Floats
from marginboost.utils.errors import InputError

FLOAT32_PRECISION = float(np.finfo(np.float32).eps)
FLOAT64_PRECISION = 1e-12

InputConverter = Callable[[Any, Schema], Any]


@dataclass(frozen=True)
class Verifier:
    """A `LiveModel.verify` that raises `InputError` if imported and native scores differ.

    Attributes
    ----------
    native : callable
        Returns the library's scores for `X`. `factor` converts them to the textbook scale.
    converters : sequence of callable
        Conversions of `X` to the library's input. The first matches a direct call by the user, so
        it also verifies the parsing of `X`. The others are fallbacks if the library rejects it.
    precision : float
        The relative error of one addition in the library.
    """

    native: Callable[[Any], Any]
    converters: Sequence[InputConverter]
    factor: float = 1.0
    precision: float = FLOAT64_PRECISION

    def __call__(self, model: Model, X: Any) -> None:
        actual = model.scores(model.prepare_rows(X))  # The caller reports unseen categories.
        expected = self.factor * self._compute_native_scores(model, X).reshape(len(actual), -1)
        magnitude = np.abs(expected).max()
        if isinstance(model, Ensemble):
            magnitude = magnitude * model.leaves.n_trees + 16 * model.total_weight[-1]
        else:
            magnitude = 1000 * (1 + magnitude)
        expected = as_outputs(expected)
        has_same_shape = actual.shape == expected.shape
        error = np.abs(actual - expected).max(axis=1) if has_same_shape else np.array([np.inf])
        is_close = error <= self.precision * magnitude
        if not is_close.all():
            raise InputError(
                f"The imported {model.info.kind} does not reproduce the model's own score: "
                f"{np.count_nonzero(~is_close)} of {len(error)} checked rows differ, by up to "
                f"{error.max():.3g}. The model has changed since it was imported, or it uses a "
                "scoring rule that marginboost does not support. Trace its scores as StagedScores."
            )

    def _compute_native_scores(self, model: Model, X: Any) -> Floats:
        """Return the library's scores, trying each converter until its input is accepted."""
        assert model.schema is not None
        schema = model.live.resolve_schema(as_table(X), model.schema)
        with np.errstate(over="ignore", invalid="ignore"):  # scikit-learn sums X to find NaN.
            for convert in self.converters[:-1]:
                with suppress(InputError), wrap_library_errors(model.info.kind):
                    return np.asarray(self.native(convert(X, schema)), np.float64)
            with wrap_library_errors(model.info.kind):
                return np.asarray(self.native(self.converters[-1](X, schema)), np.float64)


@contextmanager
def wrap_library_errors(caller: str) -> Iterator[None]:
    """Convert an exception from a library call to `InputError`. Its type varies by library."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        raise InputError(f"{caller} cannot read X: {error}") from error


def save_to_bytes(save: Callable[[str], object]) -> bytes:
    """Call `save` with a temporary path and return the bytes that it writes."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "model")
        save(str(path))
        return path.read_bytes()


def as_matrix(X: Any, schema: Schema) -> Any:
    """Return the columns of `schema` as a dense or CSR matrix, with categories as codes."""
    table = as_table(X)
    indices = schema.locate_features(table)
    has_categories = any(
        schema.features[index].levels is not None for index in schema.converted_indices
    )
    if table.is_sparse:
        from scipy.sparse import csr_matrix

        return csr_matrix(table.data)  # Not every library accepts SciPy's sparse arrays.
    if table.is_matrix and not has_categories:
        return table.data if table.is_bare_matrix else table.data[:, indices]
    # Rewrites emulate the library's preprocessing, so they must not be applied to its input.
    return Matrix(table, schema.without_rewrites()).read_block(slice(0, table.n_rows)).T


def as_float64(X: Any, schema: Schema) -> Any:
    return as_matrix(X, schema).astype(np.float64)


def as_categorical_frame(X: Any, schema: Schema) -> Any:
    """Return `as_frame(X, schema)` with the category dtypes that XGBoost and LightGBM require."""
    table = as_table(X)
    if table.is_sparse or table.is_bare_matrix:
        return X
    frame = as_pandas_frame(X, schema)
    cat_indices = [
        index for index in schema.converted_indices if schema.features[index].levels is not None
    ]
    if not cat_indices:
        return frame
    return frame.astype(dict.fromkeys(frame.columns[cat_indices], "category"))


def as_frame(X: Any, schema: Schema | None) -> Any:
    """Return `X` with unchanged values, for a library that parses data frames itself.

    With `schema`, the result has the model's columns in order, named only if `schema` has names.
    """
    if hasattr(X, "to_batches"):  # Arrow, the format of batches from files.
        X = X.to_pandas(date_as_object=False)
        # Arrow's category codes vary from batch to batch, so only the values are kept.
        X = X.astype(dict.fromkeys(X.select_dtypes("category"), object))
    if schema is None or is_sparse(X):
        return X
    table = as_table(X)
    indices = schema.locate_features(table).tolist()
    if is_pandas(X, "DataFrame"):
        names = range(len(indices)) if schema.names is None else list(schema.names)
        return X.iloc[:, indices].set_axis(names, axis=1)
    if table.names is not None:
        selection = take_rows(X, slice(None)).select([table.names[index] for index in indices])
        return selection if schema.names else as_array(selection)
    if schema.names is not None:
        import pandas as pd

        return pd.DataFrame(table.data, columns=list(schema.names), copy=False)
    return table.data


def as_pandas_frame(X: Any, schema: Schema) -> Any:
    """Return `as_frame(X, schema)`, converting a Polars frame to pandas."""
    return as_frame(X.to_arrow() if hasattr(X, "to_arrow") else X, schema)


def read_fitted_schema(estimator: Any) -> Schema:
    """Return the schema of a fitted scikit-learn estimator, with every feature numeric."""
    names = getattr(estimator, "feature_names_in_", None)
    features = (Feature(),) * validate_n_features(estimator.n_features_in_)
    return Schema(features, None if names is None else tuple(map(str, names)), is_foreign=True)
