"""Well-known models by name, so that `fit` needs no network. The sizes are from each one's config.json."""

import re
from typing import NamedTuple

from gputop_llm.models.formats.ggml_types import BY_NAME
from gputop_llm.models.formats.gguf_header import GgufHeader, GgufTensor


class Design(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    vocabulary: int
    context: int
    experts: int = 0
    experts_used: int = 0
    tied: bool = False
    window: int = 0
    architecture: str = "llama"
    usual_quant: str = "Q4_K_M"


_GPT_OSS = Design(24, 2880, 64, 8, 64, 2880, 201088, 131072, 32, 4, False, 128, "gpt-oss", "MXFP4")
DESIGNS = {
    "llama-2-7b": Design(32, 4096, 32, 32, 128, 11008, 32000, 4096),
    "llama-2-13b": Design(40, 5120, 40, 40, 128, 13824, 32000, 4096),
    "llama-2-70b": Design(80, 8192, 64, 8, 128, 28672, 32000, 4096),
    "llama-3-8b": Design(32, 4096, 32, 8, 128, 14336, 128256, 8192),
    "llama-3-70b": Design(80, 8192, 64, 8, 128, 28672, 128256, 8192),
    "llama-3.1-8b": Design(32, 4096, 32, 8, 128, 14336, 128256, 131072),
    "llama-3.3-70b": Design(80, 8192, 64, 8, 128, 28672, 128256, 131072),
    "gemma-3-27b": Design(
        62, 5376, 32, 16, 128, 21504, 262144, 131072, tied=True, window=1024, architecture="gemma3"
    ),
    "qwen3-8b": Design(36, 4096, 32, 8, 128, 12288, 151936, 40960),
    "qwen3-32b": Design(64, 5120, 64, 8, 128, 25600, 151936, 40960),
    "qwen3-30b-a3b": Design(48, 2048, 32, 4, 128, 768, 151936, 40960, 128, 8),
    "qwen3-235b-a22b": Design(94, 4096, 64, 4, 128, 1536, 151936, 40960, 128, 8),
    "mixtral-8x7b": Design(32, 4096, 32, 8, 128, 14336, 32000, 32768, 8, 2),
    "gpt-oss-20b": _GPT_OSS,
    "gpt-oss-120b": _GPT_OSS._replace(layers=36, experts=128),
}


def built_in_name(typed: str) -> str | None:
    def key(name: str) -> str:
        return re.sub(r"[\s_-]", "", name.lower())

    return next((name for name in DESIGNS if key(name) == key(typed)), None)


def design_header(design: Design) -> GgufHeader:
    """The header that its F16 GGUF would have."""
    width, queries, keys = design.width, design.heads * design.head_size, design.kv_heads * design.head_size
    stack, suffix = ((design.experts,), "_exps") if design.experts else ((), "")
    block: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,), "ffn_norm": (width,), "attn_q": (width, queries), "attn_k": (width, keys),
        "attn_v": (width, keys), "attn_output": (queries, width),
        f"ffn_down{suffix}": (design.mlp, width, *stack),
        f"ffn_gate{suffix}": (width, design.mlp, *stack), f"ffn_up{suffix}": (width, design.mlp, *stack),
    }  # fmt: skip
    if design.experts:
        block["ffn_gate_inp"] = (width, design.experts)
    sizes = {f"blk.{layer}.{name}": dims for layer in range(design.layers) for name, dims in block.items()}
    sizes |= dict.fromkeys(["token_embd", *["output"] * (not design.tied)], (width, design.vocabulary))
    sizes["output_norm"] = (width,)
    settings = {
        "block_count": design.layers, "embedding_length": width, "context_length": design.context,
        "attention.head_count": design.heads, "attention.head_count_kv": design.kv_heads,
        "attention.key_length": design.head_size, "attention.sliding_window": design.window,
        "expert_count": design.experts, "expert_used_count": design.experts_used,
    }  # fmt: skip
    return GgufHeader(
        {f"{design.architecture}.{key}": value for key, value in settings.items()}
        | {"general.architecture": design.architecture, "general.file_type": 1},
        [
            GgufTensor.of(f"{name}.weight", dims, BY_NAME["F16" if dims[1:] else "F32"])
            for name, dims in sizes.items()
        ],
    )
