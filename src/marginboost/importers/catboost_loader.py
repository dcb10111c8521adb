"""Loading of a CatBoost file, after validation in a subprocess.

CatBoost does not validate its files, and a corrupt one can crash it. So a subprocess converts the
file to JSON, from which CatBoost rebuilds its category tables, and predicts with the result.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from marginboost.utils.errors import InputError

_BASE_TIMEOUT_SECONDS = 60
_BYTES_PER_EXTRA_SECOND = 1 << 18
_PROBES = [sign * 2**power for power in range(32) for sign in (1, -1)]  # Feature values.


def load_validated(content: bytes, file_format: str) -> Any:
    """Return the CatBoost model in `content`, after a subprocess has loaded it and predicted."""
    if find_spec("catboost") is None:
        raise InputError(
            "This CatBoost file needs the catboost package: pip install catboost. Without it, "
            "only JSON files of models with numeric features open."
        )
    timeout = _BASE_TIMEOUT_SECONDS + len(content) / _BYTES_PER_EXTRA_SECOND
    with TemporaryDirectory() as directory:
        path = Path(directory, "input")
        json_path = Path(directory, "model.json")
        path.write_bytes(content)
        # -P keeps the working directory off the child's import path.
        command = [sys.executable, "-P", "-m", __name__, str(path), file_format, str(json_path)]
        try:
            subprocess.run(command, capture_output=True, check=True, timeout=timeout)
        except subprocess.SubprocessError as error:
            stderr = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
            reason = stderr.rpartition("\n")[2] or "it crashed or timed out"
            raise InputError(
                f"The model is malformed: CatBoost cannot use the file ({reason!r:.200})."
            ) from error
        if json_path.exists():
            return _load_model(json_path, "json")
        return _load_model(path, file_format)


def _load_model(path: Path | str, file_format: str) -> Any:
    from catboost import CatBoost

    return CatBoost().load_model(str(path), format=file_format)


def _convert_and_predict(path: str, file_format: str, json_path: str) -> None:
    """Convert the file to `json_path` and make every call that importing and tracing will make."""
    model = _load_model(path, file_format)
    if model.get_embedding_feature_indices():  # The embedding dimension is unknown.
        return
    if not model.get_text_feature_indices():  # JSON cannot store text features.
        model.save_model(json_path, format="json")
        model = _load_model(json_path, "json")
    text_columns = {*model.get_cat_feature_indices(), *model.get_text_feature_indices()}
    columns = range(len(model.feature_names_))
    rows = [[str(probe) if i in text_columns else probe for i in columns] for probe in _PROBES]
    dict(model.get_metadata())
    model.get_tree_leaf_counts()
    model.get_leaf_values()
    model.calc_leaf_indexes(rows)
    model.predict(rows, prediction_type="RawFormulaVal")


if __name__ == "__main__":
    _convert_and_predict(*sys.argv[1:])
