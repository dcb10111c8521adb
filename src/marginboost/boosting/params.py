"""The estimator's parameters: validation, and resolution of aliases and defaults."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from marginboost.boosting.algorithms import RULES, TWO_CLASS_RULES
from marginboost.boosting.binning.training_stats import TrainingStats
from marginboost.boosting.early_stopping import SCORINGS
from marginboost.boosting.tree.gini import CRITERIA
from marginboost.boosting.tree.grower import TreeParams
from marginboost.utils.arrays import Floats
from marginboost.utils.errors import (
    InputError,
    Parameter,
    format_values,
    make_parameter_error,
    require_choice,
)

TREE_DEFAULTS = {
    "max_depth": "auto",
    "min_samples_leaf": 1,
    "min_weight_fraction_leaf": 0.0,
    "max_leaf_nodes": None,
    "max_features": None,
}
# Only the built-in trees support other values of these parameters.
_BUILTIN_ONLY_DEFAULTS = {"multiclass": "samme", "criterion": "auto", "subsample": 1.0}
_DEFAULT_STOPPING_ROUNDS = 50  # The validation error is discrete, so it can plateau for long.
# The minimum fraction of a round's weight in a leaf. Splits below this limit change no weighted
# error, but their leaves would still cast a full vote on new rows.
_MIN_LEAF_WEIGHT = 1e-7
_MIN_CLASS_WEIGHT = 1e-30  # Of a replaced tree. Gains square these weights.
_INTEGER_LIMIT = 2**62  # Exclusive. Kernels double some limits, in an int64.
_ALGORITHM_ALIASES = {"SAMME": "discrete", "SAMME.R": "real"}  # scikit-learn's names.
_ENTROPY_NAMES = "entropy", "log_loss"  # scikit-learn's.
# The settings of a DecisionTreeClassifier that the built-in trees follow, beyond `TREE_DEFAULTS`.
LEARNER_DEFAULTS = {"criterion": "gini", "min_samples_split": 2, "class_weight": None}
# The built-in trees replace a DecisionTreeClassifier only if it has all of these values.
_REPLACEABLE_TREE_PARAMS = {
    "splitter": "best",
    "min_impurity_decrease": 0.0,
    "ccp_alpha": 0.0,
    "monotonic_cst": None,
}


class ValidatedParams(SimpleNamespace):
    """The parameters of `AdaBoostClassifier`, as attributes of the same names.

    `algorithm` is never an alias, and `estimator` is None whenever the built-in trees are used.
    `learner` has the `LEARNER_DEFAULTS` of a tree that they replace.
    """

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any], keeps_estimator: bool = False) -> Self:
        """Resolve `algorithm` and `estimator`, and validate the latter.

        `check_values` is a separate step, because an estimator that an earlier release fitted may
        hold values that are now rejected. With `keeps_estimator`, the built-in trees replace none.
        """
        params = cls(**values, learner=LEARNER_DEFAULTS)
        if isinstance(params.algorithm, str):
            params.algorithm = _ALGORITHM_ALIASES.get(params.algorithm, params.algorithm)
        if params.estimator is not None:
            params._resolve_estimator(keeps_estimator)
        return params

    @property
    def stopping_rounds(self) -> int:
        """The effective `n_iter_no_change`; 0 without early stopping."""
        default = _DEFAULT_STOPPING_ROUNDS if self.early_stopping else 0
        return int(self.n_iter_no_change or default)

    @property
    def maximizes_margin(self) -> bool:
        return self.algorithm in TWO_CLASS_RULES

    def is_calibrated(self, n_classes: int) -> bool:
        """Return whether to fit a temperature. Margin-maximizing scores are not log-odds."""
        return self.calibration is not None and not self.maximizes_margin and n_classes > 1

    def is_one_vs_rest(self, n_classes: int) -> bool:
        return self.multiclass == "ovr" and n_classes > 2

    def draw_seed(self) -> int:
        """Draw the fit's seed from `random_state`. A deterministic fit consumes no global state."""
        if isinstance(self.random_state, np.random.Generator):
            return int(self.random_state.integers(2**31))
        from sklearn.utils import check_random_state

        is_sampling = self.max_features or self.stopping_rounds or self.subsample < 1
        if self.estimator is None and not is_sampling:
            return 0
        return int(check_random_state(self.random_state).randint(2**31))

    def make_tree_params(self, stats: TrainingStats, seed: int) -> TreeParams:
        """Convert the tree parameters to absolute numbers for data of the size in `stats`."""
        n_features = len(stats.schema.features)
        depth = self._resolve_max_depth(len(stats.classes))
        n_drawn = self.max_features
        if isinstance(n_drawn, str):
            n_drawn = int(math.sqrt(n_features) if n_drawn == "sqrt" else math.log2(n_features))
        elif not isinstance(n_drawn, Integral):
            n_drawn = n_features if n_drawn is None else int(n_drawn * n_features)
        # The margin guarantees require the stump of maximum edge. Deeper trees are greedy anyway.
        is_stump = depth == 1 or self.max_leaf_nodes == 2
        criterion = self.criterion
        if self.learner["criterion"] in _ENTROPY_NAMES:
            criterion = "entropy"
        elif criterion == "auto":
            criterion = "error" if is_stump and self.maximizes_margin else "gini"
        return TreeParams(
            max_depth=depth and int(depth),
            min_samples_leaf=_to_row_count(self.min_samples_leaf, stats.n_rows),
            min_weight_fraction_leaf=max(float(self.min_weight_fraction_leaf), _MIN_LEAF_WEIGHT),
            max_leaf_nodes=self.max_leaf_nodes and int(self.max_leaf_nodes),
            max_features=max(int(n_drawn), 1),
            criterion=criterion,
            subsample=float(self.subsample),
            seed=seed,
            min_samples_split=_to_row_count(self.learner["min_samples_split"], stats.n_rows),
            class_factors=self._compute_learner_factors(stats),
        )

    def make_sklearn_tree(self, n_classes: int) -> Any:
        """Return an unfitted `DecisionTreeClassifier` with the same limits."""
        from sklearn.tree import DecisionTreeClassifier

        limits = {key: getattr(self, key) for key in TREE_DEFAULTS}
        limits["max_depth"] = self._resolve_max_depth(n_classes)
        return DecisionTreeClassifier(
            criterion="entropy" if self.criterion == "entropy" else "gini", **limits
        )

    def check_values(self) -> None:
        """Raise `InputError` for the first parameter that has an invalid value."""
        require_choice("algorithm", self.algorithm, list(RULES))
        require_choice("early_stopping", self.early_stopping, (False, True))
        require_choice("multiclass", self.multiclass, ("samme", "ovr"))
        require_choice("criterion", self.criterion, ("auto", *CRITERIA))
        if not (_is_number(self.subsample, Real) and 0 < self.subsample <= 1):
            raise make_parameter_error("subsample", "above 0 and at most 1", self.subsample)
        require_choice("scoring", self.scoring, SCORINGS)
        require_choice("calibration", self.calibration, ("auto", "temperature", None))
        if self.calibration == "temperature" and self.maximizes_margin:
            raise InputError(
                Parameter("calibration"), f" needs log-odds scores, and {self.algorithm} has none."
            )
        check_cutoff(self.cutoff)
        self._check_integer("n_estimators", 1)
        self._check_integer("n_iter_no_change", 1, choices=(None,))
        self._check_integer("max_depth", 1, choices=("auto", None))
        self._check_integer("max_leaf_nodes", 2, choices=(None,))
        self._check_integer("max_bins", 2, choices=(None,))
        self._check_integer("min_samples_leaf", 1, allow_fraction=True)
        self._check_integer("max_features", 1, allow_fraction=True, choices=("sqrt", "log2", None))
        for name in ("nu", "validation_fraction"):
            if not (_is_number(value := getattr(self, name), Real) and 0 < value < 1):
                raise make_parameter_error(name, "between 0 and 1", value)
        if not (_is_number(value := self.min_weight_fraction_leaf, Real) and 0 <= value <= 0.5):
            raise make_parameter_error("min_weight_fraction_leaf", "from 0 to 0.5", value)
        if not (_is_number(self.learning_rate, Real) and 0 < self.learning_rate < 2):
            raise InputError(
                Parameter("learning_rate"),
                f" must be above 0 and below 2; got {self.learning_rate!r}. "
                "At 2 or above, no step lowers the loss.",
            )

    def _check_integer(
        self, name: str, minimum: int, allow_fraction: bool = False, choices: Any = ()
    ) -> None:
        """Require an integer >= `minimum`, one of `choices` or, if allowed, a fraction."""
        value = getattr(self, name)
        if _is_number(value, Integral):
            is_valid = minimum <= value < _INTEGER_LIMIT
        else:
            is_fraction = allow_fraction and _is_number(value, Real) and 0 < value <= 1
            is_valid = is_fraction or any(_is_equal_scalar(value, choice) for choice in choices)
        if not is_valid:
            fraction = ["a fraction in (0, 1]"] if allow_fraction else []
            options = [f"an integer >= {minimum}", *fraction, *map(repr, choices)]
            raise make_parameter_error(name, " or ".join(options), value)

    def _resolve_max_depth(self, n_classes: int) -> Any:
        if self.max_depth != "auto":
            return self.max_depth
        # A tree needs a leaf for each class, and extra depth to separate them.
        return None if self.max_leaf_nodes else max(math.ceil(2 * math.log2(n_classes)) - 1, 1)

    def _resolve_estimator(self, keeps_estimator: bool) -> None:
        """Replace `estimator` with equivalent built-in trees, or check that it can be boosted."""
        from sklearn.base import is_classifier
        from sklearn.tree import DecisionTreeClassifier

        name = type(self.estimator).__name__
        if changed_params := self._find_non_defaults(TREE_DEFAULTS):
            names = format_values(changed_params)
            raise InputError(f"With estimator={name}, set {names} on that estimator.")
        if type(self.estimator) is DecisionTreeClassifier and not keeps_estimator:
            tree_params = self.estimator.get_params()
            if self._can_replace_tree(tree_params):
                self.learner = {key: tree_params[key] for key in LEARNER_DEFAULTS}
                vars(self).update({key: tree_params[key] for key in TREE_DEFAULTS}, estimator=None)
                return
        if not hasattr(self.estimator, "__sklearn_tags__") or not is_classifier(self.estimator):
            raise InputError(f"estimator must be a classifier; got {self.estimator!r}.")
        _check_sample_weight_support(self.estimator)
        unsupported_params = self._find_non_defaults(_BUILTIN_ONLY_DEFAULTS)
        if unsupported_params or self.algorithm == "gentle":
            key = unsupported_params[0] if unsupported_params else "algorithm"
            raise InputError(
                Parameter(key, getattr(self, key)),
                f" needs the built-in tree learner; got estimator={name}.",
            )
        if self.algorithm == "real" and not hasattr(self.estimator, "predict_proba"):
            raise InputError(f'algorithm="real" needs predict_proba, which {name} lacks.')

    def _can_replace_tree(self, tree_params: Mapping[str, Any]) -> bool:
        """Return whether the built-in trees follow these settings. If not, the tree checks them."""
        expected_params = _REPLACEABLE_TREE_PARAMS.items()
        if not all(_is_equal_scalar(tree_params[key], value) for key, value in expected_params):
            return False
        criterion, min_rows, class_weight = (tree_params[key] for key in LEARNER_DEFAULTS)
        has_known_criterion = _is_equal_scalar(criterion, "gini") or (
            self.criterion == "auto" and isinstance(criterion, str) and criterion in _ENTROPY_NAMES
        )
        is_count = _is_number(min_rows, Integral) and 2 <= min_rows < _INTEGER_LIMIT
        is_fraction = isinstance(min_rows, float) and 0 < min_rows <= 1
        has_known_weights = class_weight is None or (
            self.multiclass == "samme" and _is_positive_class_weight(class_weight)
        )
        return has_known_criterion and (is_count or is_fraction) and has_known_weights

    def _compute_learner_factors(self, stats: TrainingStats) -> Floats | None:
        """Return the learner's class weights. As in scikit-learn, "balanced" counts rows."""
        class_weight = self.learner["class_weight"]
        if class_weight is None or len(stats.classes) < 2:
            return None
        if isinstance(class_weight, str):
            return np.asarray(stats.n_rows / stats.class_rows)
        indices = range(len(stats.classes))  # A weak learner is fitted on class indices.
        if not set(class_weight) <= set(indices) and not set(indices) <= set(class_weight):
            raise InputError(
                "The keys of the estimator's class_weight must be positions in classes_, from 0 to "
                f"{indices[-1]}; got {format_values(class_weight)}."
            )
        return np.array([class_weight.get(index, 1.0) for index in indices], np.float64)

    def _find_non_defaults(self, defaults: Mapping[str, Any]) -> list[str]:
        return [key for key, default in defaults.items() if getattr(self, key) != default]


def check_cutoff(cutoff: Any) -> None:
    if cutoff is not None and not (_is_number(cutoff, Real) and 0 < cutoff < 1):
        raise make_parameter_error("cutoff", "a probability between 0 and 1, or None", cutoff)


def _check_sample_weight_support(estimator: Any) -> None:
    """Raise unless `estimator.fit` names `sample_weight`. `**params` alone does not count."""
    from sklearn.model_selection._search import BaseSearchCV
    from sklearn.utils.validation import has_fit_parameter

    name = type(estimator).__name__
    if isinstance(estimator, BaseSearchCV):  # It forwards fit parameters to its estimator.
        if not estimator.refit:
            raise InputError(f"{name} cannot be boosted with refit=False: it would not predict.")
        _check_sample_weight_support(estimator.estimator)
    elif not has_fit_parameter(estimator, "sample_weight"):
        raise InputError(f"{name} cannot be boosted: its fit takes no sample_weight.")


def _to_row_count(value: Any, n_rows: int) -> int:
    """Convert a row count, or a fraction of `n_rows`, to a count."""
    return int(value) if isinstance(value, Integral) else math.ceil(value * n_rows)


def _is_positive_class_weight(class_weight: Any) -> bool:
    if isinstance(class_weight, dict):
        weights = class_weight.values()
        return all(
            _is_number(weight, Real) and _MIN_CLASS_WEIGHT < weight < 1 / _MIN_CLASS_WEIGHT
            for weight in weights
        )
    return _is_equal_scalar(class_weight, "balanced")


def _is_number(value: Any, number_type: type) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool)


def _is_equal_scalar(value: Any, expected: Any) -> bool:
    """Return `value == expected`, or False if `value` is not None, a string or a number."""
    return (value is None or isinstance(value, str | Real)) and bool(value == expected)
