"""Writes a Llama-shaped model with random weights, as FP16, EXL2 or GPTQ. No calibration is needed."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

GROUP = 32
Tensors = dict[str, Any]


class Dimensions(NamedTuple):
    layers: int
    width: int
    mlp: int
    heads: int
    kv_heads: int
    vocabulary: int
    context: int


LLAMA_7B = Dimensions(32, 4096, 11008, 32, 32, 49152, 4096)
SMALL = Dimensions(2, 512, 1024, 8, 4, 49152, 1024)
TOY = Dimensions(2, 64, 512, 2, 2, 49152, 1024)


def _pack(values: Any, bits: int, dim: int) -> Any:
    """Into 32-bit words along `dim`, low bits first."""
    per_word = 32 // bits
    grouped = values.long().unflatten(dim, (-1, per_word))
    shifts = torch.arange(0, 32, bits, device=values.device).view(
        [-1 if axis == dim + 1 else 1 for axis in range(3)]
    )
    words = (grouped << shifts).sum(dim + 1)
    return torch.where(words >= 2**31, words - 2**32, words).int()


def _round(matrix: Any, scales: Any, bits: int) -> tuple[Any, Any]:
    """The packed weights, and the values they stand for."""
    middle, steps = 2 ** (bits - 1), scales.repeat_interleave(GROUP, 0)
    levels = (matrix / steps + middle).round().clamp(0, 2**bits - 1)
    return _pack(levels, bits, 0), (levels - middle) * steps


def quantize(matrix: Any, kind: str, bits: int) -> tuple[Tensors, Any]:
    """`matrix` is inputs by outputs. Gives the tensors by suffix, and the dequantized matrix."""
    inputs, groups = len(matrix), len(matrix) // GROUP
    needed = matrix.view(groups, GROUP, -1).abs().amax(1).clamp(min=1e-3) / (2 ** (bits - 1) - 1)
    if kind == "gptq":
        packed, restored = _round(matrix, needed.half().float(), 4)
        return {
            "qweight": packed,
            "qzeros": _pack(torch.full_like(needed, 7), 4, 1),
            "scales": needed.half(),
        }, restored
    # The library divides the largest scale by 256 in FP16; a value that survives that is stored.
    largest = (needed.amax(1) / 256).half().float().clamp(min=2**-24) * 256
    codes = (16 * (needed / largest[:, None]).sqrt()).ceil().clamp(1, 16) - 1
    packed, restored = _round(matrix, ((codes + 1) / 16).square() * largest[:, None], bits)
    starts = torch.arange(groups) * GROUP * bits // 32
    return {
        "q_weight": packed,
        "q_scale": _pack(codes, 4, 1),
        "q_scale_max": largest.half(),
        "q_groups": torch.stack([torch.full_like(starts, bits), starts], 1).flatten().short(),
        "q_invperm": torch.arange(inputs).int(),
    }, restored


def _config(size: Dimensions) -> dict[str, object]:
    return {
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu",
        "num_hidden_layers": size.layers, "hidden_size": size.width, "intermediate_size": size.mlp,
        "num_attention_heads": size.heads, "num_key_value_heads": size.kv_heads,
        "vocab_size": size.vocabulary,
        "max_position_embeddings": size.context, "rms_norm_eps": 1e-5, "rope_theta": 100000.0,
        "tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2,
    }  # fmt: skip


def _matrices(size: Dimensions) -> dict[str, tuple[int, int]]:
    kv = size.width // size.heads * size.kv_heads
    layer = {
        "self_attn.q_proj": (size.width, size.width), "self_attn.k_proj": (size.width, kv),
        "self_attn.v_proj": (size.width, kv), "self_attn.o_proj": (size.width, size.width),
        "mlp.gate_proj": (size.width, size.mlp), "mlp.up_proj": (size.width, size.mlp),
        "mlp.down_proj": (size.mlp, size.width),
    }  # fmt: skip
    shapes = {
        f"model.layers.{index}.{name}": shape for index in range(size.layers) for name, shape in layer.items()
    }
    return shapes | {"lm_head": (size.width, size.vocabulary)}


def write_model(
    folder: Path, size: Dimensions, tokenizer: Path, kind: str = "f16", bits: int = 4,
    dequantized: bool = False, device: str = "cpu",
) -> Path:  # fmt: skip
    """Every `kind` (f16, exl2, gptq) starts from the same weights; `dequantized` stores it as FP16."""
    torch.manual_seed(0)
    tensors = {"model.embed_tokens.weight": torch.randn(size.vocabulary, size.width).half()}
    norms = [
        f"layers.{i}.{name}_layernorm" for i in range(size.layers) for name in ("input", "post_attention")
    ]
    tensors |= {f"model.{name}.weight": torch.ones(size.width).half() for name in [*norms, "norm"]}
    for name, (inputs, outputs) in _matrices(size).items():
        # Unit gain keeps FP16 finite through any depth.
        matrix, parts = torch.randn(inputs, outputs, device=device) / inputs**0.5, None
        if kind != "f16":
            parts, matrix = quantize(matrix, kind, bits)
        if parts is None or dequantized:
            parts = {"weight": matrix.T.half()}
        tensors |= {f"{name}.{suffix}": tensor.contiguous().cpu() for suffix, tensor in parts.items()}

    folder.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer / name, folder / name)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    # Last, so that a folder with a config is whole.
    (folder / "config.json").write_text(json.dumps(_config(size)))
    return folder
