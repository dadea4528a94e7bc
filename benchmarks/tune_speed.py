"""The target for `tune`: near the best of an exhaustive search, in a quarter of its time."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from queue import SimpleQueue
from typing import Any

import psutil

import gputop_llm
from benchmarks.contenders import model_file
from benchmarks.ratios import Result, against, at_most, median_ratio
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load, TakeTurn
from gputop_llm.core.sweep import Cell
from gputop_llm.core.trial import Trial
from gputop_llm.engines.process.client import WorkerClient

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CELL = Cell(32, 24, depth=256)
# The budget starts once the model is loaded.
_LOADING_S = 3


class _Contender:
    def __init__(self, load: Load, workers: ExitStack) -> None:
        self._events: SimpleQueue[ev.Event] = SimpleQueue()
        self._worker = workers.enter_context(closing(WorkerClient(load, self._events.put)))

    def decode_tok_s(self) -> float:
        self._worker.send(TakeTurn(_CELL))
        while not isinstance(event := self._events.get(), ev.Measured):
            assert not isinstance(event, ev.Failed), event
        return Trial(event.streams).decode_tok_s or 0


def tune(threads: int, turns: int) -> Iterator[Result]:
    """The exhaustive search is a bench over every combination. Both winners are then timed in turns."""
    model = str(model_file(_MODEL, "Q4_0"))
    counts = sorted({threads, psutil.cpu_count(logical=False) or 1})
    job: dict[str, Any] = {
        "prompt_tokens": _CELL.prompt_tokens, "gen_tokens": _CELL.gen_tokens, "depth": _CELL.depth,
        "measure_roofs": "never",
    }  # fmt: skip
    space = {
        "threads": counts,
        "prefill_threads": counts,
        "flash_attn": ["on", "off"],
        "chunk": [64, 128, 256, 512],
    }

    started = time.monotonic()
    every = gputop_llm.bench(model, **job | space)
    exhaustive_s, started = time.monotonic() - started, time.monotonic()
    tuned = gputop_llm.tune(model, threads=threads, budget=max(1, exhaustive_s / 4 - _LOADING_S), **job)
    tune_s = time.monotonic() - started
    detail = f"{tune_s:.0f} s against {exhaustive_s:.0f} s for {len(every.rows)} settings"
    yield at_most("tune's time / exhaustive search's", tune_s / exhaustive_s, 0.25, detail=detail)

    assert tuned.best
    best = next(winner.settings for winner in every.winners if winner.phase == "decode")
    with ExitStack() as workers:
        theirs = _Contender(_load(model, best), workers)
        ours = _Contender(_load(model, tuned.best.settings), workers)
        ratios = against(theirs.decode_tok_s, ours.decode_tok_s, min(turns, 25))
    yield median_ratio("decode with tune's settings / with the exhaustive search's", ratios, 0.95)


def _load(model: str, settings: dict[str, Any]) -> Load:
    return Load(**{"model": model, "measure": "never", **settings})
