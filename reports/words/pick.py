"""A race's recommendation and its reason, and a place where a lane chose another word."""

from typing import NamedTuple

from gputop_llm.core.folds.race import Lane, RaceSnapshot
from gputop_llm.core.recommendation import SLIGHT_KL, Entrant, Obstacle, Pick, grade, other_word, recommend
from gputop_llm.core.text import one_line
from gputop_llm.core.units import number
from gputop_llm.reports.words.race import factor, is_quantized, kl_text

_NO_PICK: dict[Obstacle, str] = {
    "running": "The race has not finished.",
    "unscored": "A pick needs a speed and a score for the first lane and one more.",
    "disturbed": "Other work disturbed the speeds. Stop it, and race again.",
    "too brief": "The answers were too brief to compare speeds. Race on a longer one.",
}


class Recommendation(NamedTuple):
    label: str | None
    """None if the race supports no pick."""
    reason: str

    @property
    def text(self) -> str:
        return f"Pick {self.label}. {self.reason}" if self.label else f"No pick. {self.reason}"


def _damage(entrant: Entrant) -> str:
    name = grade(entrant.kl)
    return "no damage" if name == "none" else f"{name} damage (KL {kl_text(entrant.kl)})"


def _why(pick: Pick, max_kl: float | None) -> str:
    winner, reference = pick.winner, pick.reference
    rule = "whose damage is slight or less" if max_kl is None else f"within --max-kl {max_kl:g}"
    rate = f"{number(winner.tok_s)} tok/s"
    if winner is reference and not pick.tied:
        return f"No lane {rule} is faster than its {rate}."
    if pick.tied:
        others = " and ".join(each.lane.label for each in pick.tied)
        damage = "is the reference" if winner is reference else f"has the least: {_damage(winner)}"
        return f"It ties with {others} as the fastest lane {rule}, at {rate}, and {damage}."
    return (
        f"It is the fastest lane {rule}: {rate}, {factor(winner.tok_s / reference.tok_s)} the speed of "
        f"{reference.lane.label}, with {_damage(winner)}."
    )


def _caveats(pick: Pick, max_kl: float | None) -> list[str]:
    sentences = [f"{each.lane.title} is faster, but with {_damage(each)}." for each in pick.too_damaged]
    limit = SLIGHT_KL if max_kl is None else max_kl
    sentences += [
        f"The KL of {each.lane.label} is within noise of the limit, {limit:g}: try a longer --text."
        for each in pick.near_limit
    ]
    if pick.left_out:
        labels = ", ".join(lane.label for lane in pick.left_out)
        sentences.append(f"Left out for want of a speed or a score, and possibly better: {labels}.")
    if pick.reference.lane.run and is_quantized(pick.reference.lane.run):
        sentences.append(f"Damage counts from {pick.reference.lane.label}, which has some of its own.")
    return sentences


def recommendation(race: RaceSnapshot) -> Recommendation:
    pick = recommend(race)
    if isinstance(pick, str):
        return Recommendation(None, _NO_PICK[pick])
    return Recommendation(
        pick.winner.lane.label, " ".join([_why(pick, race.max_kl), *_caveats(pick, race.max_kl)])
    )


def _quoted(token: str) -> str:
    shown = one_line(token.replace("\n", "⏎"))
    return f'"{shown}"' if shown else "a space"


def other_word_text(reference: Lane, lane: Lane) -> str | None:
    place = other_word(reference, lane)
    if place is None:
        return None
    before = one_line(place.before)
    where = f'After "{before}"' if before else "At the start"
    return (
        f"{where}, {reference.label} chose {_quoted(place.reference[0])} and {lane.label} chose "
        f"{_quoted(place.lane[0])}."
    )


def pick_sentences(race: RaceSnapshot) -> list[str]:
    """Each lane's other word, and last the pick. Nothing while the race runs, or if no lane has finished."""
    if race.running or not any(lane.finished_run for lane in race.lanes):
        return []
    words = (other_word_text(race.lanes[0], lane) for lane in race.lanes[1:])
    return [*filter(None, words), recommendation(race).text]
