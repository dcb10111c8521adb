"""Reuse the import of a live XGBoost model, for a program that analyzes a few rows at a time.

Parsing the model and verifying it against XGBoost take ten times as long as explaining one row. So
a call skips both if the model's bytes and the rows' columns are those of an earlier, verified call.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.protocol import Model
from marginboost.importers.registry import import_model
from marginboost.importers.xgboost import read_live_state
from marginboost.sources.columns import is_pandas

_MAX_ROWS = 100  # More rows amortize the import, and are always verified.


@dataclass
class _Entry:
    """An import without its verifier, which would keep the key of this entry alive."""

    state: object
    model: Ensemble
    is_verified: bool = False


_ENTRIES: WeakKeyDictionary[Any, _Entry] = WeakKeyDictionary()


def import_for_rows(model: Any, X: Any) -> Model:
    """Return `import_model(model)` for use on `X` alone."""
    layout = _describe_layout(X)
    live_state = None if layout is None else read_live_state(model)
    if live_state is None:
        return import_model(model)
    state = live_state, layout
    entry = _ENTRIES.get(model)
    if entry is not None and entry.is_verified and entry.state == state:
        return entry.model
    imported_model = import_model(model)
    assert isinstance(imported_model, Ensemble)
    live = imported_model.live
    assert live.verify is not None
    entry = _ENTRIES[model] = _Entry(state, imported_model.without_verification())
    verify = partial(_verify_and_record, live.verify, entry)
    return imported_model.without_verification(replace(live, verify=verify))


def _describe_layout(X: Any) -> object:
    """Return the columns and dtypes of a small array or pandas frame, and otherwise None."""
    if isinstance(X, np.ndarray) and X.ndim == 2 and len(X) <= _MAX_ROWS:
        return X.shape[1], X.dtype
    if is_pandas(X, "DataFrame") and len(X) <= _MAX_ROWS:
        return X.columns.tolist(), X.dtypes.tolist()
    return None


def _verify_and_record(
    verify: Callable[[Model, Any], None], entry: _Entry, model: Model, X: Any
) -> None:
    verify(model, X)
    entry.is_verified = True
