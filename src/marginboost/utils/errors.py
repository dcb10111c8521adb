"""The exception and the warning for invalid input, and functions that build their messages."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Parameter:
    """A parameter named in a message. Python shows it as an argument, the CLI as an option.

    Attributes
    ----------
    value : object, optional
        The value that the message suggests.
    owner : str, optional
        The callable that takes the parameter, if the user may have called another.
    """

    name: str
    value: Any = None
    owner: str | None = None

    def __str__(self) -> str:
        if self.value is None and self.owner is None:
            return self.name
        argument = f"{self.name}={'...' if self.value is None else repr(self.value)}"
        return argument if self.owner is None else f"{self.owner}({argument})"


class ParameterizedMessage(Exception):
    """An exception whose `args` are the parts of one message: strings and `Parameter`s."""

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The parameters that caused the error, or that can resolve it."""
        return tuple(part for part in self.args if isinstance(part, Parameter))

    def format_message(self, format_parameter: Callable[[Parameter], str]) -> str:
        """Return the message, with each parameter converted by `format_parameter`."""
        parts = (format_parameter(arg) if isinstance(arg, Parameter) else arg for arg in self.args)
        return "".join(map(str, parts))

    def __str__(self) -> str:
        return self.format_message(str)


class InputError(ParameterizedMessage, ValueError):
    """The data, model or options cannot be used. The message names the cause.

    Its `parameters` are those that caused the error or can resolve it, each with a `name`.
    """


class MissingLabelError(InputError):
    """A row has no label. A review catches it, and treats such rows as unlabelled."""


class InputWarning(ParameterizedMessage, UserWarning):
    """The input can be used, but may not be what the user intended."""


class _FileName(str):
    """The message part that names the file which caused the error."""


@contextmanager
def prefix_errors_with_file(name: str) -> Iterator[None]:
    """Prefix the file `name` to any `InputError` that does not already name a file."""
    try:
        yield
    except InputError as error:
        if error.args and isinstance(error.args[0], _FileName):
            raise
        error_type = MissingLabelError if isinstance(error, MissingLabelError) else InputError
        raise error_type(_FileName(f"{name}: "), *error.args) from None


def format_values(values: Iterable[object], max_count: int = 8) -> str:
    """Return the reprs of the first `max_count` values, and the count of the others."""
    items = list(values)
    text = ", ".join(repr(item) for item in items[:max_count])
    return text if len(items) <= max_count else f"{text} and {len(items) - max_count} more"


def make_unknown_column_error(name: str, names: Sequence[str]) -> InputError:
    """Build the error for an unknown column, suggesting the closest match in `names`."""
    name_by_casefold = {candidate.casefold(): candidate for candidate in names}
    matches = difflib.get_close_matches(name.casefold(), name_by_casefold, n=1)
    if matches:
        hint = f"Did you mean {name_by_casefold[matches[0]]!r}?"
    else:
        hint = f"Columns: {format_values(names, 20)}."
    return InputError(f"There is no column {name!r}. {hint}")


def make_parameter_error(name: str, requirement: str, value: object) -> InputError:
    """Build the error for a parameter whose `value` violates `requirement`."""
    return InputError(Parameter(name), f" must be {requirement}; got {value!r}.")


def require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    """Raise `InputError` if `value` is not one of `choices`."""
    if value not in choices:
        raise make_parameter_error(name, f"one of {format_values(choices)}", value)
