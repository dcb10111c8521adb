"""Replacements for the XGBoost and LightGBM boosters in a skops file.

Restoring a real booster passes the file's bytes to a native parser, which a damaged model can
crash. A replacement only keeps the state, and marginboost's own parsers read it.
"""

import io
import json
import zipfile
from typing import Any

from marginboost.importers.containers import check_unpacked_size

SKOPS_SCHEMA = "schema.json"


class StoredBooster:
    """The pickled attributes of a booster, as `state`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.state = state


class StoredXGBoostBooster(StoredBooster):
    pass


class StoredLightGBMBooster(StoredBooster):
    pass


_REPLACEMENTS = {
    "xgboost.core.Booster": StoredXGBoostBooster,
    "lightgbm.basic.Booster": StoredLightGBMBooster,
}
STORED_TYPES = {f"{__name__}.{cls.__name__}" for cls in _REPLACEMENTS.values()}


def replace_boosters(content: bytes, file_name: str) -> bytes:
    """Return the skops file `content`, with the type of each booster replaced."""
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(output, "w") as target:
        check_unpacked_size(sum(entry.file_size for entry in source.infolist()), file_name)
        for name in source.namelist():
            data = source.read(name)
            if name == SKOPS_SCHEMA:
                data = json.dumps(json.loads(data, object_hook=_replace_type)).encode()
            target.writestr(name, data)
    return output.getvalue()


def _replace_type(node: dict[str, Any]) -> dict[str, Any]:
    if node.get("__loader__") != "ObjectNode":
        return node
    cls = _REPLACEMENTS.get(f"{node['__module__']}.{node['__class__']}")
    return node if cls is None else node | {"__module__": __name__, "__class__": cls.__name__}
