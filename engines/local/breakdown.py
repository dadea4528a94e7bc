"""The experiment behind `--breakdown`: decode steps timed part by part, in turns with plain ones."""

import statistics
import threading
import time
from collections.abc import Iterator
from typing import get_args

from gputop_llm.core.commands import Sampling
from gputop_llm.core.step_times import Merged, PartName, StepTimes
from gputop_llm.engines.engine import BasicEngine, Engine, filler_tokens

MOST_ROUNDS = 48
_FEWEST_ROUNDS = 6
_BUDGET_S = 1.5
_STOPPED = "It was stopped before it had timed enough steps."


class NoBreakdown(Exception):
    """Says why, and what to do. The engine is as it was."""


def check_not_stopped(cancelled: threading.Event) -> None:
    if cancelled.is_set():
        raise NoBreakdown(_STOPPED)


def rounds(cancelled: threading.Event) -> Iterator[int]:
    """Numbers for as many rounds as the time allows."""
    deadline = time.monotonic() + _BUDGET_S
    for number in range(MOST_ROUNDS):
        check_not_stopped(cancelled)
        if number >= _FEWEST_ROUNDS and time.monotonic() > deadline:
            return
        yield number


def summarize(plain: list[float], timed: list[dict[PartName, float]], merged: Merged) -> StepTimes:
    """Means over the faster half of each kind: disturbances only slow a step, and means add up."""
    fast_plain = sorted(plain)[: (len(plain) + 1) // 2]
    fast = sorted(timed, key=lambda step: sum(step.values()))[: (len(timed) + 1) // 2]
    names = [name for name in get_args(PartName) if any(name in step for step in fast)]
    parts = tuple((name, max(0.0, statistics.fmean(step.get(name, 0) for step in fast))) for name in names)
    return StepTimes(parts, statistics.fmean(fast_plain), len(timed), merged)


def time_parts(
    engine: BasicEngine, context: int, sampling: Sampling, cancelled: threading.Event
) -> StepTimes:
    """For steps that attend to `context` tokens of the last run."""
    timer = getattr(engine, "time_parts", None)
    if timer is None or not isinstance(engine, Engine):
        return StepTimes(
            missing=f"{engine.info.title} does not show the inside of a step. "
            "Use --engine llamacpp or --engine exllamav2."
        )
    prompt, answer = engine.last_run
    # A run that was stopped may have left fewer tokens.
    tokens = [*prompt, *answer, *filler_tokens(context - len(prompt) - len(answer), engine.vocabulary)]
    try:
        times: StepTimes = timer(tokens[: max(1, min(context, engine.info.context) - 1)], sampling, cancelled)
    except NoBreakdown as reason:
        return StepTimes(missing=str(reason))
    return times
