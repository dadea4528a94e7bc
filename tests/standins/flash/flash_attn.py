"""A stand-in for flash-attn, in plain torch, so that ExLlamaV2's paged path runs."""

import os

import torch
from torch.nn.functional import scaled_dot_product_attention

if error := os.environ.get("STANDIN_FLASH_ERROR"):
    raise ImportError(error)

__version__ = "2.7.4"
flash_attn_varlen_func = None


def flash_attn_func(q, k, v, causal=False, softmax_scale=None, window_size=None, softcap=0.0):
    assert causal
    queries, keys = q.shape[1], k.shape[1]
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    heads_first = (tensor.transpose(1, 2).float() for tensor in (q, k, v))
    out = scaled_dot_product_attention(*heads_first, visible, scale=softmax_scale, enable_gqa=True)
    return out.transpose(1, 2).half().contiguous()


def flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens, block_table, **options):
    page, outputs = k_cache.shape[1], []
    for row, pages in enumerate(block_table.long()):
        past = int(cache_seqlens[row])
        positions = torch.arange(past + (0 if k is None else k.shape[1]))
        where = pages[positions // page], positions % page
        if k is not None:
            new = where[0][past:], where[1][past:]
            k_cache[new], v_cache[new] = k[row], v[row]
        outputs.append(
            flash_attn_func(q[row : row + 1], k_cache[where][None], v_cache[where][None], **options)
        )
    return torch.cat(outputs)
