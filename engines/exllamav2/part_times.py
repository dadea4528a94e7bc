"""Timing a step's parts in ExLlamaV2, by CUDA events around its modules and its attention kernels.

Its CUDA graphs lie inside these calls, so the events leave them whole, and nothing waits within a pass.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from time import perf_counter
from typing import Any

import torch
from exllamav2 import attn
from exllamav2.generator import ExLlamaV2DynamicJob
from exllamav2.parallel_decoder import ExLlamaV2ParallelDecoder
from exllamav2.util import cuda_sync_active

from gputop_llm.core.model import ModelInfo
from gputop_llm.core.step_times import Merged, PartName, StepTimes
from gputop_llm.engines.local.breakdown import NoBreakdown, check_not_stopped, rounds, summarize

_UNPAGED_KERNELS = ("_attn_torch", "_attn_flash", "_attn_xformers")
# A job's steps add to its context, so it makes only this many: plain and timed by turns.
_STEPS_PER_JOB = 16
Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


@contextmanager
def _wrapped(owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    """The modules have no hooks, so a method is shadowed on its instance."""
    original, is_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, wrapper(original))
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


def _blocks(model: Any) -> Iterator[tuple[Any, PartName]]:
    """The modules that run on a GPU. The embedding is looked up by the host."""
    for index, module in enumerate(model.modules):
        if index >= model.head_layer_idx - 1:
            yield module, "head"
        elif isinstance(module, ExLlamaV2ParallelDecoder):
            yield from ((module.input_layernorm, "attention"), (module.attn, "attention"))
            yield module.mlp, "feed_forward"
        elif isinstance(module, attn.ExLlamaV2Attention):
            yield module, "attention"
        elif hasattr(module, "layer_idx"):
            yield module, "feed_forward"


class _Stopwatch:
    """Each mark is an event, and names the part that the stream works on until the next one."""

    def __init__(self, generator: Any, quantized_cache: bool) -> None:
        self._generator, self._quantized_cache = generator, quantized_cache
        self._pools: dict[int, list[Any]] = defaultdict(list)
        self._marks: list[tuple[Any, int, PartName | None]] = []
        self._device, self._sampling_s = 0, 0.0
        self._part: PartName | None = None

    def _mark(self, part: PartName | None) -> None:
        pool = self._pools[self._device]
        event = pool.pop() if pool else torch.cuda.Event(enable_timing=True)
        # The library has its own stream on each device; an event on another would time nothing.
        event.record(self._generator.model.get_device_context(self._device).stream)
        self._marks.append((event, self._device, part))
        self._part = part

    def _as_part(self, part: PartName, device: int | None = None) -> Wrapper:
        def wrapper(function: Callable[..., Any]) -> Callable[..., Any]:
            def marked(*args: Any, **kwargs: Any) -> Any:
                outer, self._device = self._part, self._device if device is None else device
                self._mark(part)
                result = function(*args, **kwargs)
                self._mark(outer)
                return result

            return marked

        return wrapper

    def _as_sampling(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """It runs on the CPU, after the logits' copy has waited for the GPU."""

        def timed(*args: Any, **kwargs: Any) -> Any:
            started = perf_counter()
            result = function(*args, **kwargs)
            self._sampling_s = perf_counter() - started
            return result

        return timed

    def _calls(self, job: Any) -> Iterator[tuple[Any, str, Wrapper]]:
        yield job, "receive_logits", self._as_sampling
        for module, part in _blocks(self._generator.model):
            yield module, "forward", self._as_part(part, module.device_idx)
            if isinstance(module, attn.ExLlamaV2Attention):
                yield from ((module, name, self._as_part("cache")) for name in _UNPAGED_KERNELS)
        if self._generator.paged:
            yield attn, "flash_attn_with_kvcache", self._as_part("cache")
        for name in ("get_kv_state", "store_kv_state") if self._quantized_cache else ():
            yield self._generator.cache, name, self._as_part("cache")

    def time(self, job: Any) -> dict[PartName, float]:
        with ExitStack() as wrappers:
            for owner, name, wrapper in self._calls(job):
                wrappers.enter_context(_wrapped(owner, name, wrapper))
            whole_s = _step_seconds(self._generator)
        seconds: dict[PartName, float] = defaultdict(float)
        for (start, _, part), (end, _, _) in pairwise(self._marks):
            if part:
                seconds[part] += start.elapsed_time(end) / 1000
        for event, device, _ in self._marks:
            self._pools[device].append(event)
        self._marks.clear()
        seconds["sampling"] = self._sampling_s
        seconds["host"] = whole_s - sum(seconds.values())
        return seconds


def _step_seconds(generator: Any) -> float:
    started = perf_counter()
    generator.iterate()
    cuda_sync_active()
    return perf_counter() - started


@contextmanager
def _job_at(
    generator: Any, tokens: list[int], steps: int, settings: Any, cancelled: threading.Event
) -> Iterator[Any]:
    """A job past its first token, with `steps` to go. Its prompt comes from the cache, if it is there."""
    job = ExLlamaV2DynamicJob(torch.tensor([tokens], dtype=torch.long), steps + 1, gen_settings=settings)
    generator.enqueue(job)
    try:
        while job.new_tokens == 0:
            check_not_stopped(cancelled)
            generator.iterate()
        yield job
    finally:
        if generator.num_remaining_jobs():
            generator.cancel(job)
        if job.new_tokens == 0:
            generator.reset_page_table()


def time_parts(
    generator: Any,
    info: ModelInfo,
    tokens: list[int],
    whole_run: list[int],
    settings: Any,
    cancelled: threading.Event,
) -> StepTimes:
    """For steps around the end of `tokens`. The cache is left holding `whole_run`."""
    if info.tensor_parallel:
        raise NoBreakdown(
            "With --tensor-parallel all GPUs work on each part at once. Drop it for a breakdown."
        )
    # The last step of a job also frees its pages, so it is not timed.
    steps = _STEPS_PER_JOB + 1
    prompt = tokens[: max(1, min(len(tokens) - steps // 2, info.context - steps - 1))]
    if len(prompt) + steps + 1 > info.context:
        raise NoBreakdown("The context has no room for the steps to time. Raise --context.")
    stopwatch = _Stopwatch(generator, quantized_cache=info.kv_element_bytes != 2)
    plain, timed = [], []
    with ExitStack() as jobs:
        for number in rounds(cancelled):
            if 2 * number % _STEPS_PER_JOB == 0:
                jobs.close()
                job = jobs.enter_context(_job_at(generator, prompt, steps, settings, cancelled))
            plain.append(_step_seconds(generator))
            timed.append(stopwatch.time(job))
    if len(whole_run) > 1:
        with _job_at(generator, whole_run[:-1], 0, settings, threading.Event()):
            pass
    return summarize(plain, timed, Merged())
