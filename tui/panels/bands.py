"""The bands under a chart: each phase or verdict as a labelled span, such as `├─ decode: memory ──┤`."""

from collections.abc import Sequence
from itertools import groupby

from gputop_llm.core.folds.run import PhaseName
from gputop_llm.core.roofline.verdict import Bound
from gputop_llm.tui.look import COLOURS, LETTERS, Spans

Mark = tuple[PhaseName | None, Bound | None]
_IDLE: Mark = (None, None)
_SHORT = {"memory": "mem", "compute": "comp", "overhead": "over"}


def _labels(phase: PhaseName | None, bound: Bound | None) -> list[str]:
    """Longest first."""
    if bound not in _SHORT:
        return [phase, phase[:3], phase[0]] if phase else ["unknown", "?"]
    assert bound
    if phase is None:
        return [f"{bound}-bound", bound, _SHORT[bound], LETTERS[bound]]
    worded = [f"{phase}: {word}" for word in (f"{bound}-bound", bound, _SHORT[bound])]
    return [*worded, f"{phase} {LETTERS[bound]}", phase, phase[:3], phase[0]]


def _span(labels: list[str], width: int) -> str:
    for label in labels[:-1]:
        if len(label) + 4 <= width:
            return "├" + f" {label} ".ljust(width - 2, "─") + "┤"
        if len(label) + 2 <= width:
            return "├" + label.ljust(width - 2, "─") + "┤"
    initial = labels[-1]
    return f"├{initial.ljust(width - 2, '─')}┤" if width > 2 else initial.ljust(width, "┤")


def _settled(marks: Sequence[Mark]) -> list[Mark]:
    """A phase's first samples come before its verdict, and belong to the same band."""
    settled = list(marks)
    for at in range(len(settled) - 2, -1, -1):
        phase, bound = settled[at]
        if phase and bound == "unknown" and settled[at + 1][0] == phase:
            settled[at] = settled[at + 1]
    return settled


def bands(marks: Sequence[Mark]) -> Spans:
    """A cell for each mark. A span too short for a word has it in the idle time before, or an initial."""
    line: Spans = []
    idle = 0
    for mark, cells in groupby(_settled(marks)):
        width = len(list(cells))
        if mark == _IDLE:
            idle = width
            continue
        labels = _labels(*mark)
        text = _span(labels, width)
        word = mark[0] or labels[1]
        if width < len(word) + 2 and len(word) < idle and word != labels[-1]:
            text = word + ("│" if width == 1 else "├".ljust(width - 1, "─") + "┤")
        line += [(" " * (idle + width - len(text)), ""), (text, COLOURS[mark[1]])]
        idle = 0
    return [*line, (" " * idle, "")]
