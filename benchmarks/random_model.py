"""Writes a Llama-shaped model with random weights, as FP16, EXL2 or GPTQ. No calibration is needed."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.numpy import save_file

from gputop_llm.models.conversion.exl2_packing import GROUP, Array, pack_bits, pack_matrix

Tensors = dict[str, Array]
# A calibrated EXL2 matrix has up to three widths, the widest first.
_MIXES = ((8, 6, 5), (4, 3, 2), (6, 5), (5, 4), (8, 4), (3, 2))


class Dimensions(NamedTuple):
    layers: int
    width: int
    mlp: int
    heads: int
    kv_heads: int
    vocabulary: int
    context: int
    same_layers: bool = False
    """Every layer gets a copy of the first one's weights. That takes as long to run, and less to write."""
    query_gain: float = 1
    """Above 1, attention picks out fewer tokens, so that a wrong cache changes the logits more."""


LLAMA_7B = Dimensions(32, 4096, 11008, 32, 8, 49152, 4096, same_layers=True)
SMALL = Dimensions(2, 512, 1024, 8, 4, 49152, 1024, query_gain=2)
TOY = Dimensions(2, 64, 512, 2, 2, 49152, 1024)
SMALL_TOY = Dimensions(2, 128, 256, 4, 2, 49152, 1024, query_gain=2)


def _unpack(words: Array, bits: int) -> Array:
    """Each column is one stream of bits, the low ones first."""
    stream = np.unpackbits(np.ascontiguousarray(words.T).view(np.uint8), axis=1, bitorder="little")
    values = np.packbits(stream.reshape(len(stream), -1, bits), axis=2, bitorder="little")
    return values[..., 0].T.astype(np.float32)


def _restore_exl2(packed: Tensors) -> Array:
    """The weight that the tensors stand for, as (outputs, inputs)."""
    codes = _unpack(packed["q_scale"].T, 4).T
    scales = ((codes + 1) / 16) ** 2 * packed["q_scale_max"].astype(np.float32)[:, None]
    groups = [
        (_unpack(packed["q_weight"][start : start + bits], bits) - 2 ** (bits - 1)) * scale
        for (bits, start), scale in zip(packed["q_groups"].reshape(-1, 2).tolist(), scales, strict=True)
    ]
    return np.concatenate(groups)[packed["q_invperm"]].T


def _pack_mixed(weight: Array, widths: tuple[int, ...], seed: int) -> Tensors:
    """As calibration leaves a matrix: its inputs in another order, and its groups of several widths."""
    order = np.random.default_rng(seed).permutation(weight.shape[1])
    stretches = np.array_split(order.reshape(-1, GROUP), len(widths))
    parts = [
        pack_matrix(weight[:, inputs.ravel()], bits)
        for inputs, bits in zip(stretches, widths, strict=True)
        if inputs.size
    ]
    packed = {suffix: np.concatenate([part[suffix] for part in parts]) for suffix in parts[0]}
    # A group of 32 inputs takes as many rows of words as it has bits.
    group_bits = packed["q_groups"][::2]
    packed["q_groups"][1::2] = np.cumsum(group_bits) - group_bits
    return packed | {"q_invperm": np.argsort(order).astype(np.int32)}


def _pack_gptq(weight: Array) -> tuple[Tensors, Array]:
    """The 4-bit tensors, and the weight that they stand for."""
    outputs, inputs = weight.shape
    groups = weight.T.reshape(-1, GROUP, outputs)
    scales = (np.abs(groups).max(1).clip(min=1e-3) / 7).astype(np.float16)
    levels = np.rint(groups / scales[:, None]).clip(-8, 7)
    packed = {
        "qweight": pack_bits(levels + 8, 4).reshape(-1, outputs).view(np.int32),
        "qzeros": np.full((len(groups), outputs // 8), 0x77777777, np.int32),
        "scales": scales,
    }
    return packed, (levels * scales[:, None]).reshape(inputs, outputs).T


def _stored(weight: Array, kind: str, bits: int, dequantized: bool, number: int) -> Tensors:
    """The tensors of the matrix of that number, by suffix."""
    if kind == "gptq":
        packed, weight = _pack_gptq(weight)
    elif kind != "f16":
        mixed = kind == "exl2-mixed"
        packed = (
            _pack_mixed(weight, _MIXES[number % len(_MIXES)], number) if mixed else pack_matrix(weight, bits)
        )
        if dequantized:
            weight = _restore_exl2(packed)[: len(weight)]
    if kind == "f16" or dequantized:
        packed = {"weight": weight.astype(np.float16)}
    return {suffix: np.ascontiguousarray(tensor) for suffix, tensor in packed.items()}


def _config(size: Dimensions) -> dict[str, object]:
    return {
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu",
        "num_hidden_layers": size.layers, "hidden_size": size.width, "intermediate_size": size.mlp,
        "num_attention_heads": size.heads, "num_key_value_heads": size.kv_heads,
        "vocab_size": size.vocabulary,
        "max_position_embeddings": size.context, "rms_norm_eps": 1e-5, "rope_theta": 100000.0,
        "tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2,
    }  # fmt: skip


def matrices(size: Dimensions) -> dict[str, tuple[int, int]]:
    """Inputs and outputs, by name."""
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
    dequantized: bool = False,
) -> Path:  # fmt: skip
    """Every `kind` (f16, exl2, exl2-mixed, gptq) starts from the same weights. `dequantized` stores FP16."""
    torch.manual_seed(0)
    tensors = {"model.embed_tokens.weight": torch.randn(size.vocabulary, size.width).half().numpy()}
    norms = [
        f"layers.{i}.{name}_layernorm" for i in range(size.layers) for name in ("input", "post_attention")
    ]
    tensors |= {f"model.{name}.weight": np.ones(size.width, np.float16) for name in [*norms, "norm"]}
    made: dict[str, Tensors] = {}
    for number, (name, (inputs, outputs)) in enumerate(matrices(size).items()):
        role = name.rpartition(".")[2]
        if role not in made or not size.same_layers:
            # Unit gain keeps FP16 finite through any depth.
            gain = size.query_gain if role == "q_proj" else 1
            weight = (torch.randn(inputs, outputs) * gain / inputs**0.5).numpy().T
            made[role] = _stored(weight, kind, bits, dequantized, number)
        tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in made[role].items()}

    folder.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer / name, folder / name)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    # Last, so that a folder with a config is whole.
    (folder / "config.json").write_text(json.dumps(_config(size)))
    return folder
