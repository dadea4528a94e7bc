"""A race's pick: the fastest lane whose damage is within a limit. docs/race.md gives the scale's basis."""

import math
from itertools import takewhile
from typing import Literal, NamedTuple

from gputop_llm.core.comparison import LEAST_NOISE
from gputop_llm.core.folds.race import Lane, RaceSnapshot

Grade = Literal["none", "negligible", "slight", "noticeable", "severe"]
Obstacle = Literal["running", "unscored", "disturbed", "too brief"]
# Below this, storing the reference's logits in FP16 explains the divergence.
NO_DAMAGE_KL = 1e-5
SLIGHT_KL = 0.04
_MOST_KL: dict[Grade, float] = {
    "none": NO_DAMAGE_KL,
    "negligible": 0.01,
    "slight": SLIGHT_KL,
    "noticeable": 0.2,
}
_CONTEXT_TOKENS = 10


def grade(kl: float) -> Grade:
    return next((name for name, most in _MOST_KL.items() if kl <= most), "severe")


class Entrant(NamedTuple):
    """A lane that has both a speed and a score."""

    lane: Lane
    tok_s: float
    kl: float
    kl_se: float


class Pick(NamedTuple):
    winner: Entrant
    reference: Entrant
    tied: list[Entrant]
    """Within the limit too, and no slower beyond noise."""
    too_damaged: list[Entrant]
    """Clearly faster, but over the limit."""
    near_limit: list[Entrant]
    """Those of the winner and the too damaged whose side of the limit is within two standard errors."""
    left_out: list[Lane]
    """With no speed or no score."""


class OtherWord(NamedTuple):
    """One place in the reference's answer where a lane's likeliest token is another."""

    position: int
    before: str
    reference: tuple[str, float]
    lane: tuple[str, float]


def tie_in_speed(one: Lane, other: Lane, ratio: float) -> bool:
    noise = math.hypot(one.speed_noise or 0, other.speed_noise or 0)
    return abs(math.log(ratio)) <= max(LEAST_NOISE, 2 * noise)


def _entrant(lane: Lane) -> Entrant | None:
    run, quality = lane.finished_run, lane.quality
    if not (run and run.decode.tok_s and quality):
        return None
    return Entrant(lane, run.decode.tok_s, quality.kl_mean, quality.kl_mean_se)


def _tie(one: Entrant, other: Entrant) -> bool:
    return tie_in_speed(one.lane, other.lane, one.tok_s / other.tok_s)


def recommend(race: RaceSnapshot) -> Pick | Obstacle:
    """Of lanes that tie in speed, the least damaged wins."""
    if race.running or not race.lanes:
        return "running"
    entrants = list(filter(None, map(_entrant, race.lanes)))
    if any(lane.disturbed for lane in race.lanes):
        return "disturbed"
    if len(entrants) < 2 or entrants[0].lane is not race.lanes[0]:
        return "unscored"
    limit = max(NO_DAMAGE_KL, SLIGHT_KL if race.max_kl is None else race.max_kl)
    allowed = [entrants[0], *(each for each in entrants[1:] if each.kl <= limit)]
    if len(allowed) > 1 and any(each.lane.speed_noise is None for each in allowed):
        return "too brief"
    fastest = max(allowed, key=lambda each: each.tok_s)
    leaders = [each for each in allowed if _tie(each, fastest)]
    winner, *tied = sorted(leaders, key=lambda each: each.kl)
    too_damaged = [
        each
        for each in entrants[1:]
        if each.kl > limit and each.tok_s > winner.tok_s and not _tie(each, winner)
    ]
    near_limit = [each for each in (winner, *too_damaged) if abs(each.kl - limit) < 2 * each.kl_se]
    left_out = [lane for lane in race.lanes if _entrant(lane) is None]
    return Pick(winner, entrants[0], tied, too_damaged, near_limit, left_out)


def _rest_of_word(lane: Lane, position: int) -> str:
    """What the lane wrote after that token, up to the word's end."""
    following = "".join(text for _, text in lane.tokens[position + 1 : position + _CONTEXT_TOKENS])
    return "".join(takewhile(str.isalpha, following))


def _wrote(lane: Lane, position: int, token: str) -> bool:
    return position < len(lane.tokens) and lane.tokens[position][1] == token


def other_word(reference: Lane, lane: Lane) -> OtherWord | None:
    """Where the two answers part, if that is at a word; else the largest divergence, preferably at a word."""
    places = []
    for position, diff in enumerate(lane.diffs[: len(reference.tokens)]):
        if diff.same_top or not (diff.reference and diff.lane):
            continue
        ours, theirs = diff.reference[0], diff.lane[0]
        if ours[0] == theirs[0] or not (ours[0] and theirs[0]):
            continue
        are_words = all(text.startswith(" ") and text[1:].isalpha() for text, _ in (ours, theirs))
        # Only where the answers part is it known how each word goes on.
        parts_here = are_words and position == lane.departs_at
        parts_here = parts_here and _wrote(reference, position, ours[0]) and _wrote(lane, position, theirs[0])
        if parts_here:
            ours = (ours[0] + _rest_of_word(reference, position), ours[1])
            theirs = (theirs[0] + _rest_of_word(lane, position), theirs[1])
        rank = (parts_here, are_words, not _rest_of_word(reference, position), diff.kl)
        if ours[0] != theirs[0]:
            places.append((rank, position, ours, theirs))
    if not places:
        return None
    _, position, ours, theirs = max(places)
    start = max(0, position - _CONTEXT_TOKENS)
    before = "".join(text for _, text in reference.tokens[start:position])
    if start and " " in before:
        before = "…" + before[before.index(" ") + 1 :]
    return OtherWord(position, before, ours, theirs)
