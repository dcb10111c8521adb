"""Migration of pickled results and imported models that name former modules, classes or fields.

`pickle` imports a class's module by name. Each former module is registered as an empty module that
resolves a name to its current definition. Estimator pickles need none of this.
"""

import sys
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

# Each current module, and the former modules that held some of its pickled classes and functions.
_FORMER_MODULES = {
    "importers.catboost": "importers.catboost.model importers.catboost.categories",
    "importers.lightgbm": "importers.lightgbm.model importers.lightgbm.columns",
    "importers.meta_estimators": "importers.pipelines",
    "importers.native": "importers.live",
    "importers.sklearn.decision_trees": "importers.sklearn.trees",
    "importers.sklearn.gradient_boosting": "importers.sklearn.gradient",
    "importers.sklearn.voting_ensembles": "importers.sklearn.voting",
    "importers.xgboost": (
        "importers.xgboost.model importers.xgboost.columns importers.xgboost.missing_value"
    ),
    "inspection.checks.base": "reviewing reviewing.checks reviewing.checks.result",
    "inspection.review": "reviews",
    "inspection.segments.binning": "reviewing.features",
    "inspection.segments.result": "reviewing.weak",
    "tracking.attribution": "tracking.results.contributions.parts",
    "tracking.compare": "tracking.results.comparison tracking.results.contributions.changes",
    "tracking.contributions": (
        "tracking.results.contributions tracking.results.contributions.row "
        "tracking.results.contributions.sample"
    ),
    "tracking.diagnostics": "tracking.results.rows",
    "tracking.histogram": "tracking.results.histogram",
    "tracking.margins": (
        "tracking.results.margins tracking.results.predictions tracking.results.rows "
        "tracking.results.values"
    ),
    "tracking.trace": "tracking.results tracking.results.trace",
    "utils.text_table": "text text.layout",
}
_RENAMED_GLOBALS = {
    "Rows": "RowArrays", "UnseenCategoryCounter": "_UnseenCategoryCounter",
    "_KnownCategories": "_TrainingCategories", "_LiveTrees": "_NativeLeafFinder",
    "_Probabilities": "_ProbabilityLeaves", "_Steps": "_PipelineTransform",
    "_adaboost_score": "_compute_adaboost_score", "_as_fitted_numbers": "_as_named_matrix",
    "_decision": "_compute_native_score", "_finite_frame": "_as_finite_frame",
    "_frames_own_levels": "_use_table_categories", "_linear_stages": "_iter_linear_scores",
    "_mixed_input": "_as_native_input", "_native_score": "_compute_native_score",
    "_place_levels": "_assign_categories", "_refuse_missing": "_reject_missing",
    "_starting_score": "_compute_init_score", "_summed_probabilities": "_sum_probabilities",
    "as_given": "as_dense_frame", "as_numbers": "as_matrix",
    "with_category_types": "as_categorical_frame", "with_known_categories": "_as_validated_frame",
}  # fmt: skip
# By former class name: renamed fields and methods, and the values of added fields.
_RENAMED_MEMBERS = {
    "Condition": {"levels": "categories"},
    "Rows": {"joined": "from_batches"},
    "UnseenCategoryCounter": {"known": "categories"},
    "Verifier": {"readings": "converters"},
    "_Members": {"votes": "predict_votes", "summed_probabilities": "iter_proba_sums"},
    "_Steps": {"then": "next_step"},
}
_ADDED_FIELDS = {"Check": {"reason": None}, "Finding": {"reason": None}}
_RENAMED_RECORD_FIELDS = {
    "lowest": "min_margin",
    "highest": "max_margin",
    "spread_log_loss": "var_log_loss",
    "spread_log_loss_squared": "var_log_loss_squared",
}


def register_former_modules() -> None:
    """Add the former modules to `sys.modules`. No current module is imported until it is needed."""
    for former in " ".join(_FORMER_MODULES.values()).split():
        module = ModuleType(f"marginboost.{former}")
        vars(module)["__getattr__"] = partial(_resolve_global, former)
        sys.modules[module.__name__] = module


@cache
def _resolve_global(former_module: str, former_name: str) -> Any:
    """Return the current object for a former global, wrapped if its state needs migration."""
    name = _RENAMED_GLOBALS.get(former_name, former_name)
    for module, formers in _FORMER_MODULES.items():
        # Tools that scan `sys.modules` request names such as `__file__`, which must import nothing.
        if former_module not in formers.split() or name.startswith("__"):
            continue
        if (current := getattr(import_module(f"marginboost.{module}"), name, None)) is None:
            continue
        if name == "Trace":
            return partial(_restore_trace, current)
        if former_name in _RENAMED_MEMBERS | _ADDED_FIELDS:
            return _make_migrating_subclass(current, former_module, former_name)
        return current
    raise AttributeError(former_name)


def _make_migrating_subclass(current: type, former_module: str, former_name: str) -> type:
    """Subclass `current` under its former name, renaming and adding fields on unpickling."""
    renamed = _RENAMED_MEMBERS.get(former_name, {})

    def set_state(self: Any, state: dict[str, Any]) -> None:
        vars(self).update(_ADDED_FIELDS.get(former_name, {}))
        vars(self).update({renamed.get(key, key): value for key, value in state.items()})

    methods = {old: getattr(current, new) for old, new in renamed.items() if hasattr(current, new)}
    namespace = {"__module__": f"marginboost.{former_module}", "__setstate__": set_state}
    return type(former_name, (current,), namespace | methods)


def _restore_trace(trace_type: type, *fields: Any) -> Any:
    """Construct a trace from pickled `fields`, renaming record fields and filling in shifts."""
    import numpy as np

    trace = trace_type(*fields)
    for records in (trace.series.sums, trace.series.by_class):
        records.dtype.names = [_RENAMED_RECORD_FIELDS.get(key, key) for key in records.dtype.names]
    if not len(trace.series.shifts):  # In version 0.2 all rounds had the same shift.
        cutoff = trace.cutoff or 0.5
        shift = trace.model.temperature * np.log((1 - cutoff) / cutoff) / 2
        vars(trace)["series"] = trace.series._replace(shifts=np.full(trace.n_rounds, shift))
    return trace
