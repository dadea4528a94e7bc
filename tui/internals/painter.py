"""Sending a panel's changed cells straight to the terminal.

Textual repaints by whole lines, through layers that cost more than everything else a monitor does. While
nothing can cover a panel, this writes the few cells that differ, and only tells Textual to forget its copy.
If a private part that this needs is missing, `may_paint` is false and Textual draws the panel itself.
"""

import re
from typing import Any, NamedTuple

from rich.color import ColorSystem
from rich.console import COLOR_SYSTEMS
from rich.segment import Segment
from rich.style import Style
from textual.content import Content
from textual.errors import NoWidget
from textual.geometry import Region
from textual.widget import Widget

from gputop_llm.tui.internals.app_base import has_parts
from gputop_llm.tui.look import Spans

# Repeating this many unchanged cells is shorter than moving the cursor past them.
_WORTH_A_MOVE = 5
_RESET = "\x1b[0m"
# All but Latin, Greek, Cyrillic and the marks that panels are drawn with.
_MAYBE_NOT_ONE_CELL = re.compile(
    "[^ -~\\xa0-\\xac\\xae-\\u02af\\u0370-\\u0482\\u2010-\\u2027\\u2190-\\u22ff"
    "\\u2500-\\u25fc\\u2800-\\u28ff]"
)


class _Code(NamedTuple):
    """A style's escape sequences. Most styles differ only in colour, which is then all that is sent."""

    backdrop: str
    """The background, with bold and the like."""
    colour: str


def _cells(spans: Spans, width: int) -> tuple[str, list[Any]]:
    styles: list[Any] = []
    for text, style in spans:
        styles += [style] * len(text)
    line = "".join([text for text, _ in spans])
    return line.ljust(width)[:width], (styles + [""] * (width - len(styles)))[:width]


class Painter:
    def __init__(self, widget: Widget) -> None:
        self._widget = widget
        self._codes: dict[Any, _Code] = {}
        self._out: list[str] = []
        self._style: Any = None
        self._backdrop: str | None = None
        self._top_row: Spans | None = None

    @property
    def may_paint(self) -> bool:
        widget, app = self._widget, self._widget.app
        # An app that has ended has given the terminal back, though its widgets still lose their focus.
        if app.is_headless or not app.is_running or not self._has_private_parts():
            return False
        is_covered = widget.screen is not app.screen or app._notifications or widget.screen._layout_required
        return bool(app._driver and not is_covered and self._in_sight.width == widget.region.width)

    @property
    def _in_sight(self) -> Region:
        """The part of the panel that its container has not scrolled away."""
        try:
            return self._widget.screen.find_widget(self._widget).visible_region
        except NoWidget:
            return Region()

    def _has_private_parts(self) -> bool:
        widget = self._widget
        return (
            has_parts(widget.app, "_driver", "_notifications")
            and has_parts(widget.screen, "_layout_required")
            and has_parts(widget, "_styles_cache", "_border_title")
            and has_parts(widget._styles_cache, "clear")
        )

    def forget(self) -> None:
        """Drop what is known of the title row, after Textual has drawn the panel by itself."""
        self._top_row = None

    def row(self, x: int, y: int, width: int, old: Spans, new: Spans) -> bool:
        """Queue the cells that differ. Return False instead if some are wide or combining characters."""
        if not self._in_sight.contains(x, y):
            return True
        if (
            len(old) == len(new) == 1
            and (old[0][0] + new[0][0]).isascii()
            and "reverse" not in f"{old[0][1]}{new[0][1]}"
        ):
            # A line of text that has scrolled shares nothing with the last.
            self._use(new[0][1])
            self._out += (f"\x1b[{y + 1};{x + 1}H", new[0][0].ljust(len(old[0][0]))[:width])
            return True
        (before, were), (after, are) = _cells(old, width), _cells(new, width)
        if _MAYBE_NOT_ONE_CELL.search(before + after):
            return False
        if were == are:
            changed = [at for at, (was, mark) in enumerate(zip(before, after, strict=True)) if was != mark]
        else:
            # A blank shows its style only when reversed.
            changed = [
                at
                for at, (was, mark, old_style, style) in enumerate(zip(before, after, were, are, strict=True))
                if was != mark or (old_style != style and (mark != " " or "reverse" in f"{old_style}{style}"))
            ]
        out, cursor = self._out, -_WORTH_A_MOVE
        for at in changed:
            if at - cursor >= _WORTH_A_MOVE or any(style != self._style for style in are[cursor:at]):
                out.append(f"\x1b[{y + 1};{x + at + 1}H" if cursor < 0 else f"\x1b[{at - cursor}C")
                cursor = at
            out.append(after[cursor:at])
            self._use(are[at])
            out.append(after[at])
            cursor = at + 1
        return True

    def _use(self, style: str | Style) -> None:
        if style != self._style:
            code = self._codes.get(style) or self._code(style)
            if code.backdrop != self._backdrop or not code.colour:
                self._out.append(_RESET + code.backdrop)
            self._out.append(code.colour)
            self._style, self._backdrop = style, code.backdrop

    def title(self, title: Content) -> bool:
        widget = self._widget
        region = widget.region

        def top_row() -> Spans:
            return [
                (part.text, part.style or "")
                for part in widget.render_lines(Region(0, 0, region.width, 1))[0]
            ]

        old = self._top_row or top_row()
        widget._border_title = title
        widget._styles_cache.clear()
        self._top_row = top_row()
        return self.row(region.x, region.y, region.width, old, self._top_row)

    def flush(self) -> None:
        self._widget._styles_cache.clear()
        if self._out and self._widget.app._driver:
            self._widget.app._driver.write("".join(self._out) + _RESET)
        self._out, self._style, self._backdrop = [], None, None

    def _code(self, name: str | Style) -> _Code:
        """The escape sequence for a style, after the filters that Textual's own output goes through."""
        widget = self._widget
        segments = [Segment("x", widget.rich_style + (Style.parse(name) if isinstance(name, str) else name))]
        if isinstance(name, str):  # A border's Style has been through the filters already.
            for line_filter in widget.get_line_filters():
                segments = line_filter.apply(segments, widget.background_colors[1])
        system = COLOR_SYSTEMS.get(widget.app.console.color_system or "", ColorSystem.STANDARD)
        style = segments[0].style or Style()
        backdrop, colour = style.without_color + Style(bgcolor=style.bgcolor), Style(color=style.color)
        self._codes[name] = _Code(
            *(part.render("x", color_system=system).partition("x")[0] for part in (backdrop, colour))
        )
        return self._codes[name]
