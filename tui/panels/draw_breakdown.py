"""Where a token's time goes: one bar, and a row for each part."""

from rich.text import Text

from gputop_llm.core.folds.breakdown import Breakdown, StepPart, breakdown
from gputop_llm.core.folds.run import Run
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.step_times import PartName
from gputop_llm.core.units import percent
from gputop_llm.reports.words.advice import advice
from gputop_llm.reports.words.breakdown import (
    HEADINGS,
    LETTERS,
    Row,
    bar_cells,
    conclusion,
    heading,
    method_note,
    part_row,
    part_title,
)
from gputop_llm.tui import look
from gputop_llm.tui.look import MUTED, muted
from gputop_llm.tui.widgets.panel import Drawing

_COLOURS: dict[PartName, str] = {
    "attention": look.ACCENT, "cache": look.WARM, "feed_forward": look.GOOD, "layers": look.TEXT,
    "head": "#c4a7ff", "sampling": look.BAD, "host": MUTED,
}  # fmt: skip
_TABLE_WIDTH = 74
_WIDEST_GAUGE = 50


def _segment(run: Run, part: StepPart, columns: int) -> Text:
    """It starts with its letter and ends in a gap, so that it can be read without colour."""
    letter, share = LETTERS[part.name], percent(part.share)
    labels = (f" {letter} {part_title(run, part.name)} {share}", f" {letter} {share}", letter)
    room = columns - (columns > 1)
    label = next((label for label in labels if len(label) <= room), "")
    return Text.assemble((label.ljust(room), f"bold reverse {_COLOURS[part.name]}"), "│" * (columns - room))


def _bar(run: Run, result: Breakdown, width: int) -> Text:
    segments = zip(result.parts, bar_cells(result, width), strict=True)
    return Text().join(_segment(run, part, columns) for part, columns in segments)


def _figures(row: Row, width: int) -> str:
    """A narrow screen loses the rate, and then the bytes."""
    read = f"{row.read:>10}" if width >= _TABLE_WIDTH - 12 else ""
    rate = f"{row.rate:>12}" if width >= _TABLE_WIDTH else ""
    return f"{row.part:<18}{row.time:>9}{row.share:>7}{read}{rate}  {row.of_roof:<13}"


def _table(run: Run, result: Breakdown, width: int) -> list[Text]:
    lines = [muted(f"  {_figures(HEADINGS, width)}")]
    gauge = min(_WIDEST_GAUGE, width - _TABLE_WIDTH)
    for part in result.parts:
        line = Text.assemble(
            (LETTERS[part.name], f"bold {_COLOURS[part.name]}"),
            (f" {_figures(part_row(run, result, part), width)}", "bold" if part == result.furthest else ""),
        )
        if part.roof and gauge >= 10:
            line = Text.assemble(line, " ", look.bar(part.roof_fraction, gauge, look.COLOURS[part.roof], "━"))
        lines.append(line)
    return lines


def _why_none(snapshot: Snapshot) -> str:
    if snapshot.model and snapshot.model.server:
        return "A server hides the inside of a step. Load the model's file itself for a breakdown."
    if snapshot.status == "probing":
        return "Timing decode steps part by part. The run's own figures stay as they are."
    if snapshot.status in ("loading", "generating"):
        return "A breakdown is taken once an answer has ended."
    if snapshot.run is None:
        return "A breakdown splits the last run's steps. Run a prompt first."
    times = snapshot.run.step_times
    return (times and times.missing) or "None was taken for this run."


def step_parts(snapshot: Snapshot, width: int, height: int) -> Drawing:
    run = snapshot.run
    result = breakdown(run) if run else None
    if run is None or result is None:
        return Drawing(look.wrap(_why_none(snapshot), width, MUTED), "Breakdown")
    lines = [
        Text(),
        _bar(run, result, width),
        Text(),
        *_table(run, result, width),
        Text(),
        *look.wrap(conclusion(run, result), width, "bold"),
        *look.wrap(advice(run, run.decode), width),
        Text(),
        *look.wrap(method_note(run, result), width, MUTED),
    ]
    return Drawing(lines, Text.assemble("Breakdown", muted(f"  run {run.number}: {heading(result)}")))
