"""A race as JSON, Markdown and plain text."""

import msgspec

from gputop_llm.core.folds.race import Lane, RaceSnapshot
from gputop_llm.core.quality import Quality
from gputop_llm.core.recommendation import grade, other_word
from gputop_llm.core.text import one_line, printable
from gputop_llm.core.units import decimal
from gputop_llm.reports.formats import (
    Json,
    aligned,
    json_text,
    markdown_fenced,
    markdown_inline,
    markdown_table,
)
from gputop_llm.reports.run_json import run_json
from gputop_llm.reports.words.pick import pick_sentences, recommendation
from gputop_llm.reports.words.race import LEGEND, columns, conclusion, damage_notes, rounding_mark


def _other_word_json(reference: Lane, lane: Lane) -> Json | None:
    place = other_word(reference, lane)
    if place is None:
        return None
    return {
        "token": place.position,
        "before": place.before,
        "reference": place.reference[0],
        "reference_probability": place.reference[1],
        "lane": place.lane[0],
        "lane_probability": place.lane[1],
    }


def _lane_json(lane: Lane, reference: Lane) -> Json:
    quality = msgspec.to_builtins(lane.quality) if lane.quality else dict.fromkeys(Quality.__struct_fields__)
    return run_json(lane.snapshot, lane.run, lane.status == "stopped", False) | {
        "label": lane.label,
        "rounding": lane.rounding,
        "size_bytes": lane.size_bytes,
        "memory_bytes": lane.memory_bytes,
        "peak_memory_bytes": lane.memory_bytes,
        "decode_noise": lane.speed_noise,
        "disturbed": lane.disturbed,
        "departs_at_token": lane.departs_at,
        "quality": quality | {"missing": lane.quality_note, "kl_floor": lane.kl_floor},
        "damage": grade(lane.quality.kl_mean) if lane.quality else None,
        "other_word": _other_word_json(reference, lane),
        "tokens": [{"t_s": elapsed, "text": text} for elapsed, text in lane.tokens],
        "reference_answer": msgspec.to_builtins(lane.diffs),
    }


def race_json(race: RaceSnapshot) -> Json:
    return {
        "prompt": race.prompt,
        "lanes": [_lane_json(lane, race.lanes[0]) for lane in race.lanes],
        "conclusion": conclusion(race),
        "recommendation": recommendation(race)._asdict() | {"max_kl": race.max_kl},
    }


def _table(race: RaceSnapshot) -> list[list[str]]:
    every = columns(errors=True)
    rows = [
        [one_line(lane.label) + rounding_mark(lane), *(column.text(lane) for column in every)]
        for lane in race.lanes
    ]
    return [["lane", *(column.name for column in every)], *rows]


def _about(lane: Lane) -> str:
    if lane.run is None:
        return f"{lane.label}: {lane.status}"
    model = lane.run.model
    departs = "" if lane.departs_at is None else f"; departs at token {lane.departs_at + 1}"
    peak, memory = lane.run.torch_peak_bytes, ""
    if peak:
        sampled = f"{decimal(lane.memory_bytes, 'B')} sampled, " if lane.memory_bytes else ""
        memory = f"; peak VRAM {sampled}{decimal(peak, 'B')} by torch"
    return (
        f"{lane.title}: {model.name}, {model.title} {model.engine_version} on "
        f"{model.device_names}{departs}{memory}"
    )


def _answer(lane: Lane) -> str:
    return printable(lane.snapshot.turns[-1].answer) if lane.snapshot.turns else ""


def race_text(race: RaceSnapshot) -> str:
    lines = [line for lane in race.lanes for line in (f"== {one_line(_about(lane))}", _answer(lane), "")]
    table = _table(race)
    # Two tables, speed and then damage, so that each fits 80 columns.
    for chosen in (slice(1, 10), slice(10, None)):
        lines += [*aligned([[row[0], *row[chosen]] for row in table]), ""]
    sentences = map(one_line, [*conclusion(race), *pick_sentences(race)])
    return "\n".join([*lines, f"({LEGEND})", *damage_notes(race), "", *sentences])


def race_markdown(race: RaceSnapshot) -> str:
    parts = [
        "# Quantization race",
        "\n".join(
            f"- {markdown_inline(sentence)}" for sentence in [*conclusion(race), *pick_sentences(race)]
        ),
        markdown_table(_table(race)),
        f"{LEGEND[0].upper()}{LEGEND[1:]}; ± is one standard error.",
        *map(markdown_inline, damage_notes(race)),
        "## Prompt",
        markdown_fenced(race.prompt),
        *(
            part
            for lane in race.lanes
            for part in (f"## {markdown_inline(_about(lane))}", markdown_fenced(_answer(lane)))
        ),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def race_document(race: RaceSnapshot, suffix: str) -> str:
    return json_text(race_json(race)) + "\n" if suffix == ".json" else race_markdown(race)
