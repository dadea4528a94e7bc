"""The bands under a chart: each phase or verdict as a labelled span, such as `├─ decode: memory ──┤`."""

from collections.abc import Sequence
from itertools import groupby, product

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


def _bracket(width: int, label: str = "") -> str:
    return f"├{label.ljust(width - 2, '─')}┤" if width > 1 else "│"


def _span(labels: list[str], width: int, after_letter: bool) -> str:
    """The longest label that fits. Around a short one, the ends give way first."""
    edge = "├" if after_letter else ""
    for label in labels[:-1]:
        if len(label) + 2 <= width:
            return _bracket(width, f" {label} " if len(label) + 4 <= width else label)
        if label.isalpha() and len(edge + label) <= width:
            return (edge + label).ljust(width, "┤")
    return (edge + labels[-1]).ljust(width, "┤") if width > 1 else labels[-1]


def _settled(marks: Sequence[Mark]) -> list[Mark]:
    """A phase's first samples come before its verdict, and belong to the same band."""
    settled = list(marks)
    for at in range(len(settled) - 2, -1, -1):
        phase, bound = settled[at]
        if phase and bound == "unknown" and settled[at + 1][0] == phase:
            settled[at] = settled[at + 1]
    return settled


def bands(marks: Sequence[Mark]) -> Spans:
    """A cell for each mark. A span too short for its word has that in the idle time beside it, if any."""
    runs = [(mark, len(list(cells))) for mark, cells in groupby(_settled(marks))]
    widths = [width for _, width in runs]
    texts = [""] * len(runs)

    def has_room(at: int, word: str) -> bool:
        return 0 <= at < len(runs) and runs[at][0] == _IDLE and widths[at] > len(word)

    for at, (mark, width) in enumerate(runs):
        if mark == _IDLE:
            continue
        labels = _labels(*mark)
        texts[at] = _span(labels, width, at > 0 and texts[at - 1][-1:].isalpha())
        too_long = [label for label in labels if label.isalpha() and len(label) > width]
        for word, side in product(too_long, (-1, 1)):
            if has_room(at + side, word):
                texts[at] = word + _bracket(width) if side < 0 else _bracket(width) + word
                widths[at + side] -= len(word)
                break
    return [
        (text, COLOURS[mark[1]]) if text else (" " * width, "")
        for (mark, _), width, text in zip(runs, widths, texts, strict=True)
    ]
