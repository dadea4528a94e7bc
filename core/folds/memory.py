"""What fills each device that the model is on."""

from msgspec import Struct

from gputop_llm.core.folds.peaks import device_memory
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.model import ModelInfo, Placement
from gputop_llm.core.roofline.work import Part


class MemoryUse(Struct, frozen=True):
    """Weights and cache are counted from the model's shape; the rest is what the readings leave over."""

    device: str
    name: str
    weights: int
    kv_used: int
    kv_reserved: int
    ours_other: int | None
    """None when the driver does not say what our process holds; `others` then includes it."""
    others: int
    free: int


def _use(snapshot: Snapshot, model: ModelInfo, place: Placement) -> MemoryUse | None:
    used, total, ours = device_memory(snapshot.sample, snapshot.worker_pid, model, place)
    if model.server or model.shape is None or used is None or total is None:
        return None
    part = Part(model.shape, place.layers, place.head, 2, place.without_experts, place.only_experts)
    weights = round(part.stored_bytes * place.share)
    per_token = part.kv_elements_per_token * model.kv_element_bytes * place.share
    state = part.state_bytes * place.share
    cache = round(state + per_token * model.context)
    kv_used = round(state + per_token * min(snapshot.context_used, model.context))
    ours_other = None if ours is None else max(0, ours - weights - cache)
    held = weights + cache + (ours_other or 0)
    others = max(0, used - held)
    return MemoryUse(
        place.device,
        place.name,
        weights,
        kv_used,
        cache - kv_used,
        ours_other,
        others,
        max(0, total - held - others),
    )


def memory_use(snapshot: Snapshot) -> list[MemoryUse]:
    model = snapshot.model
    return [use for place in model.placements if (use := _use(snapshot, model, place))] if model else []
