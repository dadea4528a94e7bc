"""Timing one cell of a bench on a local engine."""

import math
import random
import time
from collections.abc import Iterator

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Measure
from gputop_llm.core.trial import Stream
from gputop_llm.engines.engine import BasicEngine, PastStep
from gputop_llm.models.storage import Report

_WARM_UP_PROMPT = 4


def measure_cell(engine: BasicEngine, request: Measure, report: Report, room: int = 0) -> Iterator[ev.Event]:
    """Each stream's cache holds `room` tokens, if that is more than the cell needs."""
    cell, draw, tokens = request.cell, random.Random(), range(engine.vocabulary)
    openings: list[int] = []

    def texts(length: int) -> list[list[int]]:
        """Random tokens. No two texts start alike, so that no prefix cache can know one."""
        if len(openings) < cell.batch:
            rounds = math.ceil(cell.batch / len(tokens))
            openings.extend(draw.sample(tokens, min(len(tokens), 4096)) * rounds)
        return [[openings.pop(), *draw.choices(tokens, k=length - 1)][:length] for _ in range(cell.batch)]

    report("Warming up")
    batch = engine.open_batch(cell.batch, max(room, cell.length))
    # A GPU picks kernels for each size, so it sees the real one first. A CPU has only pages to touch.
    size = cell.prompt_tokens if engine.info.gpus else min(cell.prompt_tokens, _WARM_UP_PROMPT)
    left = batch.warm_up_steps if cell.gen_tokens > 1 else 1
    while left > 0:
        batch.prepare(texts(0))
        steps = sum(1 for _ in batch.run(texts(size), min(left + 1, cell.gen_tokens)))
        left, size = left - max(1, steps - 1), min(size, _WARM_UP_PROMPT)
    contexts = texts(cell.depth)
    if cell.depth:
        report(f"Filling {cell.depth:,} tokens of context")
    batch.prepare(contexts)
    yield ev.WarmedUp(time.monotonic())
    for repeat in range(request.repeats):
        if repeat:
            batch.prepare(contexts)
        prompts = texts(cell.prompt_tokens)
        started = time.monotonic()
        arrivals = tuple(
            step.t if isinstance(step, PastStep) else time.monotonic()
            for step in batch.run(prompts, cell.gen_tokens)
        )
        stream = Stream(started, cell.prompt_tokens, cell.depth, len(arrivals), arrivals)
        yield ev.Measured(time.monotonic(), (stream,) * cell.batch)
    yield ev.CellEnded(time.monotonic())
