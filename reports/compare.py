"""Two results side by side, as JSON and as text."""

import msgspec

from gputop_llm.core.comparison import Difference, Result, differences, setup_changes
from gputop_llm.core.text import one_line
from gputop_llm.core.units import MISSING, counted, number
from gputop_llm.reports.formats import Json, aligned
from gputop_llm.reports.words.bench import setting_text

_MARKS = {"faster": "FASTER", "slower": "SLOWER", "failed": "FAILED"}


def _row(difference: Difference) -> list[str]:
    return [
        one_line(difference.cell),
        number(difference.old_tok_s),
        number(difference.new_tok_s),
        MISSING if difference.ratio is None else f"{difference.ratio:.2f}x",
        MISSING if difference.noise is None else f"±{difference.noise:.0%}",
        _MARKS.get(difference.change, ""),
    ]


def _notes(old: Result, new: Result, found: list[Difference]) -> list[str]:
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


def _gate_text(found: list[Difference], least: float) -> str:
    failing = sum(difference.falls_below(least) for difference in found)
    if failing:
        return f"FAIL: {counted(failing, 'figure')} below {least:g} of OLD."
    text = f"PASS: nothing is clearly below {least:g} of OLD."
    doubtful = sum(difference.ratio is not None and difference.ratio < least for difference in found)
    if doubtful:
        text += f" Noise explains {counted(doubtful, 'drop')} past it; raise --repeat to settle that."
    return text


def compare_json(old: Result, new: Result, least: float | None) -> Json:
    """`least` is the lowest ratio that passes the gate, if there is one."""
    found = differences(old, new)
    return {
        "rows": msgspec.to_builtins(found),
        "setup_changes": {
            name: {"old": was, "new": now} for name, (was, now) in setup_changes(old, new).items()
        },
        "notes": _notes(old, new, found),
        "passed": not any(difference.falls_below(least) for difference in found) if least else None,
    }


def compare_text(old: Result, new: Result, least: float | None) -> str:
    found, lines = differences(old, new), []
    for phase in ("decode", "prefill"):
        header = [f"{phase}, tok/s", "OLD", "NEW", "ratio", "noise", ""]
        lines += [*aligned([header, *(_row(each) for each in found if each.phase == phase)]), ""]
    changes = [
        [one_line(name), one_line(setting_text(was)), one_line(setting_text(now))]
        for name, (was, now) in setup_changes(old, new).items()
    ]
    lines += aligned([["set-up", "OLD", "NEW"], *changes], 3) if changes else ["The set-up is the same."]
    lines += map(one_line, _notes(old, new, found))
    if least:
        lines.append(_gate_text(found, least))
    return "\n".join(lines).rstrip()
