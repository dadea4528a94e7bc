"""How many parameters a folder's tensor holds, however it is packed."""

import math
import re
from typing import NamedTuple

from gputop_llm.models.families.description import Config
from gputop_llm.models.formats.folder import FLOAT_TYPES, ModelFolder
from gputop_llm.models.formats.safetensors_header import StoredTensor

# Scales, zero points, permutations and codebooks: a step reads them, but they are not parameters.
_PACKING = re.compile(
    r"q_(scale|scale_max|groups|invperm|perm|group_map)|qzeros|g_idx|su|sv|suh|svh|mcg|mul1|biases|SCB"
    r"|weight_(shape|g_idx|format)|\w*zero_point|scales|\w+_scales?(_inv|_2)?|inv_freq"
    r"|masked_bias"
)
_LEARNED_SCALES = ("per_expert_scale", "correct_output_scale")
_SMALL_FLOATS = ("F8", "F6", "F4")
_EXL3_TILE = 16 * 16


class Unpacked(NamedTuple):
    parameters: int
    bytes: int
    inputs: int = 0
    outputs: int = 0
    """Like `inputs`, zero where the packing hides or pads it."""
    is_sure: bool = True


def _by_rows(tensor: StoredTensor, inputs: int, is_sure: bool = True) -> Unpacked:
    """A tensor whose rows are whole, each packed from `inputs` weights."""
    *stack, outputs, _ = tensor.shape
    return Unpacked(math.prod(stack) * outputs * inputs, tensor.bytes, inputs, outputs, is_sure)


class Unpacker:
    def __init__(self, folder: ModelFolder) -> None:
        self._tensors = folder.tensors
        self._width = Config(folder.text_config).width
        stated = folder.text_config.get("quantization_config")
        self._settings = Config(
            folder.section("quantization")
            or folder.section("quantization_config")
            or (stated if isinstance(stated, dict) else {})
            or folder.section("compression_config")
            or folder.read_json("quantize_config.json")
        )

    def unpacked(self, name: str) -> Unpacked:
        tensor = self._tensors[name]
        stem, _, suffix = name.rpartition(".")
        # bitsandbytes keeps its tables under the weight's own name.
        if ".weight." in name or (_PACKING.fullmatch(suffix) and suffix not in _LEARNED_SCALES):
            return Unpacked(0, tensor.bytes)
        if len(tensor.shape) < 2:
            return self._plain(tensor)
        if suffix == "q_weight":
            return self._exl2(stem, tensor)
        if suffix == "trellis":
            return Unpacked(_EXL3_TILE * math.prod(tensor.shape[:2]), tensor.bytes)
        if suffix == "qweight":
            return self._gptq_or_awq(stem, tensor)
        if suffix.endswith("_blocks"):  # MXFP4, in blocks of 32 weights.
            return Unpacked(2 * tensor.bytes, tensor.bytes, 32 * tensor.shape[-2])
        if f"{name}.absmax" in self._tensors:  # 4-bit bitsandbytes, flattened into any type.
            return Unpacked(2 * tensor.bytes, tensor.bytes)
        if tensor.dtype in (*FLOAT_TYPES, "I8") or tensor.dtype.startswith(_SMALL_FLOATS):
            return self._plain(tensor)
        return self._packed_rows(name, tensor)

    def _plain(self, tensor: StoredTensor) -> Unpacked:
        count = math.prod(tensor.shape)
        # Both engines run float weights as FP16, however they are stored.
        size = 2 * count if tensor.dtype in FLOAT_TYPES else tensor.bytes
        outputs, inputs = tensor.shape[-2:] if len(tensor.shape) > 1 else (0, 0)
        return Unpacked(count, size, inputs, outputs)

    def _last_size(self, name: str) -> int:
        tensor = self._tensors.get(name)
        return tensor.shape[-1] if tensor and tensor.shape else 0

    def _exl2(self, stem: str, tensor: StoredTensor) -> Unpacked:
        inputs = self._last_size(f"{stem}.q_invperm")
        return Unpacked(inputs * math.prod(tensor.shape[1:]), tensor.bytes, inputs, is_sure=bool(inputs))

    def _gptq_or_awq(self, stem: str, tensor: StoredTensor) -> Unpacked:
        """GPTQ's `g_idx` has an entry for each input, which holds even where modules differ in bits."""
        if inputs := self._last_size(f"{stem}.g_idx"):
            return Unpacked(inputs * tensor.shape[-1], tensor.bytes, inputs)
        return Unpacked(8 * tensor.bytes // (self._settings.count("bits", "w_bit") or 4), tensor.bytes)

    def _packed_rows(self, name: str, tensor: StoredTensor) -> Unpacked:
        stem, _, suffix = name.rpartition(".")
        words = tensor.shape[-1]
        if self._settings.values.get("quant_method") == "bitnet":
            return Unpacked(4 * tensor.bytes, tensor.bytes, words)
        scales = (f"{name}_scale", f"{name}_weight_scale", f"{stem}.weight_scale")
        if tensor.dtype == "U8" and any(scale in self._tensors for scale in scales):  # NVFP4 or MXFP4.
            return _by_rows(tensor, 2 * words)
        if suffix == "weight_packed":
            return self._compressed(stem, tensor)
        if tensor.dtype == "U32" and f"{stem}.scales" in self._tensors:
            return self._mlx(stem, tensor)
        return _by_rows(tensor, words, is_sure=False)

    def _mlx(self, stem: str, tensor: StoredTensor) -> Unpacked:
        """A module may have settings of its own. It has a scale for each group, whatever its bits."""
        own = self._settings.section(stem)
        if bits := own.count("bits"):
            return _by_rows(tensor, 32 * tensor.shape[-1] // bits)
        if group := self._settings.count("group_size"):
            return _by_rows(tensor, group * self._last_size(f"{stem}.scales"))
        bits = self._settings.count("bits")
        return _by_rows(tensor, 32 * tensor.shape[-1] // (bits or 4), is_sure=bool(bits))

    def _compressed(self, stem: str, tensor: StoredTensor) -> Unpacked:
        """compressed-tensors states bits by group of modules. Of several, the one that fits the shapes."""
        groups = self._settings.section("config_groups")
        schemes = [groups.section(name).section("weights") for name in groups.values]
        scales = self._last_size(f"{stem}.weight_scale")
        possible, fitting = set(), set()
        for scheme in schemes:
            if bits := scheme.count("num_bits"):
                inputs = 32 * tensor.shape[-1] // bits
                possible.add(inputs)
                if inputs == scales * (scheme.count("group_size") or inputs):
                    fitting.add(inputs)
        sizes = fitting or possible
        if self._width in sizes and tensor.shape[-2] != self._width:
            sizes = {self._width}
        return _by_rows(tensor, max(sizes, default=8 * tensor.shape[-1]), is_sure=len(sizes) == 1)
