"""Where ExLlamaV2 put a model, and the attention windows it really applies."""

from typing import Any

import torch
from exllamav2.attn import ExLlamaV2Attention
from exllamav2.parallel_decoder import ExLlamaV2ParallelDecoder
from msgspec.structs import replace

from gputop_llm.core.model import Placement
from gputop_llm.core.shape import ModelShape


def _attention_modules(model: Any) -> list[Any]:
    return [m for m in model.modules if isinstance(m, ExLlamaV2Attention | ExLlamaV2ParallelDecoder)]


def read_placements(model: Any) -> dict[int, Placement]:
    """By torch ordinal, which is not NVML's index."""
    layers = _attention_modules(model)

    def on(ordinal: int, held: tuple[int, ...], head: bool, share: float = 1.0) -> Placement:
        gpu = torch.cuda.get_device_properties(ordinal)
        return Placement(str(getattr(gpu, "uuid", f"cuda:{ordinal}")), gpu.name, held, head, share=share)

    if model.tp_context:
        # The MLP holds most of the weights, so its split stands for all of them.
        columns = {ordinal: end - start for ordinal, start, end in model.tp_context.id_split}
        every = tuple(range(len(layers)))
        return {
            i: on(i, every, True, columns.get(i, 0) / sum(columns.values()))
            for i in model.tp_context.all_devs
        }
    head = model.modules[-1].device_idx
    ordinals = sorted({module.device_idx for module in model.modules if module.device_idx >= 0})
    return {i: on(i, tuple(m.layer_idx for m in layers if m.device_idx == i), head == i) for i in ordinals}


def with_real_windows(shape: ModelShape, model: Any) -> ModelShape:
    """The library ignores the window that some configs state, Mistral's for one."""
    windows = [getattr(module, "attn", module).sliding_window or None for module in _attention_modules(model)]
    layers = (
        replace(layer, attention=layer.attention and replace(layer.attention, window=window))
        for layer, window in zip(shape.layers, windows, strict=True)
    )
    return replace(shape, layers=tuple(layers))
