"""How long a search's turns take, and so what is left of its budget."""

import math
from collections.abc import Collection, Sequence
from statistics import median

from gputop_llm.core.tuning.contest import USUAL_ROUNDS

# A turn is cut off once it has taken this many times as long as the slowest that ended, and these seconds.
_PATIENCE, _GRACE_S = 5, 5
_MOST_RESERVED = 0.4


class TurnTimes:
    def __init__(self) -> None:
        self._turns: list[tuple[int, float]] = []
        self._slowest_s = self._once_s = 0.0

    def __bool__(self) -> bool:
        return bool(self._turns)

    def add(self, index: int, seconds: float, once_s: float = 0) -> None:
        """`once_s` of them filled a cache that the contender's next turn will find."""
        self._turns.append((index, seconds - once_s))
        self._slowest_s, self._once_s = max(self._slowest_s, seconds), max(self._once_s, once_s)

    @property
    def patience_s(self) -> float:
        return _PATIENCE * self._slowest_s + _GRACE_S if self else math.inf

    def _recent(self, indexes: Collection[int]) -> list[float]:
        return [seconds for index, seconds in self._turns if index in indexes][-4:]

    def usual_s(self, index: int) -> float:
        return median(self._recent([index]) or [0])

    def round_s(self, indexes: Sequence[int], leader: int) -> float:
        """A turn of each. One that has not run is taken to be as fast as the leader."""
        return sum(self.usual_s(index) or self.usual_s(leader) for index in indexes)

    def proof_s(self, pair: Collection[int], budget_s: float) -> float:
        """What to hold back. The proof starts with empty caches, and its turns are among the slowest."""
        seconds = 2 * (USUAL_ROUNDS * max(self._recent(pair), default=0) + self._once_s)
        return min(seconds, _MOST_RESERVED * budget_s)
