"""`Cause`: why checks of a review warn or fail."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from marginboost.inspection.checks.base import Status
from marginboost.utils.formatting import join_with_and

MAX_NAMED_FEATURES = 3


@dataclass(frozen=True)
class Cause:
    """Why checks of a review warn or fail.

    Attributes
    ----------
    code : str
        `"data_error"`, `"leakage"`, `"contamination"`, `"overfitting"`, `"underfitting"`,
        `"prior_shift"`, `"covariate_shift"`, `"concept_shift"` or `"miscalibration"`.
    status : {"warn", "fail"}
        At least the worst status of its symptoms.
    features : tuple of str
        The features involved, most important first. It may be empty.
    samples : tuple of str
        The names of the samples that show it, worst first.
    sentence : str
        The evidence on the worst sample, its cost, and any cause that it cannot be told from.
    advice : str
        The one recommended action.
    symptoms : tuple of str
        The checks whose warnings or failures it explains.
    alternatives : tuple of str
        The codes of other causes that fit the evidence.
    loss : float or None
        The log loss that following the advice would remove, if it can be estimated.
    explained : float or None
        The fraction of the rise in loss since the reference sample that it explains, if any.
    figures : dict
        The numbers in the advice: `round`, or `intercepts` by class.
    start : str or None
        With `time`, the period in which it began; None if it was there from the first.
    """

    code: str
    status: Status
    features: tuple[str, ...]
    samples: tuple[str, ...]
    sentence: str
    advice: str
    symptoms: tuple[str, ...] = ()
    alternatives: tuple[str, ...] = ()
    loss: float | None = None
    explained: float | None = None
    figures: Mapping[str, Any] = field(default_factory=dict)
    start: str | None = None

    @property
    def title(self) -> str:
        """The cause and its features in a few words, such as "a data error in income"."""
        noun = self.code.replace("_", " ")
        noun = f"a {noun}" if " " in noun else noun
        names = list(self.features[:MAX_NAMED_FEATURES])
        if n_others := len(self.features) - len(names):
            names.append(f"{n_others:,} more")
        title = f"{noun} in {join_with_and(names)}" if names else noun
        return title if self.start is None else f"{title} from {self.start}"
