"""A race's results as a table and as sentences, for the screen and every export."""

import math
from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

from gputop_llm.core.folds.conditions import too_many_threads
from gputop_llm.core.folds.race import Lane, RaceSnapshot
from gputop_llm.core.folds.run import Run
from gputop_llm.core.quality import Quality
from gputop_llm.core.recommendation import NO_DAMAGE_KL, grade, tie_in_speed
from gputop_llm.core.units import MISSING, decimal, duration, number
from gputop_llm.reports.words.counts import count_caveat
from gputop_llm.reports.words.draft_lanes import draft_sentences
from gputop_llm.reports.words.explain import short_label

_MATCHES_BYTES = 0.15
ROUNDED_MARK = "*"
DISTURBED_MARK = "!"


class Column(NamedTuple):
    name: str
    text: Callable[[Lane], str]


def _of_run(text: Callable[[Run], str]) -> Callable[[Lane], str]:
    return lambda lane: text(lane.finished_run) if lane.finished_run else MISSING


def _decode_rate(lane: Lane) -> str:
    run = lane.finished_run
    return run.decode.rate_text + DISTURBED_MARK * lane.disturbed if run else MISSING


def kl_text(value: float) -> str:
    return "0" if value < NO_DAMAGE_KL else f"{value:.{max(1, 1 - math.floor(math.log10(value)))}f}"


def _with_error(value: str, error: float, shown: bool) -> str:
    decimals = len(value.partition(".")[2])
    return f"{value} ±{error:.{decimals}f}" if shown and value != "0" else value


def columns(errors: bool) -> list[Column]:
    """With `errors`, each quality figure carries its standard error."""

    def of_quality(text: Callable[[Quality], tuple[str, float]]) -> Callable[[Lane], str]:
        return lambda lane: _with_error(*text(lane.quality), errors) if lane.quality else MISSING

    return [
        Column(
            "bpw", _of_run(lambda run: number(run.model.shape.bits_per_weight if run.model.shape else None))
        ),
        Column("size", lambda lane: decimal(lane.size_bytes, "B")),
        Column("memory", lambda lane: decimal(lane.memory_bytes, "B")),
        Column("TTFT", _of_run(lambda run: duration(run.ttft_s))),
        Column("prefill", _of_run(lambda run: run.prefill.rate_text)),
        Column("decode", _decode_rate),
        Column("bound", _of_run(lambda run: short_label(run.decode.verdict))),
        Column("GB/s", _of_run(lambda run: number(run.decode.bytes_s and run.decode.bytes_s / 1e9))),
        Column("J/tok", _of_run(lambda run: number(run.decode.joules_per_token))),
        Column("damage", lambda lane: grade(lane.quality.kl_mean) if lane.quality else MISSING),
        Column("KL", of_quality(lambda q: (kl_text(q.kl_mean), q.kl_mean_se))),
        Column("KL p99", of_quality(lambda q: (kl_text(q.kl_p99), q.kl_p99_se))),
        Column("same%", of_quality(lambda q: (f"{100 * q.top1_agreement:.1f}", 100 * q.top1_agreement_se))),
        Column("perplexity", of_quality(lambda q: (number(q.perplexity), q.perplexity_se))),
    ]


LEGEND = "prefill and decode in tok/s; KL from the first lane; same% is how often the top token agrees"


def rounding_mark(lane: Lane) -> str:
    """Follows a label where its title has no room. `damage_notes` explains it."""
    return ROUNDED_MARK if lane.rounding else ""


def _floor_text(floor: float) -> str:
    return f"under {NO_DAMAGE_KL:.5f}" if floor < NO_DAMAGE_KL else kl_text(floor)


def damage_notes(race: RaceSnapshot) -> list[str]:
    """What belongs under a table of damage."""
    roundings = dict.fromkeys(lane.rounding for lane in race.lanes if lane.rounding)
    notes = [f"{ROUNDED_MARK} {rounding}, not calibrated" for rounding in roundings]
    floor = race.lanes[0].kl_floor if race.lanes else None
    return notes if floor is None else [*notes, f"KL floor: {_floor_text(floor)}"]


def _floor_sentences(reference: Lane, others: list[Lane]) -> list[str]:
    floor = reference.kl_floor
    if floor is None:
        return []
    return [
        f"Scored twice, {reference.title} differs from itself by a KL of {_floor_text(floor)}: "
        "that is the floor.",
        *(
            f"The damage of {lane.title} cannot be told from that floor."
            for lane in others
            if lane.quality and lane.quality.kl_mean <= max(NO_DAMAGE_KL, floor + 2 * lane.quality.kl_mean_se)
        ),
    ]


def _step_bytes(run: Run) -> float | None:
    return run.decode.demand.work.bytes / run.decode.tokens if run.decode.demand else None


def _speed(lane: Lane, reference: Lane, ratio: float) -> tuple[str, bool]:
    """The words, and whether it is a tie."""
    if lane.speed_noise is None or reference.speed_noise is None:
        return f"too brief to tell in speed from {reference.label}", True
    if tie_in_speed(lane, reference, ratio):
        return f"tied in speed with {reference.label}", True
    return (
        f"{factor(max(ratio, 1 / ratio))} {'faster' if ratio > 1 else 'slower'} than {reference.label}",
        False,
    )


def factor(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 1.25 else f"{ratio:.1f}x"


def _size(lane: Lane, reference: Lane) -> str | None:
    if not lane.size_bytes or not reference.size_bytes:
        return None
    ratio = reference.size_bytes / lane.size_bytes
    if abs(ratio - 1) < 0.01:
        return "the same size"
    return f"{factor(max(ratio, 1 / ratio))} {'smaller' if ratio > 1 else 'larger'}"


def _damage(quality: Quality | None) -> str | None:
    if quality is None:
        return None
    changed = 1 - quality.top1_agreement
    return f"changes {changed:.1%} of top tokens" if changed else "changes no top token"


def _against_bytes(run: Run, reference: Run, ratio: float, tie: bool) -> str:
    ours, theirs = _step_bytes(run), _step_bytes(reference)
    if not ours or not theirs or theirs / ours < 1 + _MATCHES_BYTES:
        return ""
    allowed = theirs / ours
    if tie:
        return f" Reading {allowed:.1f}x fewer bytes gave no clear gain."
    if ratio < 1:
        return " Fewer bits are slower here."
    if abs(ratio / allowed - 1) <= _MATCHES_BYTES:
        return " The gain matches the bytes saved."
    return (
        f" That is {'short of' if ratio < allowed else 'more than'} the {allowed:.1f}x that its bytes allow."
    )


def _sentence(lane: Lane, reference: Lane, disturbed: bool) -> str | None:
    run, reference_run = lane.finished_run, reference.finished_run
    if not run or not reference_run:
        return None
    speed, verdict = None, ""
    if run.decode.tok_s and reference_run.decode.tok_s and not disturbed:
        ratio = run.decode.tok_s / reference_run.decode.tok_s
        speed, tie = _speed(lane, reference, ratio)
        if lane.speed_noise is not None and reference.speed_noise is not None and not run.speculation:
            verdict = _against_bytes(run, reference_run, ratio, tie)
    being = " and ".join(filter(None, (speed, _size(lane, reference))))
    clauses = ", and ".join(filter(None, (being and f"is {being}", _damage(lane.quality))))
    return f"{lane.title} {clauses}.{verdict}" if clauses else None


def is_quantized(run: Run) -> bool:
    bits = run.model.shape.bits_per_weight if run.model.shape else None
    return (bits is not None and bits < 15) or run.model.kv_element_bytes < 2


def _disturbances(race: RaceSnapshot) -> list[str]:
    sentences = []
    labels = [lane.label for lane in race.lanes if lane.disturbed]
    if labels:
        sentences.append(
            f"Other work disturbed {', '.join(labels)} ({DISTURBED_MARK}), so this race has no winner in "
            "speed: stop that work and race again."
        )
    for lane in race.lanes:
        run = lane.finished_run
        if run and (text := too_many_threads(run.model, run.decode.conditions)):
            sentences.append(f"{lane.label}: {text}")
    return sentences


def conclusion(race: RaceSnapshot) -> list[str]:
    if not race.lanes:
        return []
    reference, *others = race.lanes
    sentences = _disturbances(race)
    disturbed = any(lane.disturbed for lane in race.lanes)
    sentences += filter(None, (_sentence(lane, reference, disturbed) for lane in others))
    sentences += draft_sentences(race)
    damaged = [(lane.title, lane.quality) for lane in others if lane.quality]
    for (first, one), (second, other) in combinations(damaged, 2):
        if abs(one.kl_mean - other.kl_mean) <= max(
            NO_DAMAGE_KL, 2 * math.hypot(one.kl_mean_se, other.kl_mean_se)
        ):
            sentences.append(f"{first} and {second} tie in damage.")
    sentences += _floor_sentences(reference, others)
    if damaged and reference.run and is_quantized(reference.run):
        sentences.append(
            f"The reference, {reference.title}, is itself quantized: damage is measured from it, not from "
            "the original."
        )
    by_note: dict[str, list[str]] = {}
    for lane in race.lanes:
        if lane.quality_note:
            by_note.setdefault(lane.quality_note, []).append(lane.label)
    sentences += [f"No quality for {', '.join(labels)}. {note}" for note, labels in by_note.items()]
    sentences += dict.fromkeys(
        lane.run.model.unused_gpu for lane in race.lanes if lane.run and lane.run.model.unused_gpu
    )
    sentences += dict.fromkeys(
        filter(None, (count_caveat(lane.run.model) for lane in race.lanes if lane.run))
    )
    return sentences + [f"{lane.label} failed. {lane.error}" for lane in race.lanes if lane.error]
