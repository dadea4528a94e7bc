"""The shape of an EXL2, GPTQ or unquantized folder, from its headers."""

import math
import re

from msgspec.structs import replace

from gputop_llm.core.shape import Attention, ModelShape, Weights
from gputop_llm.models.formats.folder import FLOAT_TYPES, ModelFolder
from gputop_llm.models.formats.quantized_sizes import Matrix, Resize, Traits
from gputop_llm.models.formats.safetensors_header import StoredTensor
from gputop_llm.models.formats.tensors import MAX_LAYERS, Sorted, assemble, positive, windowed

_NOT_LANGUAGE = re.compile(r"(^|\.)(vision_\w+|visual|audio_\w+|multi_modal_projector|mtp)\.")
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d{1,9})\.")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|tok_embeddings)\.")
_HEAD = re.compile(r"(^|\.)(lm_head|output)\.")
_FINAL_NORM = re.compile(r"(^|\.)(norm|ln_f|norm_f)\.")
_GGUF_KINDS = {
    "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output", "down_proj": "ffn_down",
    "w2": "ffn_down", "gate": "ffn_gate_inp", "router": "ffn_gate_inp",
}  # fmt: skip
_PACKING = ("qzeros", "g_idx", "weight_shape", "weight_zero_point", "weight_g_idx", "suh", "svh")
_WINDOW_PERIODS = {"gemma2": 2, "cohere2": 4, "gemma3": 6, "gemma3_text": 6}


def _weights(name: str, tensor: StoredTensor, tensors: dict[str, StoredTensor], bits: int) -> Weights:
    stem, _, suffix = name.rpartition(".")
    count = math.prod(tensor.shape)
    if suffix == "q_weight":
        inputs = tensors.get(f"{stem}.q_invperm")
        count = math.prod(inputs.shape) * math.prod(tensor.shape[1:]) if inputs else 0
    elif suffix in ("qweight", "weight_packed", "trellis") or suffix.endswith("_blocks"):
        count = 8 * tensor.bytes // bits
        if suffix == "trellis":  # EXL3 stores tiles of 16 x 16 weights.
            count = 256 * math.prod(tensor.shape[:2])
    elif suffix.startswith("q_") or suffix in _PACKING or "scale" in suffix:
        return Weights(tensor.bytes)
    # Both engines run float weights as FP16, however they are stored.
    size = 2 * count if tensor.dtype in FLOAT_TYPES else tensor.bytes
    return Weights(size, count, count if len(tensor.shape) > 1 and "bias" not in suffix else 0)


def _sort(name: str, weights: Weights) -> Sorted:
    if _NOT_LANGUAGE.search(name):
        return Sorted("lookup", weights)
    if layer := _LAYER.search(name):
        return Sorted("routed" if ".experts." in name else "dense", weights, int(layer[1]))
    if _EMBEDDING.search(name):
        return Sorted("embedding", weights)
    if _HEAD.search(name):
        return Sorted("head", weights)
    return Sorted("norm" if _FINAL_NORM.search(name) else "lookup", weights)


def _resized(
    name: str, tensor: StoredTensor, part: Sorted, resize: Resize, traits: Traits, tied: bool
) -> Sorted:
    weights = part.weights
    if not weights.matrix_parameters:
        return part._replace(weights=Weights(4 * weights.parameters, weights.parameters))
    kind = _GGUF_KINDS.get(name.split(".")[-2], "other") if "." in name else "other"
    kind = {"head": "output", "embedding": "output" if tied else "token_embd", "routed": f"{kind}_exps"}.get(
        part.role, kind
    )
    # A packed tensor's shape does not show its rows; any model that was packed has rows that divide.
    row = tensor.shape[-1] if name.endswith(".weight") else 256
    return part._replace(
        weights=replace(weights, bytes=resize(Matrix(kind, part.layer, weights.parameters, row), traits))
    )


def folder_shape(folder: ModelFolder, resize: Resize | None = None) -> ModelShape | None:
    """None when the settings lack what counting needs."""
    config, tensors = folder.text_config, folder.tensors

    def setting(*keys: str) -> int | None:
        return next(filter(None, (positive(config.get(key)) for key in keys)), None)

    layers, heads = (
        setting("num_hidden_layers", "n_layer", "n_layers"),
        setting("num_attention_heads", "n_head", "n_heads"),
    )
    head_size = setting("head_dim") or (setting("hidden_size", "n_embd", "d_model") or 0) // (heads or 1)
    if not layers or layers > MAX_LAYERS or not heads or not head_size:
        return None

    bits = positive(folder.section("quantization_config").get("bits")) or 4

    def layer_type(layer: int) -> str:
        types = config.get("layer_types")
        if isinstance(types, list) and layer < len(types):
            return str(types[layer])
        period = setting("sliding_window_pattern") or _WINDOW_PERIODS.get(str(config.get("model_type")))
        slides = windowed(layer, period) if period else config.get("use_sliding_window", True)
        return "sliding_attention" if slides else "full_attention"

    def attention(layer: int) -> Attention | None:
        kind = layer_type(layer)
        if kind in ("linear_attention", "mamba", "conv"):
            return None
        if rank := setting("kv_lora_rank"):
            return Attention.latent(heads, rank, setting("qk_rope_head_dim") or 0)
        kv_heads = 1 if config.get("multi_query") else setting("num_key_value_heads") or heads
        window = setting("sliding_window") if kind == "sliding_attention" else None
        return Attention.grouped(heads, kv_heads, head_size, head_size, window)

    experts, used = (
        setting("num_local_experts", "num_experts", "n_routed_experts"),
        setting("num_experts_per_tok"),
    )
    parts = {name: _sort(name, _weights(name, tensor, tensors, bits)) for name, tensor in tensors.items()}
    if resize:
        traits = Traits(layers, heads // (setting("num_key_value_heads") or heads), experts or 0)
        tied = all(part.role != "head" for part in parts.values())
        parts = {
            name: _resized(name, tensors[name], part, resize, traits, tied) for name, part in parts.items()
        }
    return assemble(
        folder.architecture,
        parts.values(),
        layers,
        attention,
        min(1.0, used / experts) if experts and used else 1.0,
        setting("max_position_embeddings", "n_positions", "max_seq_len"),
        setting("hidden_size", "n_embd", "d_model") or 0,
        heads,
    )
