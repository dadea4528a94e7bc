"""Draw the README's animation, and a still of the race, from two recordings. The screens are the app's own.

.venv/bin/python scripts/animate.py [--run FILE] [--race FILE] [--out FOLDER]
"""

import argparse
import asyncio
import contextlib
import math
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont
from rich.cells import cell_len
from rich.style import Style
from textual.pilot import Pilot

from gputop_llm.core import events as ev
from gputop_llm.core.errors import Problem
from gputop_llm.core.folds.race import RaceSnapshot
from gputop_llm.core.folds.state import State
from gputop_llm.store.recording import Recording, folded
from gputop_llm.tui.app import THEME, GputopApp
from gputop_llm.tui.controller import view_only
from gputop_llm.tui.monitor.view import View
from gputop_llm.tui.panels.draw_race import RaceView
from gputop_llm.tui.screens.dashboard import Dashboard
from gputop_llm.tui.screens.race import RaceScreen

DOCS = Path(__file__).parents[1] / "docs"
COLUMNS, ROWS = 132, 44
CELL_WIDTH, CELL_HEIGHT, FONT_SIZE, MARGIN = 8, 16, 13, 10
FRAME_S = 0.2
DASHBOARD_HOLD_S, RACE_HOLD_S = 3, 6
COLOURS = 96
# The column and row of each dot of a braille character, by bit.
BRAILLE_DOTS = ((0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3))
Colour = tuple[int, int, int] | str


class Frame(NamedTuple):
    picture: Image.Image
    seconds: float


class RaceAt(RaceScreen):
    """The race's own replay, on our clock."""

    def __init__(self, race: RaceSnapshot) -> None:
        super().__init__(view_only(lambda: race), replays=False)
        self.view = RaceView(race)

    def _view(self) -> RaceView:
        return self.view


@cache
def font(bold: bool) -> ImageFont.FreeTypeFont:
    command = ["fc-match", "--format=%{file}", "DejaVu Sans Mono" + ":bold" * bold]
    path = subprocess.check_output(command, text=True) if shutil.which("fc-match") else ""
    if "DejaVuSansMono" not in path:
        raise SystemExit("This needs fontconfig and DejaVu Sans Mono, such as Debian's fonts-dejavu-core.")
    return ImageFont.truetype(path, FONT_SIZE)


@cache
def glyph(character: str, bold: bool) -> Image.Image:
    """A mask. Braille and blocks are drawn by hand, as terminals do, so that they fill their cell."""
    mask = Image.new("L", (CELL_WIDTH * max(1, cell_len(character)), CELL_HEIGHT))
    draw, code = ImageDraw.Draw(mask), ord(character)
    if 0x2800 <= code <= 0x28FF:
        for bit, (column, row) in enumerate(BRAILLE_DOTS):
            if code >> bit & 1:
                draw.rectangle((1 + 4 * column, 1 + 4 * row, 2 + 4 * column, 2 + 4 * row), 255)
    elif "▁" <= character <= "█":
        draw.rectangle((0, CELL_HEIGHT - (code - 0x2580) * CELL_HEIGHT // 8, CELL_WIDTH, CELL_HEIGHT), 255)
    elif "▉" <= character <= "▏":
        draw.rectangle((0, 0, (0x2590 - code) * CELL_WIDTH // 8 - 1, CELL_HEIGHT), 255)
    else:
        draw.text((0, 0), character, 255, font(bold))
    return mask


def colours(style: Style) -> tuple[Colour, Colour]:
    ink: Colour = style.color.get_truecolor() if style.color else str(THEME.foreground)
    paper: Colour = style.bgcolor.get_truecolor() if style.bgcolor else str(THEME.background)
    return (paper, ink) if style.reverse else (ink, paper)


async def picture(app: GputopApp, pilot: Pilot[None]) -> Image.Image:
    # A panel's height follows from its drawing, and its drawing from the layout.
    for _ in range(2):
        app.show_latest()
        await pilot.pause()
    size = (COLUMNS * CELL_WIDTH + 2 * MARGIN, ROWS * CELL_HEIGHT + 2 * MARGIN)
    image = Image.new("RGB", size, THEME.background)
    for row, strip in enumerate(app.screen._compositor.render_strips()):
        left, top = MARGIN, MARGIN + row * CELL_HEIGHT
        for segment in strip:
            style = segment.style or Style()
            ink, paper = colours(style)
            image.paste(paper, (left, top, left + segment.cell_length * CELL_WIDTH, top + CELL_HEIGHT))
            for character in segment.text:
                image.paste(ink, (left, top), glyph(character, bool(style.bold)))
                left += cell_len(character) * CELL_WIDTH
    return image


def moments(start: float, end: float) -> list[float]:
    return [*(start + step * FRAME_S for step in range(math.ceil((end - start) / FRAME_S))), end]


async def dashboard_frames(events: list[ev.Event]) -> list[Frame]:
    """From the first token to the end of the last answer, at the recorded pace."""
    times = [event.t for event in events if isinstance(event, ev.Token | ev.RunEnded)]
    if not times:
        raise Problem("The recording of the run has no answer in it.")
    state, frames, applied = State(), [], 0
    controller = view_only(state.snapshot)
    controller.take_unsent = lambda: None
    app = GputopApp(Dashboard(controller, None, view=View(live=False)))
    async with app.run_test(size=(COLUMNS, ROWS)) as pilot:
        for now in moments(times[0] + FRAME_S, times[-1]):
            while applied < len(events) and events[applied].t <= now:
                state.apply(events[applied])
                applied += 1
            frames.append(Frame(await picture(app, pilot), FRAME_S))
    return [*frames[:-1], frames[-1]._replace(seconds=DASHBOARD_HOLD_S)]


async def race_frames(race: RaceSnapshot) -> list[Frame]:
    """The lanes together, at their recorded pace, and then the result."""
    if not race.lanes:
        raise Problem("The recording of the race has no race in it.")
    screen, frames = RaceAt(race), []
    app = GputopApp(screen)
    async with app.run_test(size=(COLUMNS, ROWS)) as pilot:
        for now in moments(0, race.longest_s):
            screen.view = RaceView(race, now)
            frames.append(Frame(await picture(app, pilot), FRAME_S))
        screen.view = RaceView(race)
        return [*frames, Frame(await picture(app, pilot), RACE_HOLD_S)]


def shared_palette(frames: list[Frame]) -> Image.Image:
    """With one palette, a pixel that stays is not stored again."""
    samples = [*frames[:: max(1, len(frames) // 8)], frames[-1]]
    width, height = frames[0].picture.size
    sheet = Image.new("RGB", (width, height * len(samples)))
    for index, frame in enumerate(samples):
        sheet.paste(frame.picture, (0, index * height))
    return sheet.quantize(COLOURS, Image.Quantize.FASTOCTREE)


def save(frames: list[Frame], folder: Path) -> None:
    palette = shared_palette(frames)
    first, *rest = (frame.picture.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations = [round(1000 * frame.seconds) for frame in frames]
    first.save(
        folder / "demo.gif", save_all=True, append_images=rest, duration=durations, loop=0, optimize=True
    )
    rest[-1].save(folder / "race.png", optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", default=str(DOCS / "recordings" / "run.jsonl"))
    parser.add_argument("--race", default=str(DOCS / "recordings" / "race.jsonl"))
    parser.add_argument("--out", type=Path, default=DOCS)
    args = parser.parse_args()
    try:
        with contextlib.closing(Recording(args.run)) as run, contextlib.closing(Recording(args.race)) as race:
            events, raced = list(run.events()), folded(race)[0].race.snapshot()
        save(asyncio.run(dashboard_frames(events)) + asyncio.run(race_frames(raced)), args.out)
    except Problem as problem:
        raise SystemExit(str(problem)) from None
    print(f"{args.out / 'demo.gif'}: {(args.out / 'demo.gif').stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
