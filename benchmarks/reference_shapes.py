"""Llama 3's shapes as llama.cpp stores them, for judging published results without the files."""

from gputop_llm.core.shape import ModelShape
from gputop_llm.models.gguf_header import GgufHeader, GgufTensor
from gputop_llm.models.gguf_shape import gguf_shape

# Layers, width, heads and MLP width. Both have 8 KV heads of 128 and 128,256 tokens.
SIZES = {"Llama 3 8B": (32, 4096, 32, 14336), "Llama 3 70B": (80, 8192, 64, 28672)}
_BYTES_PER_256 = {"F32": 1024, "F16": 512, "Q6_K": 210, "Q5_K": 176, "Q4_K": 144}


def llama3_shape(model: str, quant: str) -> ModelShape:
    """`quant` is F16 or Q4_K_M, the latter with the mix of types that llama.cpp chose in May 2024."""
    layers, width, heads, mlp = SIZES[model]

    def tensor(name: str, dims: tuple[int, ...], packed: str = "Q4_K") -> GgufTensor:
        kind = "F32" if len(dims) == 1 else "F16" if quant == "F16" else packed
        return GgufTensor(
            f"{name}.weight", dims, dims[0] * (dims[1:] or (1,))[0] * _BYTES_PER_256[kind] // 256
        )

    tensors = [
        tensor("token_embd", (width, 128256)),
        tensor("output", (width, 128256), "Q6_K"),
        tensor("output_norm", (width,)),
    ]
    for layer in range(layers):
        eighth = layers // 8
        finer = layer < eighth or layer >= 7 * eighth or (layer - eighth) % 3 == 2
        block = f"blk.{layer}"
        tensors += [
            tensor(f"{block}.attn_norm", (width,)),
            tensor(f"{block}.ffn_norm", (width,)),
            tensor(f"{block}.attn_q", (width, width)),
            tensor(f"{block}.attn_k", (width, 1024)),
            tensor(f"{block}.attn_v", (width, 1024), "Q6_K" if finer else "Q5_K" if layers == 80 else "Q4_K"),
            tensor(f"{block}.attn_output", (width, width)),
            tensor(f"{block}.ffn_gate", (width, mlp)),
            tensor(f"{block}.ffn_up", (width, mlp)),
            tensor(f"{block}.ffn_down", (mlp, width), "Q6_K" if finer else "Q4_K"),
        ]
    metadata = {
        "general.architecture": "llama", "llama.block_count": layers, "llama.embedding_length": width,
        "llama.attention.head_count": heads, "llama.attention.head_count_kv": 8,
    }  # fmt: skip
    shape = gguf_shape(GgufHeader(metadata, tensors))
    assert shape is not None
    return shape
