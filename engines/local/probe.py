"""The experiment behind `--probe`: the time of one step as it takes more and more tokens at once."""

import threading
from collections.abc import Iterator

from gputop_llm.engines.engine import BasicEngine

_MOST_TOKENS = 1024
_LONGEST_STEP_S = 0.7
_TIME_PER_SIZE_S = 0.2
_MOST_REPEATS = 9


def probe_steps(engine: BasicEngine, cancelled: threading.Event) -> Iterator[tuple[int, float]]:
    """Each size's best time: whatever disturbs a step only ever slows it."""
    tokens = 1
    while (
        tokens <= min(_MOST_TOKENS, engine.info.prefill_chunk, engine.info.context) and not cancelled.is_set()
    ):
        # The first pass at a new size builds a graph or picks kernels.
        times = [engine.time_step(tokens)]
        while len(times) < 2 or (sum(times) < _TIME_PER_SIZE_S and len(times) < _MOST_REPEATS):
            times.append(engine.time_step(tokens))
        yield tokens, min(times)
        if min(times) > _LONGEST_STEP_S:
            return
        tokens *= 2
