"""Model files: format detection by content, and loading of native and skops files."""

import io
import json
import os
import pickle
import re
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, Literal

from marginboost.ensemble.forest import make_model_error
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.protocol import Model
from marginboost.importers import catboost, lightgbm, xgboost
from marginboost.importers.calibrators import FoldCalibrator
from marginboost.importers.catboost_loader import load_validated
from marginboost.importers.containers import (
    MLFLOW_MANIFEST,
    iter_limited_blocks,
    locate_model_file,
    read_mlflow_filename,
    unpack_tar,
)
from marginboost.importers.import_options import Options
from marginboost.importers.parsing import wrap_parse_errors
from marginboost.importers.stored_boosters import SKOPS_SCHEMA, STORED_TYPES, replace_boosters
from marginboost.importers.ubjson import parse_ubjson
from marginboost.utils.errors import InputError, Parameter, format_values, prefix_errors_with_file
from marginboost.utils.files import (
    DECOMPRESSION_ERRORS,
    detect_compression,
    list_archive_members,
    open_decompressed,
    register_input,
)

Format = Literal["marginboost", "skops", "json", "ubj", "lightgbm", "cbm", "pickle", "tar"]

_SIGNATURES: dict[Format, bytes] = {
    "tar": rb"(?s).{257}ustar[\0 ]",  # First, since it starts with any member's name.
    "json": rb'(\xef\xbb\xbf)?\s*\{\s*"',
    "ubj": rb"\{[LlIUi]",
    "lightgbm": rb"(\xef\xbb\xbf)?tree\r?\n",
    "cbm": rb"CBM1",
    # Protocols 2 to 5; 0 and 1; then the compressors that only joblib uses: zlib, lzma and lz4.
    "pickle": rb'\x80[\x02-\x05]|c[\w.]+\n|x[\x01^\x9c\xda]|]\0\0|\x04"M\x18',
}
_ZIP_MEMBERS: dict[Format, str] = {"marginboost": "marginboost.json", "skops": SKOPS_SCHEMA}
# For each unsupported format: its signature, and the advice in the error message.
_UNSUPPORTED_FORMATS = {
    "a Git LFS pointer": (
        rb"version https://git-lfs\.github\.com/spec/",
        "Run git lfs pull in its repository to download the model.",
    ),
    "in R's .rds or .RData format": (
        rb"(RD[XA][23]\n)?(X\n\0\0\0[\x02\x03]|A\n[23]\n)",
        "Read it in R with readRDS or load, and save the model with "
        'xgboost::xgb.save(model, "model.json") or lightgbm::lgb.save(model, "model.txt").',
    ),
    "in XGBoost's old binary format": (
        rb"(?s).*(gbtree|gblinear|dart)|binf",
        "Open it with XGBoost 3.0 or earlier, and save it as JSON.",
    ),
    "in ONNX": (rb"\x08[\x03-\x20]\x12", "Pass the model that it was converted from."),
    "in PMML": (rb"(?s).*<PMML", "Pass the model that it was converted from."),
    "in XGBoost's text dump format": (rb"booster\[0\]|\[\s*\{\s*\"nodeid", "Use save_model."),
}
_SIGNATURE_BYTES = 264
# Earlier releases of scikit-learn calibrate `decision_function`, or probabilities without a logit.
_MIN_CALIBRATOR_VERSION = (1, 10)
_SKOPS_ADVICE = (
    "If you trust it, pass the model that "
    "skops.io.load(path, trusted=skops.io.get_untrusted_types(file=path)) returns."
)

# scikit-learn does not bounds-check these types' indices, so only the importers may read them.
_SKLEARN_TREE_TYPES = {
    "sklearn.tree._tree.Tree",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
}
# In addition to skops's defaults. Loading any of these only sets attributes.
_TRUSTED_TYPES = {
    *_SKLEARN_TREE_TYPES,
    *STORED_TYPES,
    "lightgbm.sklearn.LGBMClassifier",
    "xgboost.sklearn.XGBClassifier",
    "xgboost.sklearn.XGBRFClassifier",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.calibration._TemperatureScaling",
    "builtins.frozenset",
    "functools.partial",
    "numpy.dtype",
    "sklearn.utils.validation.check_array",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.metrics._scorer._Scorer",
    "sklearn.metrics._classification.accuracy_score",
    "sklearn.metrics._classification.balanced_accuracy_score",
    "sklearn.metrics._classification.f1_score",
    "sklearn.metrics._classification.log_loss",
    "sklearn.metrics._ranking.average_precision_score",
    "sklearn.metrics._ranking.roc_auc_score",
    "sklearn.model_selection._split.KFold",
    "sklearn.model_selection._split.StratifiedKFold",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.compose._column_transformer._RemainderColsList",
    "sklearn.metrics._scorer._CurveScorer",
    "collections.OrderedDict",
    "marginboost.boosting.estimator.AdaBoostClassifier",
    "marginboost.boosting.foreign.Raters",
    "marginboost.boosting.foreign.Voters",
    "marginboost.boosting.loop.Fit",
    "marginboost.ensemble.forest.Forest",
    "marginboost.ensemble.info.LiveModel",
    "marginboost.ensemble.info.ModelInfo",
    "marginboost.ensemble.leaves.Leaves",
    "marginboost.ensemble.model.Ensemble",
    "marginboost.ensemble.staged.StagedScores",
    "marginboost.sources.schema.Feature",
    "marginboost.sources.schema.Schema",
    "marginboost.sources.schema.Spelling",
    "imblearn.ensemble._bagging.BalancedBaggingClassifier",
    "imblearn.ensemble._forest.BalancedRandomForestClassifier",
    "imblearn.ensemble._weight_boosting.RUSBoostClassifier",
    "imblearn.over_sampling._random_over_sampler.RandomOverSampler",
    "imblearn.pipeline.Pipeline",
    "imblearn.under_sampling._prototype_selection._random_under_sampler.RandomUnderSampler",
}


@dataclass(frozen=True)
class ModelFile:
    """A file of a known format. `name` is for messages, since `path` may be a temporary copy."""

    path: Path
    format: Format
    name: str

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], name: str | None = None) -> ModelFile:
        """Detect the format of the file at `path`, or of the model in an MLflow directory."""
        given_path = Path(path).expanduser()
        with _wrap_read_errors(path):
            file = locate_model_file(given_path)
        name = name or str(path if file == given_path else file)
        if file.exists() and not file.is_file():
            raise InputError(f"Cannot read the model {name!r}: it is not a regular file.")
        file_format = _detect_format(file, name)
        if file_format is None:
            raise InputError(
                f"{name!r} is not a model file of marginboost, XGBoost (JSON or UBJ), "
                "LightGBM (text), CatBoost (cbm or JSON) or skops."
            )
        return cls(file, file_format, name)

    def read_bytes(self) -> bytes:
        with _wrap_read_errors(self.name):
            if not detect_compression(self.path):
                return self.path.read_bytes()
            with open_decompressed(self.path) as stream:
                return b"".join(iter_limited_blocks(stream, self.name))


@contextmanager
def open_model_file(path: str | os.PathLike[str]) -> Iterator[ModelFile]:
    """Yield the model file at `path`. For a tar archive, it is a temporary copy of a member."""
    file = ModelFile.from_path(path)
    if file.format != "tar":
        yield file
        return
    with TemporaryDirectory() as directory:
        with _wrap_read_errors(file.name), _open_file(file.path) as stream:
            members = unpack_tar(stream, Path(directory), file.name)
        yield _select_member(members, file.name)


def _detect_format(file: Path, name: str) -> Format | None:
    """Return the format of `file`, or None if it is unknown. Reject a known unsupported one."""
    with _wrap_read_errors(name):
        entry_names = list_archive_members(file)
        register_input(file, is_mboost_file=_ZIP_MEMBERS["marginboost"] in entry_names)
        for file_format, entry_name in _ZIP_MEMBERS.items():
            if entry_name in entry_names:
                return file_format
        with prefix_errors_with_file(name), _open_file(file) as stream:
            header = stream.read(_SIGNATURE_BYTES)
    for file_format, signature in _SIGNATURES.items():
        if re.match(signature, header):
            return file_format
    for label, (signature, advice) in _UNSUPPORTED_FORMATS.items():
        if re.match(signature, header):
            raise _UnsupportedFormatError(f"{name!r} is {label}, which is unsupported. {advice}")
    return None


def _select_member(members: dict[PurePosixPath, Path], archive_name: str) -> ModelFile:
    """Return the only model in an archive: the one that an MLflow manifest names, if it has one."""
    names = [
        name.parent / read_mlflow_filename(path, f"{archive_name}/{name.parent}")
        for name, path in members.items()
        if name.name == MLFLOW_MANIFEST
    ]
    models: dict[str, ModelFile] = {}
    errors = []
    for name in filter(members.__contains__, names or members):
        try:
            file = ModelFile.from_path(members[name], f"{archive_name}/{name}")
        except _UnsupportedFormatError as error:
            errors.append(error)
        except InputError:  # Code, requirements and data accompany the model.
            continue
        else:
            if _is_model(file):
                models[str(name)] = file
    if len(models) == 1:
        return models.popitem()[1]
    if models:
        raise InputError(
            f"{archive_name!r} holds several model files: {format_values(models)}. Unpack it, and "
            "pass the classifier's file."
        )
    if errors:
        raise errors[0]
    listing = format_values(map(str, members)) or "none"
    raise InputError(f"{archive_name!r} holds no model file. Its files are: {listing}.")


def _is_model(file: ModelFile) -> bool:
    """Return False for a file that only shares a model's signature, such as JSON settings."""
    if file.format == "json":
        return bool(re.search(rb'"(learner|features_info)"\s*:\s*\{', file.read_bytes()))
    if file.format == "pickle":  # A line such as "catboost" also starts a protocol 0 pickle.
        content = file.read_bytes()
        return not content.isascii() or content.endswith(pickle.STOP)
    return file.format != "tar"


class _UnsupportedFormatError(InputError):
    """A file is in one of `_UNSUPPORTED_FORMATS`."""


@contextmanager
def report_version_mismatch(file: ModelFile) -> Iterator[None]:
    """Name in an `InputError` the scikit-learn version of `file`, if another is installed."""
    try:
        yield
    except InputError as error:
        version, local_version = _read_sklearn_version(file), metadata.version("scikit-learn")
        if version in (None, local_version):
            raise
        raise InputError(
            *error.args,
            f" It was saved with scikit-learn {version}, and this is {local_version}. "
            "Install that version, or refit the model.",
        ) from None


def check_calibrator_version(file: ModelFile, model: Model) -> Model:
    """Return `model`, unless its calibrator was fitted to an input that it no longer gets."""
    version = _read_sklearn_version(file) if model.info.calibrator else None
    if version and tuple(map(int, version.split(".")[:2])) < _MIN_CALIBRATOR_VERSION:
        raise InputError(
            f"The calibrator in {file.name!r} was saved with scikit-learn {version}. Later "
            "releases give a calibrator another input, so its probabilities would be wrong. Fit "
            "the calibrator again with the installed release, or pass the booster inside it."
        )
    return model


def _read_sklearn_version(file: ModelFile) -> str | None:
    content = b""
    with suppress(InputError, *DECOMPRESSION_ERRORS, KeyError, NotImplementedError):
        if file.format == "skops":
            content = zipfile.Path(file.path, SKOPS_SCHEMA).read_bytes()
        else:
            content = file.read_bytes()
    match = re.search(rb"(?s)_sklearn_version.{0,200}?(\d+\.\d+\.\d+)", content)
    return None if match is None else match[1].decode()


def read_mboost(file: ModelFile) -> Ensemble:
    from marginboost.ensemble.storage import read_model

    return read_model(file.path)[0]


@wrap_parse_errors("a model file")
def read_native(file: ModelFile, options: Options) -> Model:
    """Import a file saved by XGBoost, LightGBM or CatBoost."""
    if file.format == "pickle":
        raise InputError(
            f"{file.name!r} looks like a pickle or joblib file. Opening one runs any code "
            "that its author put in it. If you trust it, use ",
            Parameter("allow_pickle", True, owner="load"),
            ". Safer: save it with save_model or skops.",
        )
    if file.format == "cbm":
        return catboost.from_model(load_validated(file.read_bytes(), "cbm"), options)
    if file.format == "ubj":
        return xgboost.from_document(parse_ubjson(file.read_bytes()), options)
    text = io.TextIOWrapper(io.BytesIO(file.read_bytes()), "utf-8-sig").read()
    if file.format == "lightgbm":
        return lightgbm.from_text(text, options)
    document = json.loads(text)
    if "learner" in document:
        return xgboost.from_document(document, options)
    if "features_info" not in document:
        raise InputError(
            f"{file.name!r} is JSON, but not a model as XGBoost's or CatBoost's save_model "
            "writes it. The output of dump_model lacks part of the model."
        )
    if catboost.needs_library(document):
        return catboost.from_model(load_validated(file.read_bytes(), "json"), options)
    return catboost.from_document(document, options)


def _open_file(path: Path) -> Any:
    return open_decompressed(path) if detect_compression(path) else path.open("rb")


@contextmanager
def _wrap_read_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (*DECOMPRESSION_ERRORS, NotImplementedError, UnicodeError, tarfile.TarError) as error:
        reason = getattr(error, "strerror", None) or f"it is cut off or damaged ({error})"
        raise InputError(f"Cannot read the model {str(path)!r}: {reason}.") from None


def read_skops(file: ModelFile) -> Any:
    """Load the estimator in `file`. Its trees are not validated, so it must not predict."""
    if find_spec("skops") is None:
        raise InputError("This file needs the skops package: pip install 'marginboost[skops]'.")
    from skops.io import get_untrusted_types, loads

    try:
        data = replace_boosters(file.path.read_bytes(), file.name)
        types = get_untrusted_types(data=data)
        if set(types) <= _TRUSTED_TYPES:
            return loads(data, trusted=types)
    except InputError:
        raise
    except ModuleNotFoundError as error:
        raise InputError(f"{file.name!r} needs the package {error.name}. Install it.") from error
    except Exception as error:  # Each layer of the format raises different exception types.
        reason = f"{type(error).__name__}: {error!s:.200}"
        raise make_model_error(f"skops cannot read it ({reason})") from error
    untrusted_types = format_values(sorted(set(types) - _TRUSTED_TYPES))
    raise InputError(
        f"Untrusted types in the skops file {file.name!r}: {untrusted_types}. {_SKOPS_ADVICE}"
    )


def remove_native_trees(model: Model) -> Model:
    """Return a copy of `model` that never makes scikit-learn traverse a tree from the file."""
    live = model.live.without_verification()
    if isinstance(calibrator := live.calibrator, FoldCalibrator):
        folds = [replace(fold, model=remove_native_trees(fold.model)) for fold in calibrator.folds]
        live = replace(live, calibrator=replace(calibrator, folds=tuple(folds)))
    model = model.copy_with(live=live)
    if isinstance(model, Ensemble):  # Loading bypasses `__post_init__`, so run it now.
        trees = model.trees if model.forest is None else replace(model.forest)
        model = replace(model, trees=trees, leaves=replace(model.leaves))
    _TreeDetector(io.BytesIO()).dump(model)
    return model


class _TreeDetector(pickle.Pickler):
    """A pickler that traverses an object graph and raises `InputError` at a scikit-learn tree."""

    def reducer_override(self, item: Any) -> Any:
        """Raise `InputError` if `item` is a scikit-learn tree; otherwise pickle it normally."""
        if f"{type(item).__module__}.{type(item).__name__}" in _SKLEARN_TREE_TYPES:
            raise InputError(
                "The skops file has trees inside a pipeline step or a nested model, where they "
                f"cannot be checked. {_SKOPS_ADVICE}"
            )
        return NotImplemented
