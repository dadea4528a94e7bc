"""A race as JSON, Markdown and plain text, and saving those without harming any file."""

import os
import re
import time
from pathlib import Path

import msgspec

from gputop_llm.cli.output import json_text
from gputop_llm.cli.run_json import Json, run_json
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.model import ENGINE_TITLES
from gputop_llm.core.quality import Quality
from gputop_llm.core.race import Lane, RaceSnapshot
from gputop_llm.core.race_report import LEGEND, columns, conclusion
from gputop_llm.core.text import one_line, printable
from gputop_llm.models.storage import writing

SUFFIXES = (".json", ".md", ".svg")
_MARKDOWN_SIGNS = re.compile(r"([\\`*_\[\]<>|~#&$!])")


def _lane_json(lane: Lane) -> Json:
    quality = msgspec.to_builtins(lane.quality) if lane.quality else dict.fromkeys(Quality.__struct_fields__)
    return run_json(lane.snapshot, lane.run, lane.status == "stopped", False) | {
        "label": lane.label,
        "size_bytes": lane.size_bytes,
        "memory_bytes": lane.memory_bytes,
        "decode_noise": lane.speed_noise,
        "departs_at_token": lane.departs_at,
        "quality": quality | {"missing": lane.quality_note},
        "tokens": [{"t_s": elapsed, "text": text} for elapsed, text in lane.tokens],
        "reference_answer": msgspec.to_builtins(lane.diffs),
    }


def race_json(race: RaceSnapshot) -> Json:
    return {
        "prompt": race.prompt,
        "lanes": [_lane_json(lane) for lane in race.lanes],
        "conclusion": conclusion(race),
    }


def _table(race: RaceSnapshot) -> list[list[str]]:
    every = columns(errors=True)
    rows = [[one_line(lane.label), *(column.text(lane) for column in every)] for lane in race.lanes]
    return [["lane", *(column.name for column in every)], *rows]


def _about(lane: Lane) -> str:
    if lane.run is None:
        return f"{lane.label}: {lane.status}"
    model = lane.run.model
    departs = "" if lane.departs_at is None else f"; departs at token {lane.departs_at + 1}"
    return (
        f"{lane.label}: {model.name}, {ENGINE_TITLES[model.engine]} {model.engine_version} on "
        f"{model.device_names}{departs}"
    )


def _answer(lane: Lane) -> str:
    return printable(lane.snapshot.turns[-1].answer) if lane.snapshot.turns else ""


def race_text(race: RaceSnapshot) -> str:
    lines = [line for lane in race.lanes for line in (f"== {one_line(_about(lane))}", _answer(lane), "")]
    table = _table(race)
    widths = [max(len(row[column]) for row in table) for column in range(len(table[0]))]
    # Two tables, speed and then damage, so that each fits 80 columns.
    for chosen in (range(1, 10), range(10, len(table[0]))):
        lines += [
            "  ".join([row[0].ljust(widths[0]), *(row[column].rjust(widths[column]) for column in chosen)])
            for row in table
        ]
        lines.append("")
    return "\n".join([*lines, f"({LEGEND})", "", *map(one_line, conclusion(race))])


def _inline(text: str) -> str:
    return _MARKDOWN_SIGNS.sub(r"\\\1", one_line(text))


def _fenced(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{printable(text)}\n{fence}"


def race_markdown(race: RaceSnapshot) -> str:
    header, *rows = (f"| {' | '.join(map(_inline, row))} |" for row in _table(race))
    parts = [
        "# Quantization race",
        "\n".join(f"- {_inline(sentence)}" for sentence in conclusion(race)),
        "\n".join([header, "|---|" + "--:|" * len(columns(errors=True)), *rows]),
        f"{LEGEND[0].upper()}{LEGEND[1:]}; ± is one standard error.",
        "## Prompt",
        _fenced(race.prompt),
        *(part for lane in race.lanes for part in (f"## {_inline(_about(lane))}", _fenced(_answer(lane)))),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def export_path(name: str) -> Path:
    """Checked before the race, so that its minutes are not spent for nothing."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if path.suffix.lower() not in SUFFIXES:
        raise BadInput(f"Cannot tell the format of {name}. End the name in {', '.join(SUFFIXES)}.")
    if os.path.lexists(path):
        raise BadInput(f"{name} exists already. Choose another name, or remove it.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise BadInput(f"Cannot write in {path.parent}. Create that folder, or choose another.")
    return path


def export(path: Path, race: RaceSnapshot, svg: str = "") -> None:
    match path.suffix.lower():
        case ".json":
            content = json_text(race_json(race)) + "\n"
        case ".md":
            content = race_markdown(race)
        case _:
            content = svg
    try:
        with writing(export_path(str(path))) as partial:
            partial.write_text(content, encoding="utf-8")
    except OSError as error:
        raise Problem(
            f"Cannot write {path}: {error.strerror}. Free some space, or choose another folder."
        ) from error


def save_all(race: RaceSnapshot, svg: str) -> str:
    stem = time.strftime("race-%Y%m%d-%H%M%S")
    for suffix in SUFFIXES:
        export(Path(stem + suffix), race, svg)
    return f"Saved {stem}{', '.join(SUFFIXES)} in {Path.cwd()}"
