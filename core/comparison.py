"""Two results side by side: which differences are more than noise."""

import math
from typing import Literal, NamedTuple

from msgspec import Struct

# A machine drifts between runs by more than it shows within one, so even two steady runs tie within this.
LEAST_NOISE = 0.03
# Student's t for 95%, two-sided, for one to ten degrees of freedom.
_T_95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)
MOST_REPEATS = 1000

Change = Literal["faster", "slower", "within noise", "noise unknown", "failed", "no figure"]
Outcome = Literal["passed", "inconclusive", "failed"]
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
    holds_settings: bool = False
    """The set-up is what was asked for, as in a bench, and not facts about the model."""


class Difference(Struct, frozen=True):
    cell: str
    phase: str
    old_tok_s: float | None
    new_tok_s: float | None
    ratio: float | None
    noise: float | None
    """The relative difference that chance explains 95 times in 100."""
    change: Change
    ratio_low: float | None = None
    ratio_high: float | None = None
    """Welch's 95% interval for the ratio; None without repeats."""

    def outcome(self, least: float) -> Outcome:
        """Without repeats there is no interval, and the ratio alone decides."""
        if self.ratio is None or self.ratio >= least:
            return "failed" if self.change == "failed" else "passed"
        if self.ratio_high is None:
            return "failed"
        return "inconclusive" if self.ratio_high >= least or self.may_be_drift else "failed"

    @property
    def may_be_drift(self) -> bool:
        return self.ratio is not None and abs(math.log(self.ratio)) <= LEAST_NOISE

    def falls_below(self, least: float) -> bool:
        return self.outcome(least) != "passed"


class Gate(NamedTuple):
    outcome: Outcome
    failed: list[Difference]
    undecided: list[Difference]
    repeats_needed: int | None
    """On each side, to decide all of the undecided; None if there are none, or no number would."""


def student_t_95(freedom: int) -> float:
    """Past the table, the Cornish-Fisher series in 1 / freedom is right to 0.001."""
    if freedom <= len(_T_95):
        return _T_95[freedom - 1]
    return 1.95996 + 2.37227 / freedom + 2.8225 / freedom**2 + 2.5558 / freedom**3


def _half_interval(old: Figure, new: Figure) -> float | None:
    """Half of Welch's 95% interval for the relative difference; None without repeats."""
    variance = weight = 0.0
    for figure in (old, new):
        if not figure.value or figure.stdev is None or figure.repeats < 2:
            return None
        variance_of_mean = min(figure.stdev / figure.value, 10) ** 2 / figure.repeats
        variance += variance_of_mean
        weight += variance_of_mean**2 / (figure.repeats - 1)
    freedom = max(1, round(variance**2 / weight)) if weight else 1
    return student_t_95(freedom) * math.sqrt(variance)


def _difference(cell: str, phase: str, old: Figure, new: Figure) -> Difference:
    if not old.value or not new.value:
        missing: Change = "failed" if old.value else "no figure"
        return Difference(cell, phase, old.value, new.value, None, None, missing)
    ratio, half = new.value / old.value, _half_interval(old, new)
    if half is None:
        return Difference(cell, phase, old.value, new.value, ratio, None, "noise unknown")
    noise = max(LEAST_NOISE, half)
    change: Change = "faster" if ratio > 1 else "slower"
    if abs(math.log(ratio)) <= noise:
        change = "within noise"
    low, high = ratio * math.exp(-half), ratio * math.exp(half)
    return Difference(cell, phase, old.value, new.value, ratio, noise, change, low, high)


def differences(old: Result, new: Result) -> list[Difference]:
    return [
        _difference(cell, phase, figure, new.entries[cell].figures.get(phase, Figure()))
        for cell, entry in old.entries.items()
        if cell in new.entries
        for phase, figure in entry.figures.items()
    ]


def _repeats_to_decide(old: Result, new: Result, difference: Difference, least: float) -> int | None:
    """The fewest on each side whose interval would lie under `least`, if the ratio and the spreads stay."""
    if difference.ratio is None or difference.may_be_drift:
        return None
    before, after = (side.entries[difference.cell].figures[difference.phase] for side in (old, new))
    distance = math.log(least / difference.ratio)
    for repeats in range(min(before.repeats, after.repeats, MOST_REPEATS) + 1, MOST_REPEATS + 1):
        half = _half_interval(before._replace(repeats=repeats), after._replace(repeats=repeats))
        if half is not None and half < distance:
            return repeats
    return None


def gate(old: Result, new: Result, least: float) -> Gate:
    """Whether every rate of `new` kept that ratio of `old`'s. One failure outweighs any doubt."""
    found = differences(old, new)
    failed = [each for each in found if each.outcome(least) == "failed"]
    undecided = [each for each in found if each.outcome(least) == "inconclusive"]
    needed = [_repeats_to_decide(old, new, each, least) for each in undecided]
    repeats = max(filter(None, needed)) if needed and all(needed) else None
    return Gate("failed" if failed else "inconclusive" if undecided else "passed", failed, undecided, repeats)


def setup_changes(old: Result, new: Result) -> dict[str, tuple[Setting, Setting]]:
    """What an older release never wrote is unknown there, unless it is a setting that the other side set."""

    def is_comparable(name: str) -> bool:
        is_set = any(side.holds_settings and side.setup.get(name) for side in (old, new))
        return name != "date" and (is_set or (name in old.setup and name in new.setup))

    names = filter(is_comparable, old.setup | new.setup)
    pairs = {name: (old.setup.get(name), new.setup.get(name)) for name in names}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
