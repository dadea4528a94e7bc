"""A widget that shows what a pure function draws from a snapshot."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from rich.segment import Segment
from rich.text import Text
from textual.content import Content
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget


class Drawing(NamedTuple):
    lines: list[Text]
    title: Text | str = ""
    subtitle: Text | str = ""


Shown = TypeVar("Shown")
Draw = Callable[[Shown, int, int], Drawing]
"""From a snapshot, a width and a height."""


def to_strip(widget: Widget, line: Text, width: int) -> Strip:
    # Every segment needs a style: Textual's NO_COLOR filter crashes on one without.
    base = widget.rich_style
    segments = Segment.apply_style(Text.assemble(line).render(widget.app.console), base)
    return Strip(segments).adjust_cell_length(width, base)


def literal(text: Text | str) -> Content:
    """A plain string given to Textual would be read as markup."""
    return Content(text) if isinstance(text, str) else Content.from_rich_text(text)


def set_title(widget: Widget, title: Text | str) -> None:
    # A bare rule, unlike a box, leaves no space around its title.
    gap = "" if widget.styles.border_left[0] or not title else " "
    widget.border_title = Content.assemble(gap, literal(title), gap)


class Panel(Widget, Generic[Shown]):
    def __init__(self, draw: Draw[Shown], id: str, depends: Callable[[Shown], object] | None = None) -> None:
        """`depends` picks what the drawing is made from; while that stays equal, nothing is redrawn."""
        super().__init__(id=id)
        self._draw, self._depends = draw, depends or (lambda snapshot: snapshot)
        self._latest: tuple[Shown] | None = None
        self._drawn_from: tuple[object, int, int] | None = None
        self._drawing = Drawing([])

    def show(self, snapshot: Shown) -> None:
        self._latest = (snapshot,)
        width, height = self.size
        inputs = (self._depends(snapshot), width, height)
        if not width or inputs == self._drawn_from:
            return
        old, new = self._drawing, self._draw(snapshot, width, height)
        resized = self._drawn_from is None or self._drawn_from[1] != width
        self._drawn_from, self._drawing = inputs, new
        if new.title != old.title or resized:
            set_title(self, new.title)
        if new.subtitle != old.subtitle:
            self.border_subtitle = literal(new.subtitle)
        if len(new.lines) != len(old.lines):
            self.refresh(layout=True)
            return
        # Only changed lines cross the SSH link.
        for row, (before, after) in enumerate(zip(old.lines, new.lines, strict=True)):
            if before != after or before.style != after.style:
                self.refresh(Region(0, row, width, 1))

    def on_resize(self) -> None:
        if self._latest:
            self.show(*self._latest)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self._draw(*self._latest, width, viewport.height).lines) if width and self._latest else 0

    def render_line(self, y: int) -> Strip:
        lines = self._drawing.lines
        return to_strip(self, lines[y] if y < len(lines) else Text(), self.size.width)
