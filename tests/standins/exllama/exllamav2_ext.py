"""A stand-in for ExLlamaV2's CUDA extension, in plain torch.

STANDIN_SAMPLES: a file that gets every sampler call, pickled. STANDIN_SCRIPT: a file of token ids that the
sampler returns in turn while the file exists. STANDIN_FAULT: a file whose word picks a failure of the next
kernel call.
"""

import os
import pickle
from pathlib import Path

import torch
from torch.nn.functional import silu

if error := os.environ.get("STANDIN_EXTENSION_ERROR"):
    raise ImportError(error)


def _file(variable):
    return Path(os.environ[variable]) if os.path.exists(os.environ.get(variable, "")) else None  # noqa: PTH110


def _nothing(*args):
    return None


apply_rep_penalty = make_q_attn = make_q_mlp = free_q_matrix = tensor_remap = tensor_remap_4bit = _nothing


def stloader_read(path, offset, size, tensor):
    with Path(path).open("rb") as file:
        file.seek(offset)
        tensor.view(-1).view(torch.uint8).copy_(
            torch.frombuffer(bytearray(file.read(size)), dtype=torch.uint8)
        )


def rms_norm(x, weight, out, eps):
    if fault := _file("STANDIN_FAULT"):
        if fault.read_text() == "exit":
            print("CUDA error: out of memory q_matrix.cu 42", flush=True)
            os._exit(2)
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    x = x.float()
    out.copy_(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float())


def rope_(x, sin, cos, past_len, heads, head_dim, offsets, neox):
    assert neox
    rows = x.view(x.shape[0], -1, heads, head_dim)
    positions = torch.arange(rows.shape[1])[None, :] + past_len
    if not offsets.is_meta:
        positions = positions + offsets.view(-1, 1)
    sin, cos = (table.view(-1, head_dim)[positions][:, :, None].float() for table in (sin, cos))
    first, second = rows.float().chunk(2, -1)
    rows.copy_(rows.float() * cos + torch.cat((-second, first), -1) * sin)


def count_match(a, b, limit):
    length = min(a.shape[-1], b.shape[-1], limit)
    return int((a[0, :length] == b[0, :length]).long().cumprod(0).sum())


def sample_basic(logits, temperature, top_k, top_p, top_a, min_p, tfs, typical, random, tokens, probs, *rest):
    row, temperature = logits.view(-1).float(), temperature * rest[7]
    best = row.topk(top_k or len(row))
    chances = (best.values / temperature).softmax(-1).cumsum(-1)
    token = int(best.indices[min(int((chances < random).sum()), len(chances) - 1)])
    if script := _file("STANDIN_SCRIPT"):
        first, _, later = script.read_text().partition(" ")
        script.write_text(later)
        token = int(first or token)
    if "STANDIN_SAMPLES" in os.environ:
        with Path(os.environ["STANDIN_SAMPLES"]).open("ab") as file:
            call = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
            pickle.dump(call | {"logits": row.numpy(), "token": token}, file)
    tokens.fill_(token)
    probs.fill_(1.0)
    return []


def _unpack(words, bits, dim):
    """Values sit low bits first; 32 must be a multiple of `bits`."""
    shifts = torch.arange(0, 32, bits).view([-1 if axis == dim + 1 else 1 for axis in range(3)])
    return ((words.unsqueeze(dim + 1) >> shifts) & (2**bits - 1)).flatten(dim, dim + 1).float()


def make_group_map(groups, rows):
    from exllamav2.ext import make_group_map_py

    return make_group_map_py(groups, rows)


def make_q_matrix(weight, perm, invperm, scale, scale_max, groups, group_map, zeros, scales, *rest):
    """The handle is the dequantized matrix itself."""
    if scale.is_meta:
        values, offset, scales = _unpack(weight, 4, 0), _unpack(zeros, 4, 1) + 1, scales.float()
    else:
        bits = int(groups[0])
        # The library has already divided the group's largest scale by 256.
        scales = (_unpack(scale, 4, 1) + 1).square() * scale_max.float()[:, None]
        values, offset = _unpack(weight, bits, 0), torch.full_like(scales, 2 ** (bits - 1))
    grouped = values.view(len(scales), -1, values.shape[1])
    return ((grouped - offset[:, None]) * scales[:, None]).flatten(0, 1)


make_q_matrix_split = make_q_matrix


def gemm_half_q_half(x, matrix, out, force):
    out.copy_(x.float() @ matrix)


def _cache_parts(keys, values, offset, width, page_size):
    """Unpaged only. Each of `keys` and `values` is the FP16 state, the codes and the scales."""
    assert not page_size
    for tensors in (keys, values):
        full, codes, scales = (tensor[0, offset : offset + width] for tensor in tensors)
        yield full, codes, scales, 2 ** (8 * codes.shape[-1] // full.shape[-1] - 1)


def fp16_to_q_kv(k, k_codes, k_scales, v, v_codes, v_scales, batch, offset, width, page_size, *rest):
    """Round to nearest in groups of 32. The real kernel also rotates each group first."""
    for full, codes, scales, middle in _cache_parts(
        (k, k_codes, k_scales), (v, v_codes, v_scales), offset, width, page_size
    ):
        groups = full.float().unflatten(-1, (-1, 32))
        scales.copy_(groups.abs().amax(-1).clamp(min=1e-3) / (middle - 1))
        levels = (
            (groups / scales[..., None] + middle).round().clamp(0, 2 * middle - 1).flatten(-2).to(torch.uint8)
        )
        codes.copy_(levels if middle == 128 else levels[..., ::2] + 16 * levels[..., 1::2])


def q_to_fp16_kv(k_codes, k, k_scales, v_codes, v, v_scales, batch, offset, width, page_size, *rest):
    for full, codes, scales, middle in _cache_parts(
        (k, k_codes, k_scales), (v, v_codes, v_scales), offset, width, page_size
    ):
        levels = codes if middle == 128 else torch.stack((codes % 16, codes // 16), -1).flatten(-2)
        full.copy_(((levels.float() - middle).unflatten(-1, (-1, 32)) * scales[..., None]).flatten(-2))


def make_tp_context(*splits_then_buffers):
    return splits_then_buffers[5]


def tp_broadcast(pinned, buffer, source, kind, targets, dim, device):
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


def tp_mlp_forward_(pinned, x, *rest):
    norms, eps, gate, up, down, _ = rest[6:]
    normed = torch.empty_like(x)
    rms_norm(x, norms[0], normed, eps)
    gate, up, down = (torch.cat(parts, -1) for parts in (gate, up, down))
    out = x + (silu(normed.float() @ gate) * (normed.float() @ up)) @ down
    pinned[0][: out.numel()] = out.flatten()
