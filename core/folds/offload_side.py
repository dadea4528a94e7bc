"""For a model that is partly in RAM: which side sets the pace."""

from msgspec.structs import replace

from gputop_llm.core.folds.run import Phase, Run
from gputop_llm.core.model import CPU
from gputop_llm.core.roofline.verdict import Roofline

# From this many tokens on, llama.cpp copies the weights in RAM to the GPU and multiplies them there.
COPIED_FROM_TOKENS = 32


def ram_share(run: Run, phase: Phase) -> float | None:
    """The RAM side's share of the least time of a decode step. None without both sides' bandwidths."""
    context = (run.prompt_tokens or 0) + (phase.tokens + 1) / 2
    in_ram = tuple(place for place in run.model.placements if place.device == CPU)
    whole = Roofline(run.model).decode(context)
    part = Roofline(replace(run.model, placements=in_ram)).decode(context)
    if whole is None or part is None or not whole.memory_s or not part.memory_s:
        return None
    return part.memory_s / whole.memory_s
