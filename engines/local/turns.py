"""One turn of a contender in `tune`: its settings put in force, and the job timed once."""

import random
import threading
import time
from collections.abc import Iterator
from importlib.resources import files
from itertools import cycle, islice

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Generate, Measure, Sampling, Settings, TakeTurn
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.trial import Stream
from gputop_llm.engines.engine import BasicEngine
from gputop_llm.engines.local.trials import measure_cell
from gputop_llm.models.storage import Report

_PASSAGE = 256
_WARM_UP_STEPS = 3


def take_turn(engine: BasicEngine, turn: TakeTurn, report: Report) -> Iterator[ev.Event]:
    """Measured, then CellEnded."""
    if turn.retune:
        engine.retune(turn.retune)  # type: ignore[attr-defined]
    if turn.cell.batch > 1:
        yield from measure_cell(engine, Measure(turn.cell, 1), report, engine.info.context)
        return
    yield ev.Measured(time.monotonic(), (_one_stream(engine, turn, report),))
    yield ev.CellEnded(time.monotonic())


def _texts(engine: BasicEngine, turn: TakeTurn) -> tuple[list[int], list[int]]:
    """The tokens of the depth and of the prompt.

    What follows the prompt's last passage is nowhere in the context, so a drafter cannot just copy it.
    """
    cell = turn.cell
    prose = engine.encode(files("gputop_llm.models").joinpath("scoring_text.txt").read_text("utf-8"), False)
    middle = len(prose) // 2
    depth = list(islice(cycle(prose[:middle]), cell.depth))
    if turn.prompt is not None:
        template = engine.template
        text = template.render(Generate(turn.prompt)) if template else turn.prompt
        return depth, engine.encode(text, not template)
    end = random.Random(turn.seed).randint(min(len(prose), middle + _PASSAGE), len(prose))
    passage = prose[middle:end][-min(_PASSAGE, cell.prompt_tokens) :]
    return depth, [*islice(cycle(prose[:middle]), cell.prompt_tokens - len(passage)), *passage]


def _one_stream(engine: BasicEngine, turn: TakeTurn, report: Report) -> Stream:
    cell, never = turn.cell, threading.Event()
    depth, prompt = _texts(engine, turn)
    if depth:
        # Another first token each time, so that the cache knows the depth and nothing of the prompt.
        prompt = [random.randrange(engine.vocabulary), *(prompt[1:] if turn.prompt is None else prompt)]
    needed = len(depth) + len(prompt) + cell.gen_tokens
    if needed > engine.info.context:
        raise BadInput(
            f"The job takes {needed:,} tokens, and the context is {engine.info.context:,}. Raise --context, "
            "or lower --depth."
        )
    if depth:
        report(f"Filling {cell.depth:,} tokens of context")
    # A GPU picks kernels for each size, so it sees the real one first. A CPU has only pages to touch.
    opening = depth + (prompt[::-1] if engine.info.gpus else prompt[-1:])
    steps = min(_WARM_UP_STEPS, cell.gen_tokens)
    list(engine.generate(opening, Settings(steps, ignore_eos=True), bool(depth), never))
    report("Measuring")
    settings = Settings(cell.gen_tokens, Sampling(seed=turn.seed), ignore_eos=True)
    started = time.monotonic()
    return _as_stream(started, list(engine.generate(depth + prompt, settings, bool(depth), never)))


def _as_stream(started: float, steps: list[ev.Event]) -> Stream:
    prefilled = next((step for step in steps if isinstance(step, ev.Prefilled)), None)
    tokens = [step for step in steps if isinstance(step, ev.Token)]
    if prefilled is None or not tokens:
        raise Problem("The model gave no tokens to time. Try `run`.")
    totals = [step.totals for step in steps if isinstance(step, ev.Speculated)]
    return Stream(
        started,
        prefilled.tokens,
        prefilled.cached,
        sum(token.count for token in tokens),
        tuple(token.t for token in tokens),
        tokens[0].count,
        speculation=totals[-1] if totals else None,
    )
