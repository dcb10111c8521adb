"""The `.mboost` file: a zip archive of one JSON header and plain NumPy arrays. It holds no code."""

import io
import json
import os
import zipfile
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np

from marginboost.ensemble.class_weights import parse_class_weights, to_class_weights
from marginboost.ensemble.forest import LEAF, NUMERIC, STATISTICS, Forest, make_model_error
from marginboost.ensemble.info import ModelInfo, is_discrete_adaboost
from marginboost.ensemble.leaves import Leaves
from marginboost.ensemble.model import Ensemble
from marginboost.sources.files.file_options import DECIMAL_SEPARATORS, THOUSANDS_SEPARATORS
from marginboost.sources.schema import Feature, Schema, Spelling
from marginboost.utils.arrays import Array
from marginboost.utils.errors import InputError
from marginboost.utils.files import register_input, write_atomically

FORMAT_VERSION = 3
HEADER = "marginboost.json"

_TEMPERATURE_RANGE = (1e-9, 1e9)  # 1,000 times wider, at each end, than a fit can produce.
_MAX_TOTAL_WEIGHT = 1e200  # Keeps a score divided by any temperature finite.
_COVER_TOLERANCE = 1e-6  # Relative to the parent's cover.


def write_model(model: Ensemble, record: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Save a model fitted by marginboost, with `record`, the JSON-serializable fit metadata."""
    model.info.require_uncalibrated("Saving a .mboost file")
    assert model.forest is not None
    assert model.schema is not None
    header = {
        "version": FORMAT_VERSION,
        "kind": model.info.kind,
        "is_log_odds": model.info.is_log_odds,
        "is_voting": model.info.is_voting,
        "temperature": model.info.temperature,
        "cutoff": model.info.cutoff,
        "class_weights": model.info.class_weights,
        "early_stopping_round": model.info.early_stopping_round,
        "classes": model.classes,
        "names": model.schema.names,
        "features": [
            {"levels": item.levels, "is_time": item.is_time, "date_format": item.date_format}
            for item in model.schema.features
        ],
        "spelling": asdict(model.schema.spelling),
        "fit": record,
    }
    text = json.dumps(header, default=lambda value: np.asarray(value).tolist(), indent=1)
    groups = {"forest": model.forest.to_arrays(), "leaves": model.leaves.to_arrays()}
    with (
        write_atomically(path, allow_model_overwrite=True) as stream,
        zipfile.ZipFile(stream, "w") as archive,
    ):
        # A ZipInfo has a fixed date, so the same model always gives the same bytes.
        archive.writestr(zipfile.ZipInfo(HEADER), text)
        for group, arrays in groups.items():
            for name, array in arrays.items():
                buffer = io.BytesIO()
                np.save(buffer, array, allow_pickle=False)
                archive.writestr(zipfile.ZipInfo(f"{group}/{name}.npy"), buffer.getvalue())


def read_model(path: str | os.PathLike[str]) -> tuple[Ensemble, dict[str, Any]]:
    """Load a model and its fit metadata. Every index is validated before any kernel uses it."""
    with Path(path).expanduser().open("rb") as stream:
        register_input(path, is_mboost_file=True)
        try:
            with zipfile.ZipFile(stream) as archive:
                return _read_archive(archive)
        except InputError:
            raise
        except Exception as error:  # A corrupt file can raise almost any exception type.
            raise make_model_error(f"{str(path)!r} is cut off or damaged ({error})") from None


def _read_archive(archive: zipfile.ZipFile) -> tuple[Ensemble, dict[str, Any]]:
    """Return the validated model and the header's `fit` section, without unpickling."""
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
        raise make_model_error("its members are compressed")  # Guards against decompression bombs.
    header = json.loads(archive.read(HEADER))
    if header["version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"The file has format version {header['version']!r}, and this release reads "
            f"up to {FORMAT_VERSION}. Upgrade marginboost."
        )

    def read_arrays(group: str, cls: type[Forest | Leaves]) -> dict[str, Array]:
        entry_names = {item.name: f"{group}/{item.name}.npy" for item in fields(cls)}
        return {
            name: np.load(io.BytesIO(archive.read(entry)), allow_pickle=False)
            for name, entry in entry_names.items()
            if name not in STATISTICS or entry in archive.namelist()
        }

    forest_arrays, leaf_arrays = read_arrays("forest", Forest), read_arrays("leaves", Leaves)
    forest, leaves = Forest(**forest_arrays), Leaves(**leaf_arrays)
    _check_conversion(forest_arrays, forest.to_arrays())
    _check_conversion(leaf_arrays, leaves.to_arrays())
    schema = _read_schema(header)
    classes = _read_unique_values(header["classes"])
    model = Ensemble(forest, leaves, classes, schema, _read_info(header))
    _check_categories(forest, schema)
    _check_covers(forest)
    _check_outputs(model)
    return model, dict(header["fit"])


def _check_conversion(stored_arrays: dict[str, Array], converted: dict[str, Array]) -> None:
    """Raise if a dtype conversion changed an array's values, as integer overflow does."""
    for name, array in stored_arrays.items():
        is_numeric = array.dtype.kind in "biuf"
        if not is_numeric or not np.array_equal(array, converted[name], equal_nan=True):
            raise make_model_error(f"its array {name!r} does not fit dtype {converted[name].dtype}")


def _check_categories(forest: Forest, schema: Schema) -> None:
    """Require each split's type and category codes to match its feature in `schema`."""
    is_split = forest.feature != LEAF
    is_category = np.array([feature.levels is not None for feature in schema.features])
    if (is_category[forest.feature] != (forest.category_set != NUMERIC))[is_split].any():
        raise make_model_error("a split and its feature disagree on whether it is categorical")
    # Sets are in ascending order, so the last code is the maximum.
    nodes = np.flatnonzero(is_split & (forest.category_set != NUMERIC))
    start, stop = (forest.set_start[forest.category_set[nodes] + end] for end in (0, 1))
    n_categories = np.array([len(feature.levels or ()) for feature in schema.features])
    is_nonempty = stop > start
    max_codes = forest.set_members[stop[is_nonempty] - 1]
    if (max_codes >= n_categories[forest.feature[nodes[is_nonempty]]]).any():
        raise make_model_error("a category code exceeds its feature's number of categories")


def _check_covers(forest: Forest) -> None:
    """Require covers, if present, to be 1 at each root and the sum of the children's."""
    if forest.cover is None:
        return
    splits = np.flatnonzero(forest.feature != LEAF)
    left = forest.compute_left_children()[splits]
    child_sums = forest.cover[left] + forest.cover[left + 1]
    is_additive = np.allclose(child_sums, forest.cover[splits], rtol=_COVER_TOLERANCE, atol=1e-300)
    if not is_additive or not np.allclose(forest.cover[forest.tree_start[:-1]], 1):
        raise make_model_error("a cover is not the sum of its children's, or a root's is not 1")


def _check_outputs(model: Ensemble) -> None:
    """Validate the labels, total weight, early stopping round and cutoff of a loaded model."""
    classes, leaves, info = model.classes, model.leaves, model.info
    if len({isinstance(label, str) for label in classes}) > 1:
        raise make_model_error("its labels mix text and numbers")
    if len(classes) == 1 and max(leaves.value.max(), leaves.intercept.max()) > 0:
        raise make_model_error("it has one label, but scores for a second class")
    with np.errstate(over="ignore", invalid="ignore"):
        if not model.total_weight[-1] < _MAX_TOTAL_WEIGHT:
            raise make_model_error(f"its total weight exceeds {_MAX_TOTAL_WEIGHT:g}")
    best_round = info.early_stopping_round
    if best_round is not None and not 0 <= best_round <= model.n_rounds:
        raise make_model_error(f"early_stopping_round={best_round} is out of range")
    supports_cutoff = len(classes) == 2 and info.is_log_odds
    if info.cutoff is not None and not (0 < info.cutoff < 1 and supports_cutoff):
        raise make_model_error(f"cutoff={info.cutoff} is not a probability of one of two classes")


def _read_info(header: dict[str, Any]) -> ModelInfo:
    """Parse the `ModelInfo`. Format 1 lacks `is_voting` and `class_weights`; both are inferred."""
    kind = str(header["kind"])
    best_round = header["early_stopping_round"]
    if header["version"] == 1:
        class_weight = header["fit"]["parameters"].get("class_weight")
        class_weight = dict(class_weight) if isinstance(class_weight, list) else class_weight
        weights = parse_class_weights(class_weight, header["classes"])
    elif header["class_weights"] == "balanced":  # A format 1 model that was saved again.
        weights = "balanced"
    else:
        weights = to_class_weights(header["class_weights"] or ())
    if isinstance(weights, tuple) and len(weights) != len(header["classes"]):
        raise make_model_error("its class weights and its classes differ in number")
    temperature = float(header.get("temperature", 1.0))
    low, high = _TEMPERATURE_RANGE
    if not low <= temperature <= high:
        raise make_model_error(f"temperature={temperature:g} is not from {low:g} to {high:g}")
    cutoff = header.get("cutoff")  # From format 3.
    return ModelInfo(
        kind,
        bool(header["is_log_odds"]),
        early_stopping_round=best_round and int(best_round),
        is_voting=bool(header.get("is_voting", is_discrete_adaboost(kind))),
        cutoff=None if cutoff is None else float(cutoff),
        temperature=temperature,
        class_weights=weights,
    )


def _read_schema(header: dict[str, Any]) -> Schema:
    """Parse the `Schema`. Format 1 has no `date_format` and no `spelling`."""
    features = tuple(
        Feature(
            _read_unique_values(feature["levels"]),
            is_time=feature["is_time"],
            date_format=feature.get("date_format") and str(feature["date_format"]),
        )
        for feature in header["features"]
    )
    spelling_fields = header.get("spelling", asdict(Spelling()))
    decimal = spelling_fields["decimal"]
    thousands = spelling_fields["thousands"]
    if decimal not in (None, *DECIMAL_SEPARATORS) or thousands not in (None, *THOUSANDS_SEPARATORS):
        raise make_model_error(f"{decimal=} or {thousands=} is not a valid separator")
    spelling = Spelling(tuple(map(str, spelling_fields["missing"])), decimal, thousands)
    names = _read_unique_values(header["names"])
    are_strings = all(isinstance(name, str) for name in names or ())
    if names is not None and not (are_strings and len(names) == len(features)):
        raise make_model_error("its feature names are not one string per feature")
    if not features or any(feature.is_time not in (None, False, True) for feature in features):
        raise make_model_error("it has no features, or an invalid is_time")
    return Schema(features, names).with_spelling(spelling)


def _read_unique_values(values: Any) -> Any:
    """Return a JSON list of distinct strings or numbers as a tuple, passing None through."""
    if values is None:
        return None
    is_valid = isinstance(values, list) and all(
        isinstance(item, str | int | float) and item == item for item in values
    )
    if not is_valid:
        raise make_model_error("a label, name or category is not a string or a number")
    if len(set(values)) < len(values):
        raise make_model_error("a label, name or category is duplicated")
    return tuple(values)
