"""Tensor parallelism: each matrix is split by columns, and a list holds one part for each GPU.

The context is the list of pinned buffers, through which results return to the host.
"""

import torch
from standin_checks import check, kernel
from standin_layers import NEOX, NO_ROPE, rms_norm, rope_
from standin_matrices import gemm_half_q_half
from torch.nn.functional import silu


def make_tp_context(*splits_then_buffers):
    return splits_then_buffers[5]


def free_tp_context(pinned):
    pinned.clear()


def tp_broadcast(pinned, buffer, source, kind, targets, dim, device):
    check("source", source)
    for target in targets:
        target.copy_(source)


def tp_gather(pinned, buffer, parts, kind, targets, *rest):
    whole = torch.cat(parts, -1)
    pinned[buffer][: whole.numel()] = whole.flatten()
    tp_broadcast(pinned, buffer, whole, kind, targets, 1, -1)


def gemm_half_q_half_tp(xs, matrices, outs, *rest):
    for x, matrix, out in zip(xs, matrices, outs, strict=True):
        gemm_half_q_half(x, matrix, out, False)


def rms_norm_tp(xs, weights, outs, eps, pinned):
    for x, weight, out in zip(xs, weights, outs, strict=True):
        rms_norm(x, weight, out, eps)


def _normed(x, scratch, norms, eps):
    assert all(len(x) <= len(buffer) for buffers in scratch for buffer in buffers), "too many rows"
    normed = torch.empty_like(x)
    rms_norm(x, norms[0], normed, eps)
    return normed


def _product(rows, matrices):
    return torch.cat([matrix.multiply(rows) for matrix in matrices], -1)


@kernel
def tp_mlp_forward_(pinned, x, *rest):
    norms, eps, gate, up, down, gelu = rest[6:]
    assert not gelu
    normed = _normed(x, rest[:6], norms, eps)
    out = x + _product(silu(_product(normed, gate)) * _product(normed, up), down)
    pinned[0][: out.numel()] = out.flatten()


def _attend(pinned, x, arguments, tables, scale):
    from flash_attn import flash_attn_with_kvcache

    keys, values, norms, eps, *projections, out_proj = arguments[7:15]
    head_dim, rope_style, batch, length, sin, cos, past_lens = arguments[15:]
    normed, attended = _normed(x, arguments[:7], norms, eps), []
    for gpu, table in enumerate(tables):
        q, k, v = (
            parts[gpu].multiply(normed).half().view(batch, length, -1, head_dim) for parts in projections
        )
        for heads in (q, k) if rope_style != NO_ROPE else ():
            rope_(heads, sin[gpu], cos[gpu], 0, heads.shape[2], head_dim, past_lens[gpu], rope_style == NEOX)
        own = keys[gpu], values[gpu], k, v, past_lens[gpu], table
        attended.append(flash_attn_with_kvcache(q, *own, causal=True, softmax_scale=scale))
    out = x + _product(torch.cat(attended, 2), out_proj)
    pinned[0][: out.numel()] = out.flatten()


@kernel
def tp_attn_forward_paged_(pinned, x, *rest):
    _attend(pinned, x, rest[:-2], *rest[-2:])


@kernel
def tp_attn_forward_(pinned, x, *rest):
    """Each row of an unpaged cache is one long page."""
    batch, gpus = rest[17], len(rest[7])
    _attend(pinned, x, rest[:-1], [torch.arange(batch, dtype=torch.int)[:, None]] * gpus, rest[-1])
