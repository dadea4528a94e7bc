"""A GGUF model's shape and format name, from its header or from a server's description of it."""

import math
import re
from functools import lru_cache

from gputop_llm.core.shape import ModelShape, Weights
from gputop_llm.models.families.description import Description, Settings, Tensor
from gputop_llm.models.families.registry import family_named
from gputop_llm.models.formats.counting import count_shape
from gputop_llm.models.formats.ggml_types import FILE_TYPES
from gputop_llm.models.formats.gguf_header import GgufHeader, GgufTensor
from gputop_llm.models.formats.quantized_sizes import Resize
from gputop_llm.models.formats.tensors import MAX_LAYERS, Role, is_multiplied, positive

_BLOCK = re.compile(r"blk\.(\d{1,9})\.(.+)")
_SUFFIX = re.compile(r"\.(weight|bias|scale|input_scale)$")
# Files of early 2024 have a tensor for each expert.
_ONE_EXPERT = re.compile(r"^(ffn_(?:gate|up|down))\.\d+$")
# Ollama's files also hold the vision and audio towers and the draft layers.
_NOT_LANGUAGE = re.compile(r"(v|a|s|mm|mtp|model\.(vision|audio|embed)_\w+)\.")
_OLLAMAS_KINDS = {"attn_out": "attn_output", "attn_g": "attn_gate"}
_OUTSIDE_LAYERS: dict[str, Role] = {
    "token_embd": "embedding",
    "output": "head",
    "per_layer_model_proj": "dense",
    "altup_proj": "dense",
    "altup_unembd_proj": "dense",
}


def gguf_format(header: GgufHeader) -> str:
    number = header.metadata.get("general.file_type")
    return FILE_TYPES.get(number, "GGUF") if type(number) is int else "GGUF"


@lru_cache(4096)  # Models share most of their tensors' names.
def _place(name: str, is_matrix: bool) -> tuple[str, Role, int | None]:
    """A tensor's kind, role and layer."""
    if _NOT_LANGUAGE.match(name):
        return "unread", "lookup", None
    name = _SUFFIX.sub("", name)
    block = _BLOCK.fullmatch(name)
    if not block:
        return name, _OUTSIDE_LAYERS.get(name, "lookup" if is_matrix else "norm"), None
    kind = _ONE_EXPERT.sub(r"\1_exps", _OLLAMAS_KINDS.get(block[2], block[2]))
    return kind, "routed" if kind.endswith("_exps") and "norm" not in kind else "dense", int(block[1])


@lru_cache(2048)  # `fit` counts one header in several formats.
def _tensor(stored: GgufTensor) -> Tensor:
    count = math.prod(stored.dims)
    is_matrix = len(stored.dims) > 1 and not stored.name.endswith((".bias", "scale"))
    kind, role, layer = _place(stored.name, is_matrix)
    if not is_matrix or not is_multiplied(kind):
        return Tensor(kind, role, Weights(stored.bytes, count), layer)
    return Tensor(kind, role, Weights(stored.bytes, count, count), layer, stored.dims[0], stored.dims[1])


def gguf_shape(header: GgufHeader, resize: Resize | None = None) -> ModelShape | None:
    """None when the header lacks what counting needs; such a model still runs, without a verdict."""
    architecture = str(header.metadata.get("general.architecture"))
    prefix = f"{architecture}."
    settings: Settings = {
        key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)
    }
    layers = (positive(settings.get("block_count")) or 0) - (
        positive(settings.get("nextn_predict_layers")) or 0
    )
    if not 0 < layers <= MAX_LAYERS or not header.tensors:
        return None
    model = Description(settings, layers, [_tensor(tensor) for tensor in header.tensors])
    return count_shape(architecture, model, family_named(architecture), resize)
