"""A model's design in a few numbers, and the GGUF header that they imply."""

from typing import NamedTuple

from gputop_llm.models.formats.ggml_types import BY_NAME
from gputop_llm.models.formats.gguf_header import GgufHeader, GgufTensor

Sizes = dict[str, tuple[int, ...]]
# These hold for every built-in hybrid.
_STATE, _KERNEL = 128, 4
_DELTA_GROUPS, _DELTA_PERIOD = 16, 4
_MAMBA_INNER, _MAMBA_HEADS, _MAMBA_GROUPS = 4096, 64, 8
_GEMMA_PERIOD = 6


class Latent(NamedTuple):
    """Attention that caches one compressed vector for all heads."""

    query_rank: int
    rank: int
    rope: int
    value_size: int


class Design(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    """The inner size of the MLP, or of one expert."""
    vocabulary: int
    context: int
    experts: int = 0
    experts_used: int = 0
    tied: bool = False
    window: int = 0
    architecture: str = "llama"
    usual_quant: str = "Q4_K_M"
    shared_mlp: int = 0
    dense_layers: int = 0
    """So many first layers have an MLP of `dense_mlp` in place of experts."""
    dense_mlp: int = 0
    delta_heads: int = 0
    """The value heads of the gated delta nets that take three layers in four."""
    global_kv_heads: int = 0
    """For Gemma 4's full layers, whose heads are twice as wide and whose keys are their values too."""
    latent: Latent | None = None
    pattern: str = ""
    """For layers that are one thing each: `M` a Mamba, `*` attention, `E` experts."""
    released_as: str = "BF16"


def _attention(design: Design, layer: int) -> Sizes:
    is_global = bool(design.global_kv_heads) and (layer + 1) % _GEMMA_PERIOD == 0
    size, kv_heads = design.head_size, design.kv_heads
    if is_global:
        size, kv_heads = 2 * size, design.global_kv_heads
    width, queries, keys = design.width, design.heads * size, kv_heads * size
    gates = queries if design.delta_heads else 0
    sizes: Sizes = {"attn_q": (width, queries + gates), "attn_k": (width, keys)}
    if not is_global:
        sizes["attn_v"] = (width, keys)
    return sizes | {"attn_output": (queries, width)}


def _latent_attention(design: Design, latent: Latent) -> Sizes:
    width, heads = design.width, design.heads
    return {
        "attn_q_a": (width, latent.query_rank),
        "attn_q_b": (latent.query_rank, heads * (design.head_size + latent.rope)),
        "attn_kv_a_mqa": (width, latent.rank + latent.rope),
        "attn_k_b": (design.head_size, latent.rank, heads),
        "attn_v_b": (latent.rank, latent.value_size, heads),
        "attn_output": (heads * latent.value_size, width),
    }


def _recurrent_sizes(design: Design) -> tuple[int, int]:
    """The inner size and the groups of its recurrent layers."""
    return (_MAMBA_INNER, _MAMBA_GROUPS) if design.pattern else (design.delta_heads * _STATE, _DELTA_GROUPS)


def _recurrent(design: Design) -> Sizes:
    width, (inner, groups) = design.width, _recurrent_sizes(design)
    channels = inner + 2 * groups * _STATE
    sizes: Sizes = {"ssm_conv1d": (_KERNEL, channels), "ssm_out": (inner, width)}
    if design.pattern:
        return sizes | {"ssm_in": (width, inner + channels + _MAMBA_HEADS)}
    decays = (width, 2 * design.delta_heads)
    return sizes | {"attn_qkv": (width, channels), "attn_gate": (width, inner), "ssm_ba": decays}


def _mlp(design: Design, inner: int, suffix: str = "", *stack: int) -> Sizes:
    sizes: Sizes = {f"ffn_down{suffix}": (inner, design.width, *stack)}
    for name in ("up",) if design.pattern else ("gate", "up"):
        sizes[f"ffn_{name}{suffix}"] = (design.width, inner, *stack)
    return sizes


def _feed_forward(design: Design, layer: int) -> Sizes:
    if not design.experts or layer < design.dense_layers:
        return _mlp(design, design.dense_mlp or design.mlp)
    shared = _mlp(design, design.shared_mlp, "_shexp") if design.shared_mlp else {}
    router = {"ffn_gate_inp": (design.width, design.experts)}
    return _mlp(design, design.mlp, "_exps", design.experts) | router | shared


def _mixer(design: Design, layer: int) -> Sizes:
    if design.latent:
        return _latent_attention(design, design.latent)
    is_delta_net = design.delta_heads and (layer + 1) % _DELTA_PERIOD
    is_mamba = design.pattern and design.pattern[layer] == "M"
    return _recurrent(design) if is_delta_net or is_mamba else _attention(design, layer)


def _block(design: Design, layer: int) -> Sizes:
    norm: Sizes = {"attn_norm": (design.width,)}
    if design.pattern:
        return norm | (_feed_forward if design.pattern[layer] == "E" else _mixer)(design, layer)
    return norm | {"ffn_norm": (design.width,)} | _mixer(design, layer) | _feed_forward(design, layer)


def _settings(design: Design) -> dict[str, int]:
    settings = {
        "block_count": design.layers, "embedding_length": design.width, "context_length": design.context,
        "attention.head_count": design.heads, "attention.head_count_kv": design.kv_heads,
        "attention.key_length": design.head_size, "attention.sliding_window": design.window,
        "expert_count": design.experts, "expert_used_count": design.experts_used,
    }  # fmt: skip
    if design.delta_heads or design.pattern:
        inner, groups = _recurrent_sizes(design)
        settings |= {"ssm.inner_size": inner, "ssm.group_count": groups}
        settings |= {"ssm.state_size": _STATE, "ssm.conv_kernel": _KERNEL}
    if design.global_kv_heads:
        settings["attention.key_length"] = 2 * design.head_size
        settings["attention.key_length_swa"] = design.head_size
    if design.latent:
        settings |= {"attention.kv_lora_rank": design.latent.rank, "rope.dimension_count": design.latent.rope}
    return settings


def design_header(design: Design) -> GgufHeader:
    """The header that its F16 GGUF would have, but for biases and the smallest norms."""
    sizes = {
        f"blk.{layer}.{name}": dims
        for layer in range(design.layers)
        for name, dims in _block(design, layer).items()
    }
    sizes |= dict.fromkeys(["token_embd", *["output"] * (not design.tied)], (design.width, design.vocabulary))
    sizes["output_norm"] = (design.width,)
    return GgufHeader(
        {f"{design.architecture}.{key}": value for key, value in _settings(design).items()}
        | {"general.architecture": design.architecture, "general.file_type": 1},
        [
            GgufTensor.of(f"{name}.weight", dims, BY_NAME["F16" if dims[1:] else "F32"])
            for name, dims in sizes.items()
        ],
    )
