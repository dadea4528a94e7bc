"""The demo's announcement and its three captions, for a newcomer and in the race's own figures."""

import textwrap
from typing import NamedTuple

from gputop_llm.core.folds.race import Lane, RaceSnapshot
from gputop_llm.core.recommendation import grade, tie_in_speed
from gputop_llm.core.text import one_line
from gputop_llm.core.units import decimal, number
from gputop_llm.reports.words.pick import other_word_text, recommendation
from gputop_llm.reports.words.race import factor

TITLES = ("Fewer bytes", "More tokens a second", "What it cost")
_NOT_YET = "This needs the first lane and one more to finish."
# Starting the program and its screen takes the rest of five seconds.
_FIRST_TOKEN_GOAL_S = 3.5


class Programme(NamedTuple):
    model: str
    quants: tuple[str, ...]
    download_bytes: int | None = 0
    """None if the hub does not tell the size."""
    missing_engine: str | None = None
    why_small: str | None = None
    """Why the model that suits this machine could not be had."""
    scored_beforehand: bool = False


class Caption(NamedTuple):
    title: str
    sentences: list[str]


def announcement(programme: Programme) -> list[str]:
    size = programme.download_bytes
    download = "Nothing needs downloading."
    if size != 0:
        download = f"It downloads {decimal(size, 'B') if size else 'the model'} from the hub, once."
    sentences = [f"The demo races {programme.model} as {', '.join(programme.quants)}. {download}"]
    if programme.why_small:
        sentences.append(f"That is a small model, in place of one for this GPU. {programme.why_small}")
    if programme.missing_engine:
        sentences.append(f"It needs {programme.missing_engine}, whose installation takes minutes.")
    return sentences


def ready_text(programme: Programme, first_token_s: float) -> str:
    text = (
        f"Prepared: {one_line(programme.model)} as {', '.join(programme.quants)}. The same command without "
        "--prepare now needs no network. "
        f"A rehearsal took {first_token_s:.1f} s from loading to the first token."
    )
    is_slow = first_token_s > _FIRST_TOKEN_GOAL_S
    return f"{text} A smaller MODEL, or an idle machine, starts sooner." if is_slow else text


def _bytes(first: Lane, last: Lane) -> Caption:
    shapes = [lane.run.model.shape if lane.run else None for lane in (first, last)]
    if not (shapes[0] and shapes[1] and first.size_bytes and last.size_bytes):
        return Caption(TITLES[0], ["The model's size is not known."])
    ratio = first.size_bytes / last.size_bytes
    return Caption(
        TITLES[0],
        [
            f"A model is a long list of numbers. {first.label} spends {number(shapes[0].bits_per_weight)} "
            f"bits on each, and {last.label} {number(shapes[1].bits_per_weight)}.",
            f"{decimal(first.size_bytes, 'B')} becomes {decimal(last.size_bytes, 'B')}: "
            f"{factor(max(ratio, 1 / ratio))} {'smaller' if ratio >= 1 else 'larger'}.",
        ],
    )


def _rate(lane: Lane) -> float:
    return (lane.finished_run.decode.tok_s if lane.finished_run else None) or 0


def _limit(lane: Lane) -> str | None:
    return lane.run.decode.verdict.bound if lane.run else None


def _speed(race: RaceSnapshot, first: Lane, others: list[Lane]) -> Caption:
    """It claims a gain, and its cause, only where the race shows them."""
    best = max(others, key=_rate)
    rates = (
        f"{first.label} writes {number(_rate(first))} tokens a second, and {best.label} {number(_rate(best))}"
    )
    if not _rate(first) or not _rate(best) or first.speed_noise is None or best.speed_noise is None:
        return Caption("Tokens a second", ["The answers were too brief to compare speeds."])
    if any(lane.disturbed for lane in race.lanes):
        return Caption(
            "Tokens a second", [f"{rates}.", "Other work disturbed this race, so that proves nothing."]
        )
    ratio = _rate(best) / _rate(first)
    if ratio < 1 or tie_in_speed(best, first, ratio):
        causes = {"overhead": "starting each step", "compute": "arithmetic"}
        cause = causes.get(_limit(best) or "")
        why = f": here {cause} takes the time, not reading" if cause else " here"
        return Caption("No more tokens a second", [f"{rates}.", f"Fewer bytes gained nothing{why}."])
    why = "A token is a word, or part of one. For each, the model is read from memory again."
    if _limit(first) == "memory":
        why = "For every token, about a word, the model is read from memory again. Fewer bytes, less waiting."
    return Caption(TITLES[1], [why, f"{rates}: {factor(ratio)} as fast."])


def _cost(race: RaceSnapshot, first: Lane, others: list[Lane], scored_beforehand: bool) -> Caption:
    scored = [(lane.quality, lane) for lane in others if lane.quality]
    if not scored:
        note = next((lane.quality_note for lane in race.lanes if lane.quality_note), None)
        return Caption(TITLES[2], [f"The damage is not known. {note}" if note else _NOT_YET])
    quality, worst = max(scored, key=lambda each: each[0].kl_mean)
    damage = grade(quality.kl_mean).replace("none", "no")
    sentences = [
        f"On a test text{', scored beforehand' if scored_beforehand else ''}, {worst.title} changes "
        f"{100 * (1 - quality.top1_agreement):.0f} tokens in 100: {damage} damage.",
        other_word_text(first, worst),
        None if race.running else recommendation(race).text,
    ]
    return Caption(TITLES[2], list(filter(None, sentences)))


def captions(race: RaceSnapshot, programme: Programme) -> list[Caption]:
    others = [lane for lane in race.lanes[1:] if lane.finished_run]
    if not others or not race.lanes[0].finished_run:
        return [Caption(title, [_NOT_YET]) for title in TITLES]
    first = race.lanes[0]
    return [
        _bytes(first, others[-1]),
        _speed(race, first, others),
        _cost(race, first, others, programme.scored_beforehand),
    ]


def captions_text(shown: list[Caption], width: int) -> str:
    lines = []
    for position, caption in enumerate(shown, 1):
        lines.append(f"{position}. {caption.title}")
        for sentence in caption.sentences:
            lines += textwrap.wrap(one_line(sentence), width, initial_indent="   ", subsequent_indent="   ")
    return "\n".join(lines)
