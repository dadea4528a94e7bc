"""Choosing how many tokens to draft, from measured pass times and the chance of each token."""

import statistics
from collections import deque
from collections.abc import Sequence

# What one more token adds to a pass, as a share of a plain one, until that size has been timed.
CPU_TOKEN_COST, GPU_TOKEN_COST = 0.25, 0.05
# A smaller expected gain is within the error of the estimates.
_WORTHWHILE = 1.1


class Lengths:
    """Each length is timed apart: kernels change with the number of rows, so 4 can cost less than 3."""

    def __init__(self, choices: Sequence[int], token_cost: float) -> None:
        self.choices = tuple(choices)
        self._plain_times: deque[float] = deque(maxlen=5)
        # The guess counts as a measurement, so that one slow pass cannot rule a length out.
        self._costs = {length: deque([1 + token_cost * length], maxlen=7) for length in choices}

    def timed(self, drafted: int, seconds: float) -> None:
        """Costs are kept relative to the latest plain passes, which follow the context and the clocks."""
        if not drafted:
            self._plain_times.append(seconds)
        elif drafted in self._costs and self._plain_times:
            self._costs[drafted].append(max(1.0, seconds / statistics.median_low(self._plain_times)))

    def best(self, chances: Sequence[float], step_s: float) -> int:
        """The length with the most expected tokens a second, or 0 if none clearly beats a plain pass."""
        step = step_s / statistics.median_low(self._plain_times)
        best, best_gain = 0, _WORTHWHILE
        expected = reached = 1.0
        for length, chance in enumerate(chances, 1):
            reached *= chance
            expected += reached
            if length in self._costs:
                gain = expected / (statistics.median_low(self._costs[length]) + length * step)
                if gain > best_gain:
                    best, best_gain = length, gain
        return best
