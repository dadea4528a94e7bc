"""A widget that shows what a pure function draws from a snapshot."""

from collections.abc import Callable
from itertools import islice, zip_longest
from typing import Generic, TypeVar

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.content import Content
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from gputop_llm.tui.drawing import Drawing as Drawing
from gputop_llm.tui.internals.painter import Painter
from gputop_llm.tui.look import BAD, Spans, spans

Shown = TypeVar("Shown")
Draw = Callable[[Shown, int, int], Drawing]
"""From a snapshot, a width and a height."""


def literal(text: Text | str) -> Content:
    """A plain string given to Textual would be read as markup."""
    return Content(text) if isinstance(text, str) else Content.from_rich_text(text)


_BLANK: Spans = []


class Panel(Widget, Generic[Shown]):
    def __init__(self, draw: Draw[Shown], id: str, depends: Callable[[Shown], object] | None = None) -> None:
        """`depends` picks what the drawing is made from; while that stays equal, nothing is redrawn."""
        super().__init__(id=id)
        self._draw, self._depends = draw, depends or (lambda snapshot: snapshot)
        self._latest: tuple[Shown] | None = None
        self._drawn_from: tuple[object] | None = None
        self._drawing = Drawing([])
        self._place = Region()
        self._painter = Painter(self)

    def show(self, snapshot: Shown, again: bool = False) -> None:
        self._latest, inputs = (snapshot,), (self._depends(snapshot),)
        if inputs == self._drawn_from and not again:
            return
        self._drawn_from, place = inputs, self.content_region
        if not place.width:
            return
        old, new = self._drawing, self._drawn(snapshot, *place.size)
        moved, self._drawing, self._place = place != self._place, new, place
        if new.subtitle != old.subtitle:
            self.border_subtitle = literal(new.subtitle)
        regrown = len(new.lines) != len(old.lines) and self.styles.is_auto_height
        if moved or regrown:
            self._painter.forget()
            self.border_title = self._title(new.title)
            self.refresh(layout=regrown)
            return
        self._send_changes(old, new, place)

    def _send_changes(self, old: Drawing, new: Drawing, place: Region) -> None:
        """Paint the cells that differ, or else have Textual draw the rows that do."""
        may_paint = self._painter.may_paint
        for row, (before, after) in enumerate(
            islice(zip_longest(old.lines, new.lines, fillvalue=_BLANK), place.height)
        ):
            same = before == after and getattr(before, "style", None) == getattr(after, "style", None)
            if same:
                continue
            y = place.y + row
            if not (may_paint and self._painter.row(place.x, y, place.width, spans(before), spans(after))):
                self.refresh(Region(0, row, place.width, 1))
        if not may_paint:
            self._painter.forget()
            if new.title != old.title:
                self.border_title = self._title(new.title)
            return
        if new.title != old.title and not self._painter.title(self._title(new.title)):
            self.refresh()
        self._painter.flush()

    def _drawn(self, snapshot: Shown, width: int, height: int) -> Drawing:
        try:
            return self._draw(snapshot, width, height)
        except (ArithmeticError, ValueError, LookupError) as error:
            # An impossible figure, as in an edited recording, costs one panel and not the month's watch.
            if self.app.is_headless:
                raise
            return Drawing([[(f"This cannot be drawn ({type(error).__name__}).", BAD)]])

    def _title(self, title: Text | str) -> Content:
        # A bare rule, unlike a box, leaves no space around its title.
        gap = "" if self.styles.border_left[0] or not title else " "
        return Content.assemble(gap, literal(title), gap)

    def on_resize(self) -> None:
        if self._latest:
            self.show(*self._latest, again=True)

    on_show = on_resize

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self._drawn(*self._latest, width, viewport.height).lines) if width and self._latest else 0

    def render_lines(self, crop: Region) -> list[Strip]:
        # Textual paints a new layout before it announces the sizes, which would give a frame of empty panels.
        if self.content_region != self._place:
            self.on_resize()
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        # Every segment needs a style: Textual's NO_COLOR filter crashes on one without.
        lines, base = self._drawing.lines, self.rich_style
        parts = spans(lines[y]) if y < len(lines) else []
        segments = [Segment(text, base + Style.parse(str(style))) for text, style in parts if text]
        return Strip(segments).adjust_cell_length(self.size.width, base)
