"""Timing a step's parts in llama.cpp, by `cb_eval` in a second context.

A context cannot shed its callback, so the one that generates never has it. That one times the plain steps,
and gets its cache back afterwards.
"""

import ctypes
import statistics
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle, pairwise
from time import perf_counter
from typing import Any, NamedTuple

import llama_cpp as lib
import psutil
from msgspec.structs import replace

from gputop_llm.core.commands import Load
from gputop_llm.core.errors import Problem
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.step_times import Merged, PartName, StepTimes
from gputop_llm.core.units import binary
from gputop_llm.engines.engine import filler_tokens, shared_prefix
from gputop_llm.engines.llamacpp import ggml
from gputop_llm.engines.llamacpp.graph_parts import Node, node_parts
from gputop_llm.engines.llamacpp.loader import open_context
from gputop_llm.engines.local.breakdown import MOST_ROUNDS, NoBreakdown, check_not_stopped, rounds, summarize

# On a GPU, each piece between two stops gets a CUDA graph of its own.
_WARM_UP_STEPS = 3
# Single steps need no more, and it keeps the second context's compute buffer small.
_SMALL_CHUNK = 16
# A recurrent state cannot be cut back, so its steps may be this much further on than was asked.
_DRIFT, _LEAST_DRIFT = 0.05, 8


class Conversation(NamedTuple):
    """The generating context, on loan."""

    model: Any
    context: Any
    tokens: list[int]
    """What its cache holds."""
    info: ModelInfo
    load: Load
    adopt: Callable[[Any], None]
    """Takes the context that replaces it, if it had to make room."""


class _Cache(NamedTuple):
    state: Any
    tokens: int


class _Stamps(NamedTuple):
    started: float
    passed: float
    sampled: float


def _copy_cache(context: Any, tokens: int) -> _Cache:
    """The whole state: a single sequence's would leave out what lies behind a sliding window."""
    size = lib.llama_state_get_size(context)
    if 2 * size > psutil.virtual_memory().available:
        raise NoBreakdown(f"Too little RAM is free to copy this {binary(size)} cache. Use a shorter prompt.")
    state = (ctypes.c_uint8 * size)()
    if not lib.llama_state_get_data(context, state, size):
        raise NoBreakdown("llama.cpp cannot copy this model's cache. Use --probe or --explain instead.")
    return _Cache(state, tokens)


def _restore_cache(context: Any, cache: _Cache) -> None:
    lib.llama_memory_clear(lib.llama_get_memory(context), False)
    if not lib.llama_state_set_data(context, cache.state, len(cache.state)):
        raise Problem("llama.cpp could not read back this model's cache for the breakdown. Load it again.")


def _decode(context: Any, tokens: list[int]) -> None:
    array = (lib.llama_token * len(tokens))(*tokens)
    if status := lib.llama_decode(context, lib.llama_batch_get_one(array, len(tokens))):
        raise NoBreakdown(f"llama.cpp failed to evaluate a step (status {status}). Try a smaller --context.")
    lib.llama_synchronize(context)


def _is_recurrent(model: Any) -> bool:
    return bool(lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model))


def _drift(tokens: int) -> int:
    return max(_LEAST_DRIFT, int(_DRIFT * tokens))


def _cache_with(source: Conversation, saved: _Cache, tokens: list[int], cancelled: threading.Event) -> _Cache:
    """A cache that starts with the tokens, which is the conversation's own unless a probe has replaced it."""
    kept, memory = shared_prefix(tokens, source.tokens), lib.llama_get_memory(source.context)
    is_too_far = _is_recurrent(source.model) and saved.tokens > len(tokens) + _drift(len(tokens))
    if kept == len(tokens) and not is_too_far:
        return saved
    if _is_recurrent(source.model) or not lib.llama_memory_seq_rm(memory, 0, kept, -1):
        lib.llama_memory_clear(memory, False)
        kept = 0
    for start in range(kept, len(tokens), source.info.prefill_chunk):
        check_not_stopped(cancelled)
        _decode(source.context, tokens[start : start + source.info.prefill_chunk])
    return _copy_cache(source.context, len(tokens))


class _Steps:
    """Decode steps that all start from the same `depth` tokens."""

    def __init__(self, context: Any, cache: _Cache, depth: int, sampler: Any) -> None:
        self._context, self._cache, self._depth, self._sampler = context, cache, depth, sampler
        model = lib.llama_get_model(context)
        vocabulary = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
        self._tokens = cycle(filler_tokens(MOST_ROUNDS, vocabulary))
        self._is_recurrent = _is_recurrent(model)
        self._most_ahead = min(_drift(depth), lib.llama_n_ctx(context) - cache.tokens)
        self._ahead = 0
        _restore_cache(context, cache)

    def _rewind(self) -> None:
        if not self._is_recurrent:
            lib.llama_memory_seq_rm(lib.llama_get_memory(self._context), 0, self._depth, -1)
        elif self._ahead >= self._most_ahead:
            _restore_cache(self._context, self._cache)
            self._ahead = 0
        self._ahead += 1

    def take(self) -> _Stamps:
        self._rewind()
        token = next(self._tokens)
        started = perf_counter()
        _decode(self._context, [token])
        passed = perf_counter()
        lib.llama_sampler_sample(self._sampler, self._context, -1)
        return _Stamps(started, passed, perf_counter())

    def seconds(self) -> float:
        stamps = self.take()
        return stamps.sampled - stamps.started


class _Stopwatch:
    """The callback. llama.cpp asks, node by node, whether to stop; then it runs up to the stop, and tells."""

    def __init__(self) -> None:
        self.callback = lib.ggml_backend_sched_eval_callback(self._on_node)
        self._nodes: list[Node] | None = None
        self._asks: list[float] = []
        self._ends: list[float] = []
        self._parts: list[PartName] = []
        self._stops: list[bool] = []
        self._answers: Iterator[bool] = iter(())

    def _on_node(self, tensor: int, is_question: bool, _: object) -> bool:
        if not is_question:
            self._ends.append(perf_counter())
            return True  # Anything else skips the rest of the graph, in silence.
        self._asks.append(perf_counter())
        if self._nodes is not None:
            self._nodes.append(Node(_text_of("get_name", tensor), _text_of("op_desc", tensor)))
        return next(self._answers, False)

    def learn_graph(self, steps: _Steps, info: ModelInfo) -> Merged:
        nodes: list[Node] = []
        self._nodes = nodes
        steps.take()
        self._nodes = None
        found = node_parts(nodes, info.shape)
        if found is None:
            raise NoBreakdown("llama.cpp does not name the layers of this architecture. Use --probe instead.")
        self._parts, merged = found
        self._stops = [*(part != following for part, following in pairwise(self._parts)), True]
        return merged

    def time(self, steps: _Steps) -> dict[PartName, float] | None:
        """None for a step whose graph is another, as the first after a recurrent state was restored."""
        self._asks, self._ends, self._answers = [], [], iter(self._stops)
        stamps = steps.take()
        if len(self._asks) != len(self._parts) or len(self._ends) != sum(self._stops):
            return None
        # Most calls follow each other with no work between, which gives the cost of the call itself.
        call_s = statistics.median(later - earlier for earlier, later in pairwise(self._asks))
        seconds: dict[PartName, float] = defaultdict(float)
        last, ends = self._asks[0], iter(self._ends)
        for part, stops in zip(self._parts, self._stops, strict=True):
            seconds[part] -= call_s
            if stops:
                end = next(ends)
                seconds[part] += end - last - call_s
                last = end
        seconds["host"] += (self._asks[0] - stamps.started) + (stamps.passed - last)
        seconds["sampling"] = stamps.sampled - stamps.passed
        return seconds


def _text_of(what: str, tensor: int) -> str:
    raw: bytes | None = ggml.call(what, ctypes.c_char_p, ctypes.c_void_p(tensor))
    return (raw or b"").decode(errors="replace")


class _Experiment:
    def __init__(self, source: Conversation, sampler: Any, cancelled: threading.Event) -> None:
        self._source, self._sampler, self._cancelled = source, sampler, cancelled
        self._stopwatch = _Stopwatch()
        self.generating = source.context

    def run(self, cache: _Cache, depth: int) -> StepTimes:
        plain = _Steps(self.generating, cache, depth, self._sampler)
        plain.take()
        if second := self._open_second(cache):
            return self._time(second, cache, depth, plain.seconds)
        # The two do not fit at once, so the plain steps come first, and their context makes room.
        earlier = cycle([plain.seconds() for _ in rounds(self._cancelled)])
        with self._without_generating():
            second = self._open_second(cache)
            if second is None:
                raise NoBreakdown("There is no memory for a second context. Lower --context.")
            return self._time(second, cache, depth, earlier.__next__)

    def _open_second(self, cache: _Cache) -> Any:
        load, threads = replace(self._source.load, chunk=_SMALL_CHUNK), self._source.info.threads or 1
        size = min(self._source.info.context, cache.tokens + _drift(cache.tokens))
        try:
            return open_context(self._source.model, size, threads, load.kv, 1, load, self._stopwatch.callback)
        except Problem:
            return None

    @contextmanager
    def _without_generating(self) -> Iterator[None]:
        model, info, load = self._source.model, self._source.info, self._source.load
        lib.llama_free(self.generating)
        self.generating = None
        try:
            yield
        finally:
            self.generating = open_context(model, info.context, info.threads or 1, load.kv, load=load)
            self._source.adopt(self.generating)

    def _time(self, second: Any, cache: _Cache, depth: int, plain_step: Callable[[], float]) -> StepTimes:
        """Frees `second`."""
        try:
            steps = _Steps(second, cache, depth, self._sampler)
            steps.take()
            merged = self._stopwatch.learn_graph(steps, self._source.info)
            for _ in range(_WARM_UP_STEPS if self._source.info.gpus else 0):
                self._stopwatch.time(steps)
            pairs = [(plain_step(), self._stopwatch.time(steps)) for _ in rounds(self._cancelled)]
        finally:
            lib.llama_free(second)
        timed = [parts for _, parts in pairs if parts]
        if not timed:
            raise NoBreakdown(
                "llama.cpp builds another graph for each step of this model. Use --probe instead."
            )
        return summarize([seconds for seconds, _ in pairs], timed, merged)


def time_parts(
    source: Conversation, tokens: list[int], sampler: Any, cancelled: threading.Event
) -> StepTimes:
    """For a step that follows `tokens`."""
    saved, experiment = (
        _copy_cache(source.context, len(source.tokens)),
        _Experiment(source, sampler, cancelled),
    )
    try:
        return experiment.run(_cache_with(source, saved, tokens, cancelled), len(tokens))
    finally:
        if experiment.generating:
            _restore_cache(experiment.generating, saved)
