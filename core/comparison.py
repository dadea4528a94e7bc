"""Two results side by side: which differences are more than noise."""

import math
from typing import Literal, NamedTuple

from msgspec import Struct

from gputop_llm.reports.words.race import LEAST_NOISE

# Student's t for 95%, two-sided, from one degree of freedom on; past these, 2.2 is near enough.
_T_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)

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


def _noise(old: Figure, new: Figure) -> float | None:
    """Welch's interval, on relative errors."""
    terms = []
    for figure in (old, new):
        if not figure.value or figure.stdev is None or figure.repeats < 2:
            return None
        terms.append((min(figure.stdev / figure.value, 10) ** 2 / figure.repeats, figure.repeats - 1))
    variance, weight = sum(v for v, _ in terms), sum(v**2 / freedom for v, freedom in terms)
    freedom = max(1, round(variance**2 / weight)) if weight else 1
    return max(LEAST_NOISE, (_T_95[freedom - 1] if freedom <= len(_T_95) else 2.2) * math.sqrt(variance))


def _difference(cell: str, phase: str, old: Figure, new: Figure) -> Difference:
    if not old.value or not new.value:
        return Difference(
            cell, phase, old.value, new.value, None, None, "failed" if old.value else "no figure"
        )
    ratio, noise = new.value / old.value, _noise(old, new)
    change: Change = "noise unknown"
    if noise is not None:
        change = "within noise" if abs(math.log(ratio)) <= noise else "faster" if ratio > 1 else "slower"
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
