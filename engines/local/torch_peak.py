"""The most VRAM that torch's allocator held. Sampling can miss a brief peak; torch's own count cannot."""

import sys

from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.engines.engine import BasicEngine, peak_memory


def with_torch_peak(event: ev.Event, engine: BasicEngine) -> ev.Event:
    """Adds the peak to an event that ends a load, a run or a bench cell. Reading the peak also resets it."""
    if isinstance(event, ev.WarmedUp):
        peak_memory(engine)  # So far it includes the cache of the cell before.
    elif isinstance(event, ev.Loaded | ev.RunEnded | ev.CellEnded):
        return replace(event, torch_peak_bytes=sum(peak_memory(engine).values()) or None)
    return event


def torch_peak_at_failure() -> int | None:
    """Needs no engine, since a load that fails leaves none."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    try:
        peaks = [torch.cuda.max_memory_reserved(ordinal) for ordinal in range(torch.cuda.device_count())]
    except Exception:  # After a CUDA error, any call may fail.
        return None
    return sum(peaks) or None
