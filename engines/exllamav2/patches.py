"""Replacements for methods of ExLlamaV2 0.3.2 that are slow or wrong on a GPU."""

from functools import cache
from typing import Any

import torch
from exllamav2.attn import ExLlamaV2Attention
from exllamav2.linear import ExLlamaV2Linear
from exllamav2.rmsnorm import ExLlamaV2RMSNorm
from torch.nn import functional

_AMPERE = 8
_library_attention = ExLlamaV2Attention._attn_torch
_library_linear = ExLlamaV2Linear.forward
_library_load = ExLlamaV2Linear.load
_library_split_norm = ExLlamaV2RMSNorm.forward_tp


@cache
def all_gpus_have_flash_kernels() -> bool:
    """flash-attn, and torch's own version of it, need Ampere or newer."""
    ordinals = range(torch.cuda.device_count())
    return all(torch.cuda.get_device_properties(ordinal).major >= _AMPERE for ordinal in ordinals)


def uses_sdpa(config: Any) -> bool:
    """Otherwise attention without flash-attn is plain matrix products, over copies of K and V."""
    return not (config.no_sdpa or config.attn_logit_softcapping)


def _attention(
    layer: Any, batch: int, length: int, q: Any, k: Any, v: Any, params: Any, config: Any, causal: bool = True
) -> Any:
    """Attention that reads K and V where they lie. The library first copies them for every query head.

    The tensors are (batch, tokens, heads, head size).
    """
    ordinary = causal and params.input_mask is None and params.cu_seqlens is None and uses_sdpa(config)
    past_window = 0 < layer.sliding_window < k.shape[1]
    # Of torch's fast kernels only flash takes grouped heads, and only since torch 2.5.
    groups_prefill = all_gpus_have_flash_kernels() and torch.__version__ >= "2.5"
    if not ordinary or past_window or (length > 1 and not groups_prefill):
        return _library_attention(layer, batch, length, q, k, v, params, config, causal)
    keys, values = k.transpose(1, 2), v.transpose(1, 2)
    if length == 1:
        # One token needs no mask, so the query heads that share a K/V head can pose as its tokens.
        queries = q.reshape(batch, k.shape[2], -1, q.shape[3])
        attended = functional.scaled_dot_product_attention(queries, keys, values, scale=layer.scaling)
    else:
        mask = params.get_block_diag_mask(q.device)
        attended = functional.scaled_dot_product_attention(
            q.transpose(1, 2), keys, values, mask, scale=layer.scaling, enable_gqa=True
        ).transpose(1, 2)
    return attended.reshape(batch, length, -1).contiguous()


def _linear(layer: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
    """A batch's last tokens reach the head as a strided view, and the kernel takes a bare pointer."""
    if isinstance(hidden_states, torch.Tensor):
        hidden_states = hidden_states.contiguous()
    return _library_linear(layer, hidden_states, *args, **kwargs)


def _load_linear(layer: Any, *args: Any, output_map: Any = None, **kwargs: Any) -> Any:
    """The library folds down_proj's permutation into the columns of gate and up, but not into their bias."""
    permutation = _library_load(layer, *args, output_map=output_map, **kwargs)
    if output_map is not None and "bias" in (layer.q_tensors or {}):
        bias = layer.q_tensors["bias"]
        # In place, since the kernel already holds its address.
        with torch.inference_mode():
            bias.copy_(bias[output_map.to(bias.device)])
    return permutation


class _Replicas(list[Any]):
    """One hidden state on each GPU."""

    def narrow(self, dimension: int, start: int, length: int) -> list[Any]:
        return [state.narrow(dimension, start, length).contiguous() for state in self]


def _split_norm(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Under tensor parallelism the last norm gives a list, which `last_id_only` narrows as if a tensor."""
    return _Replicas(_library_split_norm(layer, *args, **kwargs))


def patch_library() -> None:
    # On Hopper and newer torch would pick cuDNN, which builds a plan for every new length of the cache.
    torch.backends.cuda.enable_cudnn_sdp(False)
    ExLlamaV2Attention._attn_torch = _attention
    ExLlamaV2Linear.forward = _linear
    ExLlamaV2Linear.load = _load_linear
    ExLlamaV2RMSNorm.forward_tp = _split_norm
