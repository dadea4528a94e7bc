"""The page of two results side by side."""

from pathlib import PurePath

from gputop_llm.core.comparison import Difference, Result, differences, gate, setup_changes
from gputop_llm.core.units import counted
from gputop_llm.reports.compare import difference_row, gate_lines, result_notes
from gputop_llm.reports.html.blocks import Facts, Page, Section, Table, sentences
from gputop_llm.reports.html.charts import Bar, bars
from gputop_llm.reports.words.bench import setting_text

_TONES = {"faster": "good", "slower": "bad", "failed": "bad"}


def _bar(difference: Difference) -> Bar:
    cell, _, _, ratio, _, mark = difference_row(difference)
    tone = _TONES.get(difference.change, "unknown")
    return Bar(cell, difference.ratio, f"{ratio} {mark}", tone, difference.ratio_low, difference.ratio_high)


def _phase(phase: str, found: list[Difference]) -> Section:
    chosen = [each for each in found if each.phase == phase]
    note = "The dashed line is no change. Whiskers are the 95% interval, where there are repeats."
    table = Table([["tok/s", "OLD", "NEW", "ratio", "noise", "change"], *map(difference_row, chosen)])
    return Section(
        phase.capitalize(), [bars("NEW / OLD", map(_bar, chosen), mark=1, note=note), table] if chosen else []
    )


def _finding(found: list[Difference]) -> str:
    changes = [each.change for each in found]
    clauses = [f"{changes.count(change)} {change}" for change in _TONES if change in changes]
    if "noise unknown" in changes:
        clauses.append(f"{changes.count('noise unknown')} with no repeats to judge by")
    if not clauses:
        return "No rate changed by more than noise."
    return f"Of {counted(len(found), 'rate')}: {', '.join(clauses)}."


def compare_page(old: Result, new: Result, least: float | None, names: tuple[str, str]) -> Page:
    found, changed = differences(old, new), setup_changes(old, new)
    changes = [[name.replace("_", " "), *map(setting_text, both)] for name, both in changed.items()]
    same = [
        (name.replace("_", " "), setting_text(value))
        for name, value in new.setup.items()
        if value and name not in changed and old.setup.get(name) == value
    ]
    setup = [
        Table([["what differs", "OLD", "NEW"], *changes], left=3)
        if changes
        else sentences("The set-up is the same."),
        Facts(same, "The same in both") if same else None,
    ]
    sections = [
        _phase("decode", found),
        _phase("prefill", found),
        Section("Notes", [sentences(*result_notes(old, new, found))]),
        Section("Set-up", setup),
    ]
    verdict = gate_lines(gate(old, new, least), least) if least else []
    title = " against ".join(PurePath(name).name for name in reversed(names))
    subtitle = "" if names == ("OLD", "NEW") else f"OLD is {names[0]}, and NEW is {names[1]}"
    return Page("Comparison", title, subtitle, [*verdict, _finding(found)], sections=sections)
