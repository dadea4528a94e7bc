"""The demo's panels: one large figure and one bar for each lane, and a caption."""

from typing import NamedTuple

from rich.text import Text

from gputop_llm.core.folds.race import Lane, RaceSnapshot
from gputop_llm.core.recommendation import grade
from gputop_llm.core.text import one_line
from gputop_llm.core.units import MISSING, number
from gputop_llm.reports.words.demo import Programme, announcement, captions
from gputop_llm.reports.words.pick import recommendation
from gputop_llm.tui import look
from gputop_llm.tui.look import cell
from gputop_llm.tui.panels import draw_race
from gputop_llm.tui.panels.big_figures import ROWS, big_figure
from gputop_llm.tui.widgets.panel import Drawing

_FIGURE_WIDTH = 30
_LEAST_BIG_WIDTH = 64
SIZE, SPEED, COST = 1, 2, 3


class DemoView(NamedTuple):
    race: RaceSnapshot
    programme: Programme
    page: int = 0
    """A caption's number; 0 is the race itself."""
    replay_s: float | None = None


class _Reading(NamedTuple):
    """What a lane shows on one page."""

    figure: str
    unit: str
    amount: float | None
    """For its bar."""
    note: str


def header(view: DemoView, width: int, height: int) -> Drawing:
    return draw_race.header(draw_race.RaceView(view.race, view.replay_s), width, height)


def _state(lane: Lane) -> str | None:
    if lane.error:
        return f"failed: {lane.error}"
    if lane.status in ("loading", "scoring") and lane.progress:
        return f"{lane.progress.stage} {lane.progress.amount}"
    return lane.status if lane.status in ("waiting", "loading", "stopped") else None


def _size(lane: Lane, race: RaceSnapshot) -> _Reading:
    shape = lane.run.model.shape if lane.run else None
    in_gb = any((each.size_bytes or 0) >= 1e9 for each in race.lanes)
    size, unit = look.share(lane.size_bytes, 1e9 if in_gb else 1e6), "GB" if in_gb else "MB"
    figure = MISSING if size is None else f"{size:.{int(in_gb and size < 100)}f}"
    note = f"{number(shape.bits_per_weight)} bits for each number" if shape else ""
    return _Reading(figure, unit, lane.size_bytes, note)


def _rate(lane: Lane) -> float | None:
    run = lane.run if lane.status == "streaming" else lane.finished_run
    return run.decode.tok_s if run else None


def _speed(lane: Lane, race: RaceSnapshot) -> _Reading:
    """Every lane has the same decimals and unit, so that a longer figure is a larger one."""
    rates = list(filter(None, map(_rate, race.lanes)))
    rate, decimals = _rate(lane), int(bool(rates) and min(rates) < 10 and max(rates) < 100)
    figure = MISSING if rate is None else f"{rate:.{decimals}f}"
    return _Reading(figure, "tokens a second", rate, "disturbed by other work" if lane.disturbed else "")


def _cost(lane: Lane, is_reference: bool, pick: str | None) -> _Reading:
    if lane.quality is None:
        return _Reading(MISSING, "tokens in 100 changed", None, "not scored")
    changed = 100 * (1 - lane.quality.top1_agreement)
    note = "the reference" if is_reference else f"{grade(lane.quality.kl_mean).replace('none', 'no')} damage"
    note += "   ← THE PICK" if lane.label == pick else ""
    return _Reading(f"{changed:.0f}", "tokens in 100 changed", changed, note)


def _racing(view: DemoView, lane: Lane, room: int) -> _Reading:
    """The bar is the answer's progress, and the note its newest words."""
    shown = [text for elapsed, text in lane.tokens if view.replay_s is None or elapsed <= view.replay_s]
    goal = view.race.max_tokens if lane.status == "streaming" else len(lane.tokens)
    speed = _speed(lane, view.race)
    note = speed.note or one_line("".join(shown))[-room:]
    return speed._replace(amount=len(shown) / max(1, goal), note=note)


def _readings(view: DemoView, room: int) -> tuple[list[_Reading], float]:
    """And the amount that fills a bar."""
    every = view.race.lanes
    if view.page == COST:
        pick = recommendation(view.race).label
        return [_cost(lane, lane is every[0], pick) for lane in every], 100
    if view.page == 0 and (view.race.running or view.replay_s is not None):
        return [_racing(view, lane, room) for lane in every], 1
    readings = [(_size if view.page == SIZE else _speed)(lane, view.race) for lane in every]
    return readings, max(filter(None, (reading.amount for reading in readings)), default=1)


def _lane_block(
    lane: Lane, reading: _Reading, full: float, colour: str, room: int, is_big: bool
) -> list[Text]:
    bar = look.bar(look.share(reading.amount, full), room, colour)
    label = Text(f" {one_line(lane.label)} ", f"bold reverse {colour}")
    note = Text(one_line(_state(lane) or reading.note), look.BAD if lane.error else "bold")
    if not is_big:
        figure = Text(f" {reading.figure} {reading.unit}", f"bold {colour}")
        return [Text.assemble(label, figure), bar, cell(note, room)]
    top = Text.assemble((reading.unit, f"bold {colour}"), "  ", label)
    thick = Text(bar.plain.replace("─", " "), colour) if reading.amount else Text()
    beside = [top, thick, bar, thick, note]
    return [
        Text.assemble((row.rjust(_FIGURE_WIDTH), colour), "   ", cell(line, room))
        for row, line in zip(big_figure(reading.figure), beside, strict=True)
    ]


def lanes(view: DemoView, width: int, height: int) -> Drawing:
    each = max(1, (height + 1) // max(1, len(view.race.lanes)))
    is_big = each > ROWS and width >= _LEAST_BIG_WIDTH
    room = max(1, width - _FIGURE_WIDTH - 3 if is_big else width)
    readings, full = _readings(view, room)
    lines: list[Text] = []
    for lane, reading, colour in zip(view.race.lanes, readings, draw_race.LANE_COLOURS, strict=False):
        block = _lane_block(lane, reading, full, colour, room, is_big)
        above = [Text()] * max(0, (each - len(block)) // 2)
        lines += [*above, *block, *[Text()] * each][:each]
    return Drawing(lines)


def caption(view: DemoView, width: int, height: int) -> Drawing:
    race = view.race
    if view.page:
        title, sentences = captions(race, view.programme)[view.page - 1]
        title = f"{view.page}  {title}"
    else:
        title = "One model, stored three ways"
        sentences = [f"{lane.label} failed. {lane.error}" for lane in race.lanes if lane.error][:1]
        if not any(lane.tokens for lane in race.lanes):
            sentences += announcement(view.programme)
        elif race.running:
            sentences.append("Each gets the same question, and the machine to itself.")
        else:
            sentences.append("Press 1, 2 and 3 to see what happened.")
    lines = [line for text in sentences for line in look.wrap(one_line(text), width, "bold")]
    return Drawing([Text(f" {title.upper()} ".ljust(width), f"bold reverse {look.ACCENT}"), *lines])
