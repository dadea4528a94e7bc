"""Two results side by side, as JSON and as text."""

import msgspec

from gputop_llm.core.comparison import (
    LEAST_NOISE,
    MOST_REPEATS,
    Difference,
    Gate,
    Result,
    differences,
    gate,
    setup_changes,
)
from gputop_llm.core.text import one_line
from gputop_llm.core.units import MISSING, counted, number
from gputop_llm.reports.formats import Json, aligned
from gputop_llm.reports.words.bench import setting_text

_MARKS = {"faster": "FASTER", "slower": "SLOWER", "failed": "FAILED"}


def difference_row(difference: Difference) -> list[str]:
    return [
        one_line(difference.cell),
        number(difference.old_tok_s),
        number(difference.new_tok_s),
        MISSING if difference.ratio is None else f"{difference.ratio:.2f}x",
        MISSING if difference.noise is None else f"±{difference.noise:.0%}",
        _MARKS.get(difference.change, ""),
    ]


def result_notes(old: Result, new: Result, found: list[Difference]) -> list[str]:
    notes = []
    if any(difference.change == "noise unknown" for difference in found):
        notes.append(
            "Noise is unknown without repeats, so those rows are not marked. Use `bench --repeat 3`."
        )
    for name, one, other in (("OLD", old, new), ("NEW", new, old)):
        notes += [f"Only in {name}: {cell}." for cell in one.entries if cell not in other.entries]
        notes += [
            f"{name} failed at {cell}. {entry.error}" for cell, entry in one.entries.items() if entry.error
        ]
        disturbed = sum(entry.disturbed for entry in one.entries.values())
        if disturbed:
            notes.append(f"{name} has warnings on {counted(disturbed, 'cell')}.")
    return notes


def _against_limit(difference: Difference) -> str:
    name = f"  {difference.phase}, {one_line(difference.cell)}"
    if difference.ratio is None:
        return f"{name}: no rate in NEW"
    if difference.ratio_low is None or difference.ratio_high is None:
        return f"{name}: {difference.ratio:.3g}x"
    return f"{name}: {difference.ratio:.3g}x ({difference.ratio_low:.3g} to {difference.ratio_high:.3g})"


def _what_would_decide(result: Gate) -> str:
    if result.repeats_needed:
        repeats = result.repeats_needed
        return f"{repeats} repeats would decide: measure both again with --repeat {repeats}."
    if any(difference.may_be_drift for difference in result.undecided):
        return f"No repeats would decide, since a machine drifts by {LEAST_NOISE:.0%}: lower --fail-below."
    return f"Not even {MOST_REPEATS:,} repeats would decide: stop other work, or move --fail-below."


def gate_lines(result: Gate, least: float) -> list[str]:
    below = f"below {least:g} of OLD"
    if result.outcome == "passed":
        return [f"PASS: nothing is {below}."]
    if result.outcome == "failed":
        figures = counted(len(result.failed), "figure")
        return [f"FAIL: {figures} {below}.", *map(_against_limit, result.failed)]
    return [
        f"INCONCLUSIVE: {counted(len(result.undecided), 'figure')} {below}, but not by more than noise.",
        *map(_against_limit, result.undecided),
        _what_would_decide(result),
    ]


def compare_json(old: Result, new: Result, least: float | None) -> Json:
    """`least` is the lowest ratio that passes the gate, if there is one."""
    found, result = differences(old, new), gate(old, new, least) if least else None
    return {
        "rows": [
            msgspec.to_builtins(each) | {"outcome": each.outcome(least) if least else None} for each in found
        ],
        "setup_changes": {
            name: {"old": was, "new": now} for name, (was, now) in setup_changes(old, new).items()
        },
        "notes": result_notes(old, new, found),
        "passed": result.outcome == "passed" if result else None,
        "outcome": result.outcome if result else None,
        "repeats_needed": result.repeats_needed if result else None,
    }


def compare_text(old: Result, new: Result, least: float | None) -> str:
    found, lines = differences(old, new), []
    for phase in ("decode", "prefill"):
        header = [f"{phase}, tok/s", "OLD", "NEW", "ratio", "noise", ""]
        lines += [*aligned([header, *(difference_row(each) for each in found if each.phase == phase)]), ""]
    changes = [
        [one_line(name), one_line(setting_text(was)), one_line(setting_text(now))]
        for name, (was, now) in setup_changes(old, new).items()
    ]
    lines += aligned([["set-up", "OLD", "NEW"], *changes], 3) if changes else ["The set-up is the same."]
    lines += map(one_line, result_notes(old, new, found))
    if least:
        lines += gate_lines(gate(old, new, least), least)
    return "\n".join(lines).rstrip()
