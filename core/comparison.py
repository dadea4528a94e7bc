"""Two results side by side: which differences are more than noise."""

import math
from typing import Literal, NamedTuple

from msgspec import Struct

# A machine drifts between runs by more than it shows within one, so even two steady runs tie within this.
LEAST_NOISE = 0.03
# Student's t for 95%, two-sided, for one to ten degrees of freedom.
_T_95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)

Change = Literal["faster", "slower", "within noise", "noise unknown", "failed", "no figure"]
Setting = str | int | float | bool | None


class Figure(NamedTuple):
    value: float | None = None
    stdev: float | None = None
    repeats: int = 1


class Entry(NamedTuple):
    figures: dict[str, Figure]
    """Rates, by phase."""
    error: str | None = None
    disturbed: bool = False


class Result(NamedTuple):
    setup: dict[str, Setting]
    entries: dict[str, Entry]
    """By what was measured, such as a cell's label."""


class Difference(Struct, frozen=True):
    cell: str
    phase: str
    old_tok_s: float | None
    new_tok_s: float | None
    ratio: float | None
    noise: float | None
    """The relative difference that chance explains 95 times in 100."""
    change: Change

    def falls_below(self, least: float) -> bool:
        """A drop that noise explains is no regression; one that cannot be judged is."""
        dropped = self.ratio is not None and self.ratio < least and self.change != "within noise"
        return dropped or self.change == "failed"


def student_t_95(freedom: int) -> float:
    """Past the table, the Cornish-Fisher series in 1 / freedom is right to 0.001."""
    if freedom <= len(_T_95):
        return _T_95[freedom - 1]
    return 1.95996 + 2.37227 / freedom + 2.8225 / freedom**2 + 2.5558 / freedom**3


def _noise(old: Figure, new: Figure) -> float | None:
    """Half of Welch's 95% interval for the relative difference; None without repeats."""
    variance = weight = 0.0
    for figure in (old, new):
        if not figure.value or figure.stdev is None or figure.repeats < 2:
            return None
        variance_of_mean = min(figure.stdev / figure.value, 10) ** 2 / figure.repeats
        variance += variance_of_mean
        weight += variance_of_mean**2 / (figure.repeats - 1)
    freedom = max(1, round(variance**2 / weight)) if weight else 1
    return max(LEAST_NOISE, student_t_95(freedom) * math.sqrt(variance))


def _difference(cell: str, phase: str, old: Figure, new: Figure) -> Difference:
    if not old.value or not new.value:
        missing: Change = "failed" if old.value else "no figure"
        return Difference(cell, phase, old.value, new.value, None, None, missing)
    ratio, noise = new.value / old.value, _noise(old, new)
    change: Change = "faster" if ratio > 1 else "slower"
    if noise is None:
        change = "noise unknown"
    elif abs(math.log(ratio)) <= noise:
        change = "within noise"
    return Difference(cell, phase, old.value, new.value, ratio, noise, change)


def differences(old: Result, new: Result) -> list[Difference]:
    return [
        _difference(cell, phase, figure, new.entries[cell].figures.get(phase, Figure()))
        for cell, entry in old.entries.items()
        if cell in new.entries
        for phase, figure in entry.figures.items()
    ]


def setup_changes(old: Result, new: Result) -> dict[str, tuple[Setting, Setting]]:
    names = (name for name in old.setup | new.setup if name != "date")
    pairs = {name: (old.setup.get(name), new.setup.get(name)) for name in names}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
