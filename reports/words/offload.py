"""The words for a run whose model is partly in RAM."""

from gputop_llm.core.folds.offload_side import COPIED_FROM_TOKENS, ram_share
from gputop_llm.core.folds.run import Phase, Run
from gputop_llm.core.model import CPU, ModelInfo
from gputop_llm.core.units import percent


def what_is_in_ram(model: ModelInfo) -> str | None:
    """None unless the model is divided between a GPU and RAM."""
    in_ram = [place for place in model.placements if place.device == CPU]
    whole, experts = (
        sum(len(getattr(place, name)) for place in in_ram) for name in ("layers", "only_experts")
    )
    if not model.gpus or not (whole or experts):
        return None
    layers = sum(len(place.layers) for place in model.placements)
    if not whole:
        return f"The experts of {experts} of {layers} layers are on the CPU"
    more = f", and the experts of {experts} more," if experts else ""
    return f"{whole} of {layers} layers{more} are on the CPU"


def binding_side(run: Run, phase: Phase) -> str:
    """A sentence with a space before it, or nothing if the sides cannot be told apart."""
    if phase.name != "decode":
        if phase.tokens <= max(COPIED_FROM_TOKENS, run.model.prefill_chunk):
            return ""
        flag = "-ub" if run.model.server else "--chunk"
        return f" Each chunk copies those weights over the bus, so a larger {flag} would help too."
    share = ram_share(run, phase)
    if share is None:
        return ""
    side, own = ("RAM's bandwidth", share) if share >= 0.5 else ("The GPU", 1 - share)
    return f" {side} binds: its side is {percent(own)} of a step's reading time."
