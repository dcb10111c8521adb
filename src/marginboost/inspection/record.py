"""The provenance of a review, by which it can be audited."""

import os
import platform
import sys
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from marginboost.importers.containers import locate_model_file
from marginboost.inspection.checks.base import (
    ReviewContext,
)
from marginboost.inspection.datasets import (
    RowDataset,
    TracedDataset,
)
from marginboost.tracking.trace import Trace
from marginboost.utils.files import compute_file_digest

_RECORDED_MODULES = ("numpy", "sklearn", "xgboost", "lightgbm", "catboost")


def build_record(context: ReviewContext, provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Return the provenance of a review: model, datasets, cutoff, versions and date."""
    dataset = context.datasets[0]
    result = dataset.trace if isinstance(dataset, TracedDataset) else dataset.margins
    info = dataset.trace.model if isinstance(dataset, TracedDataset) else dataset.model.info
    model = {
        "kind": info.kind,
        "deployed_round": result.deployed_round if isinstance(result, Trace) else result.round,
        "classes": result.classes,
        "cautions": info.list_caveats(),
    }

    compute_digest = cache(lambda file: file.compute_sha256())  # Spans of time share one file.
    versions = {"marginboost": metadata.version("marginboost"), "python": platform.python_version()}
    for module in filter(sys.modules.__contains__, _RECORDED_MODULES):
        package = "scikit-learn" if module == "sklearn" else module
        versions[package] = getattr(sys.modules[module], "__version__", "unknown")
    return {
        "model": model | provenance.get("model", {}),
        "challenger": provenance.get("challenger"),
        "samples": [_describe_dataset(item, compute_digest) for item in context.datasets],
        "columns": provenance.get("columns", {}),
        "trusted_features": context.settings.trusted_features,
        "monotone": {str(key): sign for key, sign in (context.settings.monotone or {}).items()},
        "grades": context.settings.grades,
        "cutoff": result.cutoff and float(result.cutoff),
        "versions": versions,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def _describe_dataset(
    dataset: RowDataset | TracedDataset, compute_digest: Callable[[Any], str]
) -> dict[str, Any]:
    """Return a dataset's provenance entry, with the SHA-256 of each of its files."""
    reader = dataset.reader if isinstance(dataset, RowDataset) else None
    file = reader and reader.file
    row_summary = dataset.trace if isinstance(dataset, TracedDataset) else dataset.subsample
    entry = {
        "name": dataset.name,
        "role": dataset.role,
        "rows": row_summary.n_rows,
        "has_labels": isinstance(dataset, TracedDataset),
        "file": file and file.name,
        "sha256": file and compute_digest(file),
    }
    if reader and reader.label_file:
        table = reader.label_file.table
        entry |= {"label_file": table.name, "label_sha256": compute_digest(table)}
    return entry


def describe_file(path: Any) -> dict[str, str | None]:
    if not isinstance(path, str | os.PathLike):
        return {"file": None, "sha256": None}
    return {"file": os.fspath(path), "sha256": compute_file_digest(locate_model_file(Path(path)))}
