"""What a page is made of. Every string here is plain text; only the templates hold markup."""

from collections.abc import Sequence
from typing import NamedTuple

from gputop_llm.reports.html.charts import Bars, Plot, Stack


class Sentences(NamedTuple):
    lines: Sequence[str]
    muted: bool = False


class Facts(NamedTuple):
    rows: Sequence[Sequence[str]]
    """Each is a name and a text."""
    title: str = ""


class Table(NamedTuple):
    rows: Sequence[Sequence[str]]
    """The headings come first."""
    title: str = ""
    left: int = 1
    """The columns after this many hold figures."""
    chosen: int | None = None
    """The row to stress, counted from 0 after the headings."""


class Piece(NamedTuple):
    text: str
    tone: str = ""
    hint: str = ""


class Passage(NamedTuple):
    """Text from a user or a model, or a command, with its spacing kept."""

    pieces: Sequence[Piece]
    title: str = ""
    legend: Sequence[Piece] = ()


class Columns(NamedTuple):
    """Side by side where there is room."""

    blocks: Sequence["Block | None"]


Block = Sentences | Facts | Table | Passage | Columns | Bars | Plot | Stack


class Section(NamedTuple):
    title: str
    blocks: Sequence[Block | None]
    """A section with nothing to show is left out."""


class Tile(NamedTuple):
    name: str
    value: str
    unit: str = ""
    note: str = ""
    tone: str = ""


class Page(NamedTuple):
    kind: str
    title: str
    subtitle: str = ""
    lead: Sequence[str] = ()
    """The finding, and then the sentences that support it."""
    tiles: Sequence[Tile] = ()
    sections: Sequence[Section] = ()
    cautions: Sequence[str] = ()
    """Shown before the finding."""
    origin: str = ""
    """The program's version and a date."""


NO_TEXT = "Prompts and answers are left out (--no-text)."


def passage(title: str, text: str) -> Passage | None:
    return Passage([Piece(text)], title) if text else None


def sentences(*lines: str | None, muted: bool = False) -> Sentences | None:
    present = [line for line in lines if line]
    return Sentences(present, muted) if present else None
