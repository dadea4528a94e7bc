"""The race screen's panels."""

from itertools import zip_longest
from typing import NamedTuple

from rich.text import Text

from gputop_llm.core.folds.race import Lane, RaceSnapshot
from gputop_llm.core.recommendation import NO_DAMAGE_KL
from gputop_llm.core.text import one_line, printable
from gputop_llm.core.units import counted, number
from gputop_llm.reports.words.pick import pick_sentences
from gputop_llm.reports.words.race import (
    DISTURBED_MARK,
    LEGEND,
    columns,
    conclusion,
    damage_notes,
    rounding_mark,
)
from gputop_llm.tui import look
from gputop_llm.tui.look import cell, muted
from gputop_llm.tui.panels.draw_verdict import loading_time
from gputop_llm.tui.panels.plot import LogCanvas, decades
from gputop_llm.tui.widgets.panel import Drawing

LANE_COLOURS = (look.TEXT, look.GOOD, "#fb923c", look.ACCENT, "#c4b5fd", "#fda4af")
_DEPARTURE = "»"
_COLUMN_WIDTH = 36
# On a narrow screen the table gives these up, in this order; the full report has them all.
_DISPENSABLE = (
    "KL p99",
    "perplexity",
    "J/tok",
    "KL",
    "GB/s",
    "TTFT",
    "prefill",
    "memory",
    "bpw",
    "same%",
    "size",
    "bound",
)


class RaceView(NamedTuple):
    race: RaceSnapshot
    replay_s: float | None = None
    """How far the replay has got; None outside one."""
    recorded: bool = False


def header(view: RaceView, width: int, height: int) -> Drawing:
    race = view.race
    if view.replay_s is not None:
        state = Text(f" REPLAY at the recorded pace, {view.replay_s:.1f} s ", f"bold reverse {look.ACCENT}")
    elif race.running:
        started = sum(lane.status != "waiting" for lane in race.lanes)
        state = Text(
            f" {'' if view.recorded else 'LIVE, '}lane {max(1, started)} of {len(race.lanes)} ",
            f"bold reverse {look.GOOD}",
        )
    else:
        state = muted("stopped" if any(lane.status == "stopped" for lane in race.lanes) else "finished")
    title = Text.assemble(("Race  ", f"bold {look.ACCENT}"), (one_line(race.prompt[:500]), "bold"))
    return Drawing([look.spread(title, state, width)])


def _lane_text(lane: Lane, count: int, colour: str) -> Text:
    """Muted as far as it agrees with the reference, and in the lane's colour from there."""
    texts = [text for _, text in lane.tokens[:count]]
    split = lane.departs_at if lane.departs_at is not None and lane.departs_at < count else count
    same, own = (printable("".join(part)) for part in (texts[:split], texts[split:]))
    if colour == LANE_COLOURS[0]:
        return Text(same)
    return Text.assemble(
        (same, look.MUTED), (_DEPARTURE if split < count else "", f"bold reverse {colour}"), (own, colour)
    )


def _lane_state(lane: Lane, count: int, replaying: bool) -> Text:
    if lane.status in ("loading", "scoring") and lane.progress:
        # The time first: a narrow lane cuts the end of a long stage.
        parts = (loading_time(lane.snapshot), lane.progress.stage, lane.progress.amount)
        return muted(one_line(" ".join(filter(None, parts))))
    if lane.status in ("waiting", "loading", "failed", "stopped"):
        return Text(lane.status, look.BAD if lane.status == "failed" else look.MUTED)
    departed = lane.departs_at is not None and lane.departs_at < count
    if replaying and count == len(lane.tokens) and count:
        return Text(f"done in {lane.tokens[-1][0]:.1f} s", "bold")
    return muted(
        f"{_DEPARTURE} at token {(lane.departs_at or 0) + 1}" if departed else counted(count, "token")
    )


def _lane_block(view: RaceView, index: int, width: int, height: int, label_width: int) -> list[Text]:
    race = view.race
    lane, colour, replay_s = race.lanes[index], LANE_COLOURS[index], view.replay_s
    count = len(lane.tokens) if replay_s is None else sum(elapsed <= replay_s for elapsed, _ in lane.tokens)
    rates = [each.run.decode.tok_s if each.run else None for each in race.lanes]
    rate, fastest = rates[index], max(filter(None, rates), default=1.0)
    # The bar is progress while tokens flow, and speed once they have stopped.
    flowing = replay_s is not None or lane.status == "streaming"
    goal = len(lane.tokens) if replay_s is not None else race.max_tokens
    share = count / max(1, goal) if flowing else (rate or 0) / fastest
    name = Text.assemble(cell(Text(one_line(lane.label), f"bold {colour}"), label_width), " ")
    mark = (DISTURBED_MARK if lane.disturbed else " ", f"bold {look.BAD}")
    speed = Text.assemble((f"{number(rate):>6}", f"bold {colour}"), muted(" tok/s"), mark)
    state = _lane_state(lane, count, replay_s is not None)
    body = Text(one_line(lane.error), look.BAD) if lane.error else _lane_text(lane, count, colour)
    room = width - name.cell_len - speed.cell_len
    if height == 1:
        tail = Text(" ").join(body.split("\n"))
        shown = tail[-(room - 1) :] if flowing else state
        return [Text.assemble(name, speed, cell(shown, room))]
    if width >= 60 and lane.status == "loading":
        # A stage needs more room than a count: it may hold the size of a download.
        top = [Text.assemble(name, speed, cell(state, room))]
    elif width >= 60:
        top = [Text.assemble(name, speed, look.bar(share, room - 25, colour), " ", cell(state, 24))]
    else:
        top = [look.spread(name, speed, width), look.bar(share, width, colour), state, Text()][
            : max(1, height - 2)
        ]
    lines, rows = look.wrap_text(body, width), height - len(top)
    if rows < 6:
        lines = [line for line in lines if line.plain.strip()]
    # At rest, show the departure; in motion, the newest text.
    departure = next((row for row, line in enumerate(lines) if _DEPARTURE in line.plain), 0)
    start = len(lines) if flowing else max(0, departure - (rows - 1) // 2)
    start = max(0, min(start, len(lines) - rows))
    return [*top, *lines[start : start + rows]]


def lanes(view: RaceView, width: int, height: int) -> Drawing:
    count = len(view.race.lanes)
    title = Text.assemble(
        "Lanes", muted(f"  measured one at a time; {_DEPARTURE} is where a lane leaves the first")
    )
    if not count:
        return Drawing([], title)
    label_width = min(20, max(Text(lane.label).cell_len for lane in view.race.lanes))
    if width >= count * _COLUMN_WIDTH and height >= 12:
        each = min(59, (width - 3 * (count - 1)) // count)
        blocks = [_lane_block(view, index, each, height, label_width) for index in range(count)]
        rows = list(zip_longest(*blocks, [Text()] * height, fillvalue=Text()))
        return Drawing(
            [Text(" │ ", look.TRACK).join(_plain_cell(part, each) for part in row[:-1]) for row in rows],
            title,
        )
    each = max(1, height // count)
    blocks = [_lane_block(view, index, width, each, label_width) for index in range(count)]
    return Drawing([line for block in blocks for line in [*block, *[Text()] * each][:each]], title)


def _plain_cell(line: Text, width: int) -> Text:
    """In the text's own colour, whatever it is joined with."""
    return Text.assemble(cell(line, width), style=look.TEXT)


def _marked_label(lane: Lane, style: str, width: int) -> Text:
    """A label that is too long is cut before its mark."""
    label, mark = Text(one_line(lane.label), style), rounding_mark(lane)
    label.truncate(width - len(mark), overflow="ellipsis")
    return cell(label.append(mark), width)


def _table_lines(race: RaceSnapshot, width: int, errors: bool, only: tuple[str, ...] = ()) -> list[Text]:
    texts = {
        column.name: [column.text(lane) for lane in race.lanes]
        for column in columns(errors)
        if not only or column.name in only
    }
    label_width = min(20, max(4, *(Text(lane.label + rounding_mark(lane)).cell_len for lane in race.lanes)))

    def size(name: str) -> int:
        return max(len(name), *map(len, texts[name]))

    def spare() -> int:
        return width - label_width - sum(size(name) + 1 for name in texts)

    if errors and spare() < len(texts) and not only:
        return _table_lines(race, width, errors=False)
    # A column with no figure in it is the first to go.
    for name in sorted(_DISPENSABLE, key=lambda name: set(texts.get(name, "")) != {"-"}):
        if spare() < 0:
            texts.pop(name, None)
    gap = " " * (1 + min(2, max(0, spare() // len(texts))))
    lines = [muted(gap.join(["lane".ljust(label_width), *(name.rjust(size(name)) for name in texts)]))]
    for row, lane in enumerate(race.lanes):
        bound = lane.run.decode.verdict.bound if lane.run else None
        styles = {"decode": "bold", "bound": look.COLOURS[bound]}
        figures = (Text(texts[name][row].rjust(size(name)), styles.get(name, "")) for name in texts)
        label = _marked_label(lane, f"bold {LANE_COLOURS[row]}", label_width)
        lines.append(Text(gap).join([label, *figures]))
    notes = "; ".join(damage_notes(race))
    return [*lines, *look.wrap(notes, width, look.MUTED)] if notes else lines


def table(view: RaceView, width: int, height: int) -> Drawing:
    title = Text.assemble(
        "Results",
        muted(f"  {LEGEND if width > 110 else 'rates in tok/s; same% is agreement on the top token'}"),
    )
    return Drawing(_table_lines(view.race, width, errors=True) if view.race.lanes else [], title)


def damage_table(view: RaceView, width: int, height: int) -> Drawing:
    only = ("J/tok", "damage", "KL", "KL p99", "same%", "perplexity")
    lines = _table_lines(view.race, width, errors=True, only=only) if view.race.lanes else []
    return Drawing(lines, Text.assemble("Energy and damage", muted("  ± is one standard error")))


def sentences(view: RaceView, width: int, height: int) -> Drawing:
    # The pick comes first here, since a small screen cuts the end.
    *other_words, pick = pick_sentences(view.race) or [""]
    lines = look.wrap(pick, width, "bold") if pick else []
    lines += [line for text in (*conclusion(view.race), *other_words) for line in look.wrap(text, width)]
    return Drawing(lines or [muted("Drawn as the lanes finish.")], "Conclusion")


def chart(view: RaceView, width: int, height: int) -> Drawing:
    rounded = next((lane for lane in view.race.lanes if lane.rounding), None)
    legend = (
        f"{rounding_mark(rounded)} {rounded.rounding}; tok/s by KL"
        if rounded
        else "tok/s by mean KL; top left is best"
    )
    title = Text.assemble("Speed against damage", muted(f"  {legend}"))
    points = [
        (lane.quality.kl_mean, lane.run.decode.tok_s, index)
        for index, lane in enumerate(view.race.lanes)
        if lane.quality and lane.run and lane.run.decode.tok_s
    ]
    damaged = [kl for kl, _, _ in points if kl >= NO_DAMAGE_KL] or [0.01]
    if len(points) < 2:
        return Drawing([muted("Needs two lanes with a quality figure.")], title)
    # A log axis has no zero, so the undamaged lanes get a place of their own on the left.
    zero, right = min(damaged) / 30, max(damaged) * 8
    placed = sorted((kl if kl >= NO_DAMAGE_KL else zero, rate, index) for kl, rate, index in points)
    rates = [rate for _, rate, _ in placed]
    canvas = LogCanvas(width, min(height, 20), (zero / 1.2, right), (min(rates) / 1.15, max(rates) * 1.15))
    canvas.line([(kl, rate) for kl, rate, _ in placed], look.TRACK)
    for kl, rate, index in placed:
        lane = view.race.lanes[index]
        canvas.mark(
            kl, rate, f"● {one_line(lane.label)[:12]}{rounding_mark(lane)}", f"bold {LANE_COLOURS[index]}"
        )
    ticks = {zero: "0"} | {kl: f"{kl:g}" for kl in decades(zero * 4, right)}
    return Drawing(canvas.lines(ticks, {rate: number(rate) for rate in rates}), title)
