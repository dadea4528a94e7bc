"""What the worker notes about its own runs: waits for a core, and rates that outdate the cache."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.engines import engine_spec
from gputop_llm.core.model import ModelInfo, Rates
from gputop_llm.core.roofline.verdict import Demand, Roofline
from gputop_llm.engines.local.roof_cache import forget_probe, note_excess
from gputop_llm.engines.local.short_probe import probe_key
from gputop_llm.sensors.core_wait import CoreWait

# A run this much faster than the probe's best step shows that the probe was slowed.
_PROBE_OUTRUN = 1.2


def check_roofs(info: ModelInfo, demand: Demand | None, seconds: float) -> None:
    """Tell the cache if this work passed a measured roof."""
    if demand is None or seconds <= 0 or demand.roofs != "measured" or info.prefill_threads:
        return
    memory, compute = ((least or 0) / seconds for least in (demand.memory_s, demand.compute_s))
    if max(memory, compute) <= 1:
        return
    for roofs in (place.roofs for place in info.placements):
        reached = Rates(
            memory * (roofs.measured.bandwidth or 0) if memory > 1 else None,
            compute * (roofs.measured.compute or 0) if compute > 1 else None,
        )
        if roofs.conditions:
            note_excess(roofs.conditions.setup, reached)


def _check_decode(info: ModelInfo, context: int, steps: int, seconds: float) -> None:
    check_roofs(info, Roofline(info).decode(context + 1, steps), seconds)
    key = probe_key(info)
    if key and info.probe and _PROBE_OUTRUN * seconds < steps * info.probe.one_s:
        forget_probe(key)


def _start_watch(info: ModelInfo) -> CoreWait | None:
    """Only this process's threads are seen, and on a GPU they mostly wait for the device."""
    return CoreWait() if engine_spec(info.engine).in_process and not info.gpus else None


def _share(wait: CoreWait | None) -> float | None:
    return wait.share() if wait else None


def watched_run(info: ModelInfo, steps: Iterable[ev.Event]) -> Iterator[ev.Event]:
    """The same events, with `core_wait`. The cache is written only once the timed work is over."""
    wait = _start_watch(info)
    prefilled: ev.Prefilled | None = None
    first_t = last_t = 0.0
    tokens, was_drafted = 0, False
    for step in steps:
        if isinstance(step, ev.Token):
            first_t, last_t, tokens = first_t if tokens else step.t, step.t, tokens + 1
        elif isinstance(step, ev.Speculated):
            was_drafted = True
        elif isinstance(step, ev.Prefilled):
            step = prefilled = replace(step, core_wait=_share(wait))
            wait = _start_watch(info)
        elif isinstance(step, ev.RunEnded) and prefilled:
            step = replace(step, core_wait=_share(wait))
            if prefilled.tokens:
                demand = Roofline(info).prefill(prefilled.tokens, prefilled.cached)
                check_roofs(info, demand, prefilled.seconds)
            # Drafted tokens outrun the roofs by design.
            if tokens > 1 and not was_drafted:
                _check_decode(info, prefilled.tokens + prefilled.cached, tokens - 1, last_t - first_t)
        yield step


def watched_cell(info: ModelInfo, events: Iterable[ev.Event]) -> Iterator[ev.Event]:
    """The same events, with the `core_wait` of the cell's repeats."""
    wait = None
    for event in events:
        if isinstance(event, ev.WarmedUp):
            wait = _start_watch(info)
        elif isinstance(event, ev.CellEnded):
            event = replace(event, core_wait=_share(wait))
        yield event
