"""A stand-in for ExLlamaV2's CUDA extension, in plain torch. It is stricter than the kernels.

STANDIN_SAMPLES: a file that gets every sampler call, pickled. STANDIN_SCRIPT: a file of token ids that the
sampler returns in turn while the file exists. STANDIN_FAULT: a file whose word picks a failure of the next
kernel call. STANDIN_CALLS: a file that gets the name of each kernel at its first call. STANDIN_JITTER:
relative noise in packed products, as the real kernels' atomic additions cause.
"""

import os
import pickle
from pathlib import Path

import torch
from standin_cache import cache_rotate, fp16_to_q_kv, q_to_fp16_kv  # noqa: F401
from standin_checks import calls, check, named_file  # noqa: F401
from standin_layers import (  # noqa: F401
    free_q_attn,
    free_q_mlp,
    head_norm,
    layer_norm,
    make_q_attn,
    make_q_mlp,
    q_attn_forward_1,
    q_attn_forward_2,
    q_mlp_forward_,
    rms_norm,
    rope_,
    softcap_,
)
from standin_matrices import (  # noqa: F401
    free_q_matrix,
    gemm_half_q_half,
    make_group_map,
    make_q_matrix,
    make_q_matrix_split,
    reconstruct,
    tensor_remap,
    tensor_remap_4bit,
)
from standin_parallel import (  # noqa: F401
    free_tp_context,
    gemm_half_q_half_tp,
    make_tp_context,
    rms_norm_tp,
    tp_attn_forward_,
    tp_attn_forward_paged_,
    tp_broadcast,
    tp_gather,
    tp_mlp_forward_,
)

if error := os.environ.get("STANDIN_EXTENSION_ERROR"):
    raise ImportError(error)


def apply_rep_penalty(*args):
    return None


def stloader_read(path, offset, size, tensor):
    with Path(path).open("rb") as file:
        file.seek(offset)
        assert file.readinto(tensor.view(-1).view(torch.uint8).numpy()) == size


def count_match(a, b, limit):
    length = min(a.shape[-1], b.shape[-1], limit)
    return int((a[0, :length] == b[0, :length]).long().cumprod(0).sum())


def sample_basic(logits, temperature, top_k, top_p, top_a, min_p, tfs, typical, random, tokens, probs, *rest):
    row, last_temperature = check("logits", logits, torch.float).view(-1), rest[7]
    best = row.topk(top_k or len(row))
    # As in sampling.cpp, the last temperature is a power in FP32. If all underflow, the last candidate wins.
    chances = (best.values / temperature).softmax(-1) ** (1 / last_temperature)
    reached = (chances * (1 / chances.sum())).cumsum(-1) >= random
    token = int(best.indices[min(int((~reached).sum()), len(chances) - 1)])
    if script := named_file("STANDIN_SCRIPT"):
        first, _, later = script.read_text().partition(" ")
        script.write_text(later)
        token = int(first or token)
    if "STANDIN_SAMPLES" in os.environ:
        with Path(os.environ["STANDIN_SAMPLES"]).open("ab") as file:
            call = {"temperature": temperature * last_temperature, "top_k": top_k, "top_p": top_p}
            pickle.dump(call | {"min_p": min_p, "logits": row.numpy(), "token": token}, file)
    tokens.fill_(token)
    probs.fill_(1.0)
    return []
