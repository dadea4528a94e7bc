"""The model that `make run` opens with: one large enough that this card's memory binds its decoding.

A small model keeps a GPU waiting on Python, and "overhead-bound" would teach a new user nothing.
"""

from collections.abc import Iterable

from gputop_llm.core.commands import SUGGESTED
from gputop_llm.core.readings import Gpu

_LLAMA_8B = "turboderp/Llama-3.1-8B-Instruct-exl2"
# Best first: the free VRAM that it takes at the default context, and the bandwidth above which to prefer it.
# At 4 bits, an H100 would need over 200 tokens/s to reach a quarter of its memory roof.
_CANDIDATES = (
    (f"{_LLAMA_8B}@8.0bpw", 12e9, 2e12),
    (f"{_LLAMA_8B}@4.0bpw", 8e9, 0),
    ("turboderp/Llama-3.2-3B-Instruct-exl2@4.0bpw", 5e9, 0),
)


def _free_bytes(gpu: Gpu) -> int:
    if gpu.memory_total_bytes is None or gpu.memory_used_bytes is None:
        return 0  # No download of gigabytes on a guess.
    return gpu.memory_total_bytes - gpu.memory_used_bytes


def default_model(gpus: Iterable[Gpu]) -> str:
    """For the roomiest of the GPUs that ExLlamaV2 can use. With none, a model that any CPU runs."""
    gpu = max(gpus, key=_free_bytes, default=None)
    if gpu is None:
        return SUGGESTED
    for model, needed_bytes, slowest in _CANDIDATES:
        if _free_bytes(gpu) >= needed_bytes and (not slowest or (gpu.nominal.bandwidth or 0) > slowest):
            return model
    return SUGGESTED
