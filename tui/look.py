"""Colours and the small marks that every panel is drawn with.

The colours stay distinct on a 16-colour terminal, and a verdict's colour always has a word or a letter
beside it.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING

from rich.cells import cell_len, set_cell_size
from rich.style import Style
from rich.text import Text

from gputop_llm.core.roofline.verdict import Bound, label
from gputop_llm.core.text import one_line, printable

if TYPE_CHECKING:
    from rich.console import Console

BACKGROUND, BAR = "#0d1017", "#1b2030"
TEXT, MUTED, TRACK = "#e6e9ef", "#8f99ad", "#454d5f"
ACCENT, GOOD, BAD = "#7aa2f7", "#4ade80", "#ff5c5c"
WARM = "#fb923c"
SELECTED = f"bold reverse {ACCENT}"
COLOURS: dict[Bound | None, str] = {
    "memory": "#22d3ee",
    "compute": "#f56ef0",
    "overhead": "#fde047",
    "unknown": TEXT,
    None: MUTED,
}
LETTERS: dict[Bound | None, str] = {"memory": "M", "compute": "C", "overhead": "O", "unknown": "?", None: "·"}

Spans = list[tuple[str, str | Style]]
"""A line as pieces of text and their styles: many times cheaper than a Text, for what changes every frame."""


@cache
def _console() -> "Console":
    from rich.console import Console  # The first frame is drawn sooner without it.

    return Console()


def spans(line: Text | Spans) -> Spans:
    if isinstance(line, list):
        return line
    if not line.spans:
        return [(line.plain, str(line.style))]
    return [
        (part.text, str(part.style or "").replace("none", ""))
        for part in Text.assemble(line).render(_console())
    ]


def share(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def load_colour(fraction: float | None) -> str:
    """Grey when idle, then green, orange from half, and red from nine tenths."""
    if fraction is None or fraction < 0.05:
        return MUTED
    if fraction < 0.5:
        return GOOD
    return WARM if fraction < 0.9 else BAD


def badge(bound: Bound) -> Text:
    return Text(f" {label(bound).upper()} ", f"bold reverse {COLOURS[bound]}")


def muted(text: str) -> Text:
    return Text(text, MUTED)


def figure(value: str, unit: str = "", name: str = "") -> Text:
    """`TTFT 121 ms`, with the number standing out."""
    return Text.assemble(
        (f"{name} " if name else "", MUTED), (value, "bold"), (f" {unit}" if unit else "", MUTED)
    )


def bar_spans(fraction: float | None, width: int, colour: str, mark: str = "█") -> Spans:
    """Anything above zero shows; an overflow ends in a plus."""
    if fraction is None:
        return [("·" * width, TRACK)]
    filled = min(width, max(round(fraction * width), fraction > 0))
    return [
        (mark * (width - 1) + "+" if fraction > 1.005 else mark * filled, colour),
        ("─" * (width - filled), TRACK),
    ]


def bar(fraction: float | None, width: int, colour: str, mark: str = "█") -> Text:
    return Text.assemble(*bar_spans(fraction, width, colour, mark))


def padded(text: str, width: int) -> str:
    """Exactly `width` columns."""
    return (
        set_cell_size(text, width)
        if cell_len(text) <= width
        else set_cell_size(text, max(0, width - 1)) + "…"
    )


def fit(parts: Iterable[Text], width: int, gap: str = "   ") -> Text:
    """As many of the parts, in order, as the width holds whole."""
    line = Text()
    for part in parts:
        joined = Text.assemble(line, gap, part) if line else part
        if line and joined.cell_len > width:
            break
        line = joined
    return line


def cell(text: Text | str, width: int, right: bool = False) -> Text:
    """Exactly `width` columns of one line."""
    result = Text(one_line(text)) if isinstance(text, str) else text.copy()
    result.truncate(max(1, width), overflow="ellipsis")
    padding = " " * (width - result.cell_len)
    return Text.assemble(padding, result) if right else Text.assemble(result, padding)


def spread(left: Text, right: Text, width: int) -> Text:
    """One part at each end of a line; the left one gives way."""
    return Text.assemble(cell(left, width - right.cell_len - 1), " ", right)


def wrap(text: str, width: int, style: str = "") -> list[Text]:
    return wrap_text(Text(printable(text), style), width)


def wrap_text(text: Text, width: int) -> list[Text]:
    return list(text.wrap(_console(), max(1, width)))


def named_rows(rows: Sequence[tuple[str, str]], width: int, name_width: int = 11) -> list[Text]:
    """A name, and its text wrapped beside it."""
    return [
        Text.assemble(cell(muted("" if position else name), name_width), line)
        for name, text in rows
        for position, line in enumerate(wrap(text, width - name_width))
    ]
