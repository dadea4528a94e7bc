"""A tensor's size in another format. A test holds the GGUF ones to llama.cpp's quantizer."""

import re
from collections.abc import Callable
from typing import NamedTuple

from gputop_llm.core.errors import BadInput
from gputop_llm.models.formats.ggml_types import BY_NAME, FALLBACKS, QUANTS

GGUF_QUANTS = (*QUANTS, "BF16", "MXFP4")
_NICKNAMES = {"FP16": "F16", "Q8": "Q8_0", "Q6": "Q6_K", "MXFP4_MOE": "MXFP4"}
_EXL2 = re.compile(r"(?:EXL2[ _:-]*)?(\d(?:[._]\d+)?) ?(?:BPW)?")
_EXL2_HEAD_BITS = 6.3
_GPTQ_BITS = 4.16
VALUE_KINDS = ("attn_v", "attn_qkv", "attn_kv_b")
"""The matrices that llama-quantize treats as attention's values."""
_KEPT_IN_F16 = re.compile(r"altup|laurel|per_layer_model_proj|time_mix_(decay_)?[wavg][12]")


class Matrix(NamedTuple):
    kind: str
    """Its name in a GGUF, such as `attn_v` or `output`; for a tied embedding table, `output`."""
    layer: int
    weights: int
    row: int


class Traits(NamedTuple):
    layers: int
    heads_per_kv_head: int
    experts: int
    tied: bool = False
    """Whether the embedding table is the output matrix too."""


Resize = Callable[[Matrix, Traits], int]


def _mixed_type(quant: str, matrix: Matrix, model: Traits) -> str:
    """The type that llama-quantize gives a matrix: the format's own, or a finer one if it is sensitive."""
    base = quant[:-2] if quant.endswith(("_S", "_M", "_L")) else quant
    kind, layer, layers = matrix.kind.removesuffix("_exps").removesuffix("_shexp"), matrix.layer, model.layers
    kind = "attn_v" if kind in VALUE_KINDS else kind
    eighth, grouped = layers // 8, model.heads_per_kv_head >= 4
    sensitive = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    finer: dict[str, str | bool] = {}
    if quant == "MXFP4":
        return quant if matrix.kind.endswith("_exps") else "Q8_0"
    if kind == "output" or (kind == "per_layer_token_embd" and model.tied):
        return "Q8_0" if quant == "Q8_0" or matrix.row % BY_NAME[base].block else "Q6_K"
    if model.experts == 8 and kind in ("attn_k", "attn_v"):
        return "Q8_0"
    if kind == "attn_v":
        finer = {
            "Q2_K": "Q4_K" if grouped else "Q3_K",
            "Q3_K_M": "Q5_K" if layer < 2 else "Q4_K",
            "Q3_K_L": "Q5_K",
        }
        finer |= {"Q4_K_S": layer < 4 and "Q5_K"} | dict.fromkeys(("IQ4_NL", "IQ4_XS"), grouped and "Q5_K")
    elif kind == "ffn_down":
        finer = {"Q2_K": "Q3_K", "Q3_K_M": "Q5_K" if layer < layers // 16 else "Q4_K", "Q3_K_L": "Q5_K"}
        finer |= dict.fromkeys(("Q4_K_S", "IQ4_NL", "IQ4_XS"), layer < eighth and "Q5_K")
    elif kind == "attn_output" and model.experts == 8:
        finer = dict.fromkeys(("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS"), "Q5_K")
    elif kind == "attn_output":
        finer = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
    if kind in ("attn_v", "ffn_down") and sensitive:
        finer |= {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"}
    chosen = str(finer.get(quant) or base)
    is_70b = layers == 80 and model.heads_per_kv_head == 8
    return "Q5_K" if kind == "attn_v" and is_70b and chosen in ("Q3_K", "Q4_K") else chosen


def _gguf_bytes(quant: str, matrix: Matrix, model: Traits) -> int:
    if matrix.kind == "ffn_gate_inp":
        return 4 * matrix.weights
    is_kept = quant in ("F16", "BF16") or _KEPT_IN_F16.match(matrix.kind)
    name = "F16" if is_kept else _mixed_type(quant, matrix, model)
    usable = (
        each for each in (name, FALLBACKS.get(name, name), "F16") if matrix.row % BY_NAME[each].block == 0
    )
    return BY_NAME[next(usable)].bytes_of(matrix.weights)


def _packed_bytes(bits: float, head_bits: float, matrix: Matrix) -> int:
    exceptions = {"output": head_bits, "token_embd": 16, "per_layer_token_embd": 16, "ffn_gate_inp": 16}
    return round(matrix.weights * exceptions.get(matrix.kind, bits) / 8)


def _proper_name(text: str) -> str:
    """The GGUF format that a loose spelling stands for, such as Q4_K_M for Q4KM or Q4_K."""
    name = _NICKNAMES.get(text, text.replace("-", "_"))
    for quant in GGUF_QUANTS:
        bare = quant.replace("_", "")
        if name.replace("_", "") in (bare, bare.replace("KM", "K")):
            return quant
    return name


def parse_quant(typed: str) -> tuple[str, Resize]:
    """The format's proper name, and how it sizes a matrix."""
    text = typed.strip().upper()
    name = _proper_name(text)
    if name in GGUF_QUANTS:
        return name, lambda matrix, model: _gguf_bytes(name, matrix, model)
    if name == "GPTQ":
        return name, lambda matrix, _: _packed_bytes(_GPTQ_BITS, 16, matrix)
    match = _EXL2.fullmatch(text)
    bits = float(match[1].replace("_", ".")) if match else 0
    if 1.5 <= bits <= 8:
        return f"{bits}bpw", lambda matrix, _: _packed_bytes(bits, _EXL2_HEAD_BITS, matrix)
    raise BadInput(
        f"'{typed}' is no known format. Give EXL2 bits such as 4.0bpw, GPTQ, or one of "
        f"{', '.join(GGUF_QUANTS)}."
    )
