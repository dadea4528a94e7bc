"""A race's pick: the fastest lane whose damage is within a limit. docs/race.md gives the scale's basis."""

import math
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


def other_word(reference: Lane, lane: Lane) -> OtherWord | None:
    """The place with the most divergence, preferring one where both tokens start a word."""
    places = []
    for position, diff in enumerate(lane.diffs[: len(reference.tokens)]):
        if diff.same_top or not (diff.reference and diff.lane):
            continue
        texts = (diff.reference[0][0], diff.lane[0][0])
        if texts[0] != texts[1] and all(texts):
            are_words = all(text.startswith(" ") and text[1:].isalpha() for text in texts)
            places.append((are_words, diff.kl, position))
    if not places:
        return None
    position = max(places)[2]
    before = "".join(text for _, text in reference.tokens[max(0, position - _CONTEXT_TOKENS) : position])
    return OtherWord(position, before, lane.diffs[position].reference[0], lane.diffs[position].lane[0])
