"""A run's breakdown as JSON and as plain text."""

from gputop_llm.core.folds.breakdown import breakdown
from gputop_llm.core.folds.run import Run
from gputop_llm.reports.formats import Json, labelled
from gputop_llm.reports.words.breakdown import (
    HEADINGS,
    LETTERS,
    Row,
    bar_cells,
    conclusion,
    heading,
    method_note,
    part_row,
)

_BAR = 72


def breakdown_json(run: Run | None) -> Json | None:
    """None unless one was asked for. One that could not be taken has no parts, and says why."""
    if run is None or run.step_times is None:
        return None
    result = breakdown(run)
    parts = [
        {
            "name": part.name,
            "seconds_per_token": part.seconds,
            "bytes_per_token": None if part.bytes is None else round(part.bytes),
            "share": part.share,
            "bytes_s": part.bytes_s,
            "roof": part.roof,
            "roof_fraction": part.roof_fraction,
        }
        for part in (result.parts if result else ())
    ]
    return {
        "parts": parts,
        "context": result and result.context,
        "plain_seconds_per_token": result and result.plain_s,
        "timed_seconds_per_token": result and result.timed_s,
        "scaled": result and result.scaled,
        "rough": result and result.is_rough,
        "furthest": result and result.furthest and result.furthest.name,
        "conclusion": result and conclusion(run, result),
        "missing": run.step_times.missing,
    }


def _line(letter: str, row: Row) -> str:
    figures = f"{row.time:>9}{row.share:>7}{row.read:>10}{row.rate:>13}"
    return f"  {letter} {row.part:<18}{figures}  {row.of_roof}"


def breakdown_lines(run: Run, width: int) -> list[str]:
    result = breakdown(run)
    if result is None:
        missing = run.step_times and run.step_times.missing
        return labelled([("breakdown", missing)], width) if missing else []
    cells = bar_cells(result, _BAR)
    bar = "".join(LETTERS[part.name] * count for part, count in zip(result.parts, cells, strict=True))
    words = [("result", conclusion(run, result)), ("check", method_note(run, result))]
    return [
        "",
        f"Breakdown: {heading(result)}",
        f"  [{bar}]",
        _line(" ", HEADINGS),
        *(_line(LETTERS[part.name], part_row(run, result, part)) for part in result.parts),
        *labelled(words, width, indent="  "),
    ]
