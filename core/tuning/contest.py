"""Judging contenders that took turns. Rates of one round are compared, so a drifting machine cancels."""

from collections.abc import Sequence
from statistics import median

from gputop_llm.core.comparison import LEAST_NOISE

MARGIN = 1 + LEAST_NOISE
"""A contender must be faster by more than this factor."""
USUAL_ROUNDS, MOST_ROUNDS = 3, 7
# After this many rounds, a contender that was never within this share of the holder is dropped.
_HOPELESS = {1: 0.6, 2: 0.9}
# Two rounds decide a lead of this size, and a tie this close.
_CLEAR_LEAD = 1.25


def ratios(rates: Sequence[float], holder: Sequence[float]) -> list[float]:
    return [rate / held for rate, held in zip(rates, holder, strict=False)]


def wins(rounds: Sequence[float]) -> bool:
    """Ahead by the margin in the median, and ahead in every round; from five rounds on, in all but one."""
    if len(rounds) < USUAL_ROUNDS:
        return len(rounds) == 2 and min(rounds) > _CLEAR_LEAD
    return median(rounds) > MARGIN and sum(ratio <= 1 for ratio in rounds) <= (len(rounds) >= 5)


def loses(rounds: Sequence[float]) -> bool:
    return wins([1 / ratio for ratio in rounds])


def is_settled(rounds: Sequence[float]) -> bool:
    """Whether more rounds would be wasted on this contender."""
    if wins(rounds) or len(rounds) >= MOST_ROUNDS:
        return True
    if len(rounds) < USUAL_ROUNDS:
        return bool(rounds) and max(rounds) < _HOPELESS[len(rounds)]
    return median(rounds) <= MARGIN or sum(ratio <= 1 for ratio in rounds) > 1
