"""A tensor's size in the formats that vLLM and SGLang serve."""

import re
from functools import partial

from gputop_llm.models.formats.quantized_sizes import Matrix, Resize, Traits

# With their scales: an FP16 one and a zero point to 128 weights, an FP8 one to 16, or an exponent to 32.
SERVED_BITS = {"BF16": 16, "F16": 16, "FP8": 8, "AWQ": 4.16, "GPTQ": 4.16, "NVFP4": 4.5, "MXFP4": 4.25}
_NICKNAMES = {"FP16": "F16", "FLOAT16": "F16", "BFLOAT16": "BF16", "F8": "FP8"}
_KEPT_WHOLE = ("output", "token_embd", "per_layer_token_embd", "ffn_gate_inp")


def served_name(typed: str) -> str | None:
    """The served format that the text spells, as in `fp8` or `AWQ-int4`."""
    name = re.sub(r"[-_ ]?(INT4|4-?BIT)$", "", typed.strip().upper())
    name = _NICKNAMES.get(name, name)
    return name if name in SERVED_BITS else None


def _served_bytes(name: str, matrix: Matrix, model: Traits) -> int:
    # MXFP4 checkpoints of mixtures pack only the experts.
    is_spared = name == "MXFP4" and model.experts > 1 and not matrix.kind.endswith("_exps")
    bits = 16 if is_spared or matrix.kind in _KEPT_WHOLE else SERVED_BITS[name]
    return round(matrix.weights * bits / 8)


def served_resize(name: str) -> Resize:
    return partial(_served_bytes, name)
