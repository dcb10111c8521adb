"""Colors, line widths and axis choices shared by the figures and the HTML report."""

from collections.abc import Sequence
from itertools import cycle

from marginboost.tracking.conventions import ConventionsMixin

# The Okabe-Ito colors and one of Tol's, distinguishable under common color vision deficiencies.
_ROLE_COLORS = {"train": "#0072B2", "held-out": "#D55E00", "validation": "#009E73"}
_OTHER_COLORS = ("#882255", "#E69F00", "#56B4E9", "#4D4D4D")
PALETTE = (*_ROLE_COLORS.values(), *_OTHER_COLORS)
REFERENCE_COLOR, NEW_COLOR = PALETTE[:2]
NEUTRAL_COLOR = "#8A8A8A"

# The fill opacity of errors, of correct rows in the tail, and of all other rows.
ZONE_OPACITIES = (1.0, 0.55, 0.25)


def get_sample_colors(samples: Sequence[ConventionsMixin]) -> list[str]:
    """Return a fixed color for the first sample of each role, and unused colors for the others."""
    roles = [sample.role for sample in samples]
    unused = [color for role, color in _ROLE_COLORS.items() if role not in roles]
    fallback = cycle([*_OTHER_COLORS, *unused])
    return [
        _ROLE_COLORS[role] if role and role not in roles[:index] else next(fallback)
        for index, role in enumerate(roles)
    ]


def get_line_widths(count: int) -> list[float]:
    """Return `count` line widths. The first is wider, so it stays visible under later lines."""
    return [1.6] if count == 1 else [2.4, *[1.3] * (count - 1)]


def needs_log_axis(n_rounds: int) -> bool:
    """Return whether a linear axis would compress the early rounds, where metrics change most."""
    return n_rounds >= 50
