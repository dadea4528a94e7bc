"""The monitor's first frame, drawn from its own panels while Textual is still to be imported.

It repeats what app.tcss says of those panels, and a test compares the two cell by cell. The key bar stays
empty until the keys work.
"""

import os
import sys
import termios
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len, set_cell_size
from rich.color import ColorSystem
from rich.style import Style
from rich.text import Text

from gputop_llm.core.display import Display
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.tui.drawing import Drawing
from gputop_llm.tui.look import BACKGROUND, BAR, MUTED, TEXT, TRACK, Spans
from gputop_llm.tui.monitor.draw_card import card_charts, header
from gputop_llm.tui.monitor.draw_gpus import gpu_table
from gputop_llm.tui.monitor.draw_processes import process_table
from gputop_llm.tui.monitor.layout import heights
from gputop_llm.tui.monitor.view import View, picture
from gputop_llm.tui.panels.columns import without_braille

if TYPE_CHECKING:
    from gputop_llm.tui.controller import Controller

# With a slower driver, the time is better spent on importing Textual.
_FIRST_SAMPLE_S = 0.2
_SMALLEST = (60, 22)
_BOXED_FROM = (110, 38)
_INPUT_MODES, _LOCAL_MODES = 0, 3
_OPEN, _CLOSE = "\x1b[?1049h\x1b[?25l", "\x1b[?1049l\x1b[?25h"


def _spans(line: Text | Spans | str) -> Spans:
    """As `look.spans`, but without Rich's console, which only a note that wraps needs."""
    if isinstance(line, list):
        return line
    text = Text(line) if isinstance(line, str) else line
    styles = [str(text.style)] * len(text)
    for start, end, style in text.spans:
        styles[start:end] = [f"{under} {style}" for under in styles[start:end]]
    runs = groupby(zip(text.plain, styles, strict=True), key=lambda cell: cell[1])
    return [("".join(mark for mark, _ in run), style) for style, run in runs]


def _filled(line: Spans, width: int, filler: tuple[str, str] = (" ", "")) -> Spans:
    """Exactly `width` columns."""
    parts: Spans = []
    for text, style in line:
        shown = set_cell_size(text, width) if cell_len(text) > width else text
        parts.append((shown, style))
        width -= cell_len(shown)
    return [*parts, (filler[0] * width, filler[1])]


def _label(text: Text | str) -> Spans:
    parts = [(part, f"{MUTED} {style}") for part, style in _spans(text)]
    return [(" ", ""), *parts, (" ", "")] if text else []


def _framed(drawing: Drawing, width: int, height: int, is_boxed: bool) -> list[Spans]:
    """A panel in a box, or under a rule."""
    rule, side = ("─", TRACK), ("│" * is_boxed, TRACK)
    inner_width, inner_height = (width - 4, height - 2) if is_boxed else (width - 2, height - 1)
    lines = [*drawing.lines, *[Text()] * inner_height][:inner_height]
    body: list[Spans] = [
        [side, (" ", ""), *_filled(_spans(line), inner_width), (" ", ""), side] for line in lines
    ]
    if not is_boxed:
        return [_filled([rule, *_label(drawing.title)], width, rule), *body]
    top: Spans = [("╭─", TRACK), *_filled(_label(drawing.title), inner_width, rule), ("─╮", TRACK)]
    subtitle = _filled(_label(drawing.subtitle)[::-1], inner_width, rule)[::-1]
    return [top, *body, [("╰─", TRACK), *subtitle, ("─╯", TRACK)]]


def _rows(snapshot: Snapshot, view: View, width: int, height: int) -> list[Spans]:
    shown, room = picture(snapshot, view), height - 2
    is_boxed = width >= _BOXED_FROM[0] and height >= _BOXED_FROM[1]
    inner_width, frame = (width - 4, 2) if is_boxed else (width - 2, 1)
    gpus, charts = heights(shown, inner_width, room, frame)
    processes = room - gpus - charts if shown.gpus else 0
    bar: Spans = [(" ", ""), *_spans(header(shown, width - 2, 1).lines[0])]
    rows: list[Spans] = [[(text, f"on {BAR} {style}") for text, style in _filled(bar, width)]]
    for draw, lines in ((gpu_table, gpus), (card_charts, charts), (process_table, processes)):
        if lines >= frame:
            rows += _framed(draw(shown, inner_width, lines - frame), width, lines, is_boxed)
    return [*rows, *[_filled([], width)] * height][:height]


def _colour_system() -> ColorSystem:
    """By the rule of Rich's console."""
    if os.environ.get("COLORTERM", "").strip().lower() in ("truecolor", "24bit"):
        return ColorSystem.TRUECOLOR
    has_256 = os.environ.get("TERM", "").strip().lower().rpartition("-")[2] in ("256color", "kitty")
    return ColorSystem.EIGHT_BIT if has_256 else ColorSystem.STANDARD


def frame_text(snapshot: Snapshot, view: View, display: Display, width: int, height: int) -> str:
    """The whole screen, with its escape sequences."""
    system, out = _colour_system(), []
    for number, row in enumerate(_rows(snapshot, view, width, height), start=1):
        out.append(f"\x1b[{number};1H")
        for style, run in groupby((part for part in row if part[0]), key=lambda part: part[1]):
            text = "".join(text for text, _ in run)
            out.append(Style.parse(f"{TEXT} on {BACKGROUND} {style}").render(text, color_system=system))
    if display.ascii:
        from gputop_llm.reports.ascii import to_ascii

        return to_ascii("".join(out))
    return without_braille("".join(out)) if display.blocks else "".join(out)


def _first_readings(controller: "Controller") -> Snapshot | None:
    deadline, changed = time.monotonic() + _FIRST_SAMPLE_S, threading.Event()
    while (snapshot := controller.snapshot()).sample is None:
        changed.clear()
        controller.on_next_change(changed.set)
        if not changed.wait(deadline - time.monotonic()):
            return None
    has_message = snapshot.failure or snapshot.notice or snapshot.sensor_note
    return None if has_message else snapshot


def _early_text(controller: "Controller", view: View, display: Display) -> str | None:
    """None where only Textual can draw it right, or where a second whole screen would be slow to send."""
    width, height = os.get_terminal_size(sys.stderr.fileno())
    is_too_small = width < _SMALLEST[0] or height < _SMALLEST[1]
    if is_too_small or not display.colour or display.light or display.low_bandwidth:
        return None
    snapshot = _first_readings(controller)
    try:
        return frame_text(snapshot, view, display, width, height) if snapshot else None
    except (ArithmeticError, ValueError, LookupError):
        return None  # Its panel will say so.


@contextmanager
def _keys_held() -> Iterator[list[Any]]:
    """Keys wait for the app as they were typed, and are not echoed over the frame. Ctrl+C still ends it."""
    usual, held = termios.tcgetattr(0), termios.tcgetattr(0)
    held[_INPUT_MODES] &= ~(termios.ICRNL | termios.IXON)
    held[_LOCAL_MODES] &= ~(termios.ECHO | termios.ICANON | termios.IEXTEN)
    try:
        termios.tcsetattr(0, termios.TCSANOW, held)
        yield usual
    finally:
        with suppress(termios.error):  # The terminal has gone.
            termios.tcsetattr(0, termios.TCSANOW, usual)


@contextmanager
def first_frame(controller: "Controller", view: View, display: Display) -> Iterator[list[Any] | None]:
    """If it opens the alternate screen, which the app must then take over, it gives the terminal's modes."""
    text = _early_text(controller, view, display)
    if text is None:
        yield None
        return
    try:
        with _keys_held() as usual_modes:
            print(_OPEN + text, end="", file=sys.stderr, flush=True)
            yield usual_modes
    except BaseException:
        print(_CLOSE, end="", file=sys.stderr, flush=True)
        raise
