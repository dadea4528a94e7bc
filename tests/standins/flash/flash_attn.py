"""A stand-in for flash-attn, in plain torch, so that ExLlamaV2's paged path runs."""

import os

import torch

if error := os.environ.get("STANDIN_FLASH_ERROR"):
    raise ImportError(error)

__version__ = "2.7.4"
flash_attn_varlen_func = None


def flash_attn_func(q, k, v, causal=False, softmax_scale=None, window_size=None, softcap=0.0):
    assert causal
    assert all(tensor.dtype == torch.half and tensor.stride(-1) == 1 for tensor in (q, k, v))
    queries, keys = q.shape[1], k.shape[1]
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    if window_size and window_size[0] >= 0:
        visible = visible.triu(keys - queries - window_size[0])
    grouped = q.float().unflatten(2, (k.shape[2], -1))
    scores = torch.einsum("bqhgd,bkhd->bhgqk", grouped, k.float()) * (softmax_scale or q.shape[3] ** -0.5)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("bhgqk,bkhd->bqhgd", weights, v.float()).flatten(2, 3).half().contiguous()


def flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens, block_table, **options):
    page, outputs = k_cache.shape[1], []
    assert page % 256 == 0 and cache_seqlens.dtype == block_table.dtype == torch.int
    assert len(q) == len(cache_seqlens) == len(block_table)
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
