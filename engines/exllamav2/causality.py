"""Without flash-attn, ExLlamaV2 0.3.2 lets tokens attend to the future. The fix, and the test of it."""

from collections.abc import Callable
from typing import Any

import torch
from exllamav2.attn_params import Params

from gputop_llm.core.errors import Problem
from gputop_llm.engines.engine import filler_tokens
from gputop_llm.engines.exllamav2.patches import patch_library

_HALF = 8
# A leak changes the first half's logits by a good part of what new tokens do to the second half's.
_LEAK_LIMIT = 0.02
_NOISE_MARGIN = 3
_library_mask = Params.get_block_diag_mask


def _mask(params: Any, device: Any) -> Any:
    """The library asks this for SDPA's mask on every causal call, and for text its own answer is None."""
    from torch.nn.attention.bias import causal_lower_right

    if params.cu_seqlens is not None:
        return _library_mask(params, device)
    if params.input_mask is not None:
        return params.get_attn_mask(device)
    return (
        None if params.seq_len == 1 else causal_lower_right(params.seq_len, params.past_len + params.seq_len)
    )


def restore_causal_mask() -> None:
    """Apply the mask's fix, and every other one that the library needs before it runs a model."""
    Params.get_block_diag_mask = _mask
    patch_library()


def check_causality(logits_of: Callable[[list[int]], Any], vocabulary: int) -> None:
    """Two texts with the same first half must get the same logits for it, up to rounding."""
    tokens = filler_tokens(3 * _HALF, vocabulary)
    text, other = tokens[: 2 * _HALF], tokens[:_HALF] + tokens[2 * _HALF :]
    first, again, changed = logits_of(text), logits_of(text), logits_of(other)
    if not torch.isfinite(first).all():
        raise Problem(
            "The model's logits are not finite in FP16. Its files may be damaged; try another version of it."
        )
    # Quantized kernels add with atomics, so even the same text gives slightly different logits.
    noise = float((first - again)[:_HALF].abs().mean())
    leak, scale = (float(half.abs().mean()) for half in (first - changed).split(_HALF))
    if leak > _LEAK_LIMIT * scale + _NOISE_MARGIN * noise:
        raise Problem(
            f"The causality test failed: later tokens changed earlier logits by {leak:.3g} on average, so "
            "answers would be wrong. Install flash-attn or set EXLLAMA_NO_SDPA=1, and please report this."
        )
