"""Tables of plain spans, whose columns give way in a set order as the screen narrows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gputop_llm.tui.look import MUTED, Spans


class Column(NamedTuple):
    name: str
    width: int
    right: bool = True
    widest: int = 0
    """It grows up to this, if there is room to spare."""
    head: str | None = None
    """Where that is not its name."""


def fitted(columns: Sequence[Column], width: int, gap: int, first_to_go: Sequence[str]) -> list[Column]:
    """Drop columns until the rest fit, then share what is left among those that can grow."""
    kept = list(columns)

    def spare() -> int:
        return width - sum(column.width + gap for column in kept) + gap

    for name in first_to_go:
        if spare() >= 0:
            break
        kept = [column for column in kept if column.name != name]
    room = max(0, spare())
    wanted = sum(max(0, column.widest - column.width) for column in kept)
    for at, column in enumerate(kept):
        wish = max(0, column.widest - column.width)
        if wish:
            extra = min(wish, room * wish // wanted)
            kept[at] = column._replace(width=column.width + extra)
            room, wanted = room - extra, wanted - wish
    return kept


def heads(columns: Sequence[Column], gap: int, marked: Mapping[str, tuple[str, str]] | None = None) -> Spans:
    """`marked` gives some heads another text and style."""
    line: Spans = []
    for column in columns:
        plain = column.name if column.head is None else column.head
        text, style = (marked or {}).get(column.name, (plain, MUTED))
        text = text.rjust(column.width) if column.right else text.ljust(column.width)
        line.append((text[: column.width] + " " * gap, style))
    return line
