"""A GGUF model's shape and format name, from its header."""

import math
import re

from gputop_llm.core.shape import Attention, ModelShape, Weights
from gputop_llm.models.formats.ggml_types import FILE_TYPES
from gputop_llm.models.formats.gguf_header import GgufHeader, GgufTensor
from gputop_llm.models.formats.quantized_sizes import Matrix, Resize, Traits
from gputop_llm.models.formats.tensors import MAX_LAYERS, Role, Sorted, assemble, positive, windowed

_BLOCK = re.compile(r"blk\.(\d{1,9})\.(.+)")
# llama.cpp fixes these in code. It ignores the window of the other architectures that state one.
_WINDOW_PERIODS = {
    "gemma2": 2,
    "gpt-oss": 2,
    "cohere2": 4,
    "exaone4": 4,
    "olmo2": 4,
    "gemma3n": 5,
    "gemma3": 6,
}


def gguf_format(header: GgufHeader) -> str:
    number = header.metadata.get("general.file_type")
    return FILE_TYPES.get(number, "GGUF") if type(number) is int else "GGUF"


def _resized(tensor: GgufTensor, resize: Resize, traits: Traits, tied: bool) -> GgufTensor:
    if len(tensor.dims) < 2 or not tensor.name.endswith(".weight"):
        return tensor
    block = _BLOCK.fullmatch(tensor.name)
    kind = (block[2] if block else tensor.name).removesuffix(".weight")
    matrix = Matrix(
        "output" if tied and kind == "token_embd" else kind,
        int(block[1]) if block else 0,
        math.prod(tensor.dims),
        tensor.dims[0],
    )
    return tensor._replace(bytes=resize(matrix, traits))


def _sort(tensor: GgufTensor) -> Sorted:
    count = math.prod(tensor.dims)
    is_matrix = len(tensor.dims) > 1 and tensor.name.endswith(".weight")
    weights = Weights(tensor.bytes, count, count if is_matrix else 0)
    if block := _BLOCK.fullmatch(tensor.name):
        return Sorted("routed" if "_exps" in block[2] else "dense", weights, int(block[1]))
    roles: dict[str, Role] = {"token_embd": "embedding", "output": "head", "output_norm": "norm"}
    return Sorted(roles.get(tensor.name.partition(".")[0], "lookup"), weights)


def gguf_shape(header: GgufHeader, resize: Resize | None = None) -> ModelShape | None:
    """None when the header lacks what counting needs; such a model still runs, without a verdict."""
    architecture = str(header.metadata.get("general.architecture"))
    names = {tensor.name for tensor in header.tensors}

    def setting(key: str, layer: int = 0) -> int | None:
        value = header.metadata.get(f"{architecture}.{key}")
        return positive(value[layer] if isinstance(value, tuple) and layer < len(value) else value)

    def window(layer: int) -> int | None:
        pattern = header.metadata.get(f"{architecture}.attention.sliding_window_pattern")
        if isinstance(pattern, tuple):
            slides = layer < len(pattern) and bool(pattern[layer])
        else:
            slides = windowed(layer, positive(pattern) or _WINDOW_PERIODS.get(architecture, 1))
        return setting("attention.sliding_window") if slides else None

    def attention(layer: int) -> Attention | None:
        heads = setting("attention.head_count", layer)
        if not heads or f"blk.{layer}.attn_output.weight" not in names:
            return None
        rank = setting("attention.kv_lora_rank")
        # Files from before llama.cpp cached the latent have no _mla keys, and cache whole heads.
        if rank and setting("attention.key_length_mla"):
            return Attention.latent(heads, rank, setting("rope.dimension_count") or 0)
        key = setting("attention.key_length") or (setting("embedding_length") or 0) // heads
        value = setting("attention.value_length") or key
        kv_heads = setting("attention.head_count_kv", layer) or heads
        return Attention.grouped(heads, kv_heads, key, value, window(layer))

    layers = (setting("block_count") or 0) - (setting("nextn_predict_layers") or 0)
    if not 0 < layers <= MAX_LAYERS or not header.tensors:
        return None
    experts, used = setting("expert_count"), setting("expert_used_count")
    share = min(1.0, used / experts) if experts and used else 1.0
    heads, tensors = setting("attention.head_count") or 0, header.tensors
    if resize:
        traits = Traits(layers, heads // (setting("attention.head_count_kv") or heads or 1), experts or 0)
        tensors = [_resized(tensor, resize, traits, "output.weight" not in names) for tensor in tensors]
    context, width = setting("context_length"), setting("embedding_length") or 0
    return assemble(architecture, map(_sort, tensors), layers, attention, share, context, width, heads)
