"""The options of a review, other than its limits and those that it shares with `trace`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import Any

from marginboost.inspection.dates import FREQUENCIES
from marginboost.sources.batches import ExtraType
from marginboost.tracking.conventions import Role
from marginboost.tracking.monotonicity import validate_directions
from marginboost.utils.errors import InputError, Parameter, make_parameter_error, require_choice

MAX_GRADES = 100


@dataclass(frozen=True)
class Settings:
    """The arguments of `review`. `challenger_column` is a form of `challenger`."""

    group: str | None = None
    trusted_features: tuple[str, ...] = ()
    grades: tuple[float, ...] | str | None = None
    time: str | None = None
    period: str = "month"
    class_weight: Mapping[Any, float] | str | None = None
    challenger_column: str | None = None
    monotone: Mapping[Any, int] | None = None

    @classmethod
    def from_arguments(
        cls, *, trusted_features: Any, grades: Any, period: str | None, monotone: Any, **others: Any
    ) -> Settings:
        """Validate and normalize the arguments."""
        for parameter in ("group", "time"):
            require_column_name(parameter, others[parameter])
        if period is not None:
            require_choice("period", period, list(FREQUENCIES))
            if others["time"] is None:
                raise InputError(
                    Parameter("period"), " needs a column of dates as ", Parameter("time"), "."
                )
        if isinstance(trusted_features, str | int):
            trusted_features = [trusted_features]
        names = () if trusted_features is None else trusted_features
        if not isinstance(names, Iterable):
            raise make_parameter_error("trusted_features", "a list of feature names", names)
        return cls(
            # A model without feature names has the features "column 0", "column 1" and so on.
            trusted_features=tuple(
                name if isinstance(name, str) else f"column {name}" for name in names
            ),
            grades=grades if isinstance(grades, str | None) else _read_bounds(grades),
            period=period or cls.period,
            monotone=None if monotone is None else validate_directions(monotone),
            **others,
        )

    def list_extras(self, role: Role, is_evaluated: bool) -> dict[str, ExtraType]:
        """Return the columns that a dataset needs besides its features and `ColumnRoles`."""
        extras: list[tuple[Any, ExtraType]] = [(self.group, "nominal")]
        if is_evaluated:
            extras += [(self.grades, "nominal"), (self.challenger_column, "inferred")]
        if role == "held-out":
            extras += [(self.time, "inferred")]
        return {name: extra_type for name, extra_type in extras if isinstance(name, str)}


def require_column_name(parameter: str, value: Any) -> None:
    if not isinstance(value, str | None):
        problem = f" must name a column of every sample; got {type(value).__name__}."
        raise InputError(Parameter(parameter), problem)


def _read_bounds(grades: Any) -> tuple[float, ...]:
    """Return the upper bounds of the grades, omitting that of the last, which is 1."""
    bounds = list(grades) if isinstance(grades, Iterable) else []
    is_valid = 0 < len(bounds) < MAX_GRADES and all(isinstance(item, Real) for item in bounds)
    if not (is_valid and all(low < high <= 1 for low, high in pairwise([0, *bounds]))):
        requirement = f"a column name, or under {MAX_GRADES} increasing probabilities above 0"
        raise make_parameter_error("grades", requirement, grades)
    return tuple(float(bound) for bound in bounds if bound < 1)
