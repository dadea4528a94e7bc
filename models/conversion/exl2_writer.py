"""Writing an unquantized safetensors folder as EXL2, by round-to-nearest. It needs numpy alone."""

import json
import math
import shutil
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gputop_llm.core.errors import BadInput
from gputop_llm.models.conversion.exl2_packing import GROUP, Array, Layout, pack_rows, packed_layout
from gputop_llm.models.derived_names import ROUNDING_RECIPE
from gputop_llm.models.formats.folder import FLOAT_TYPES, ROUND_TO_NEAREST, SETTINGS_FILES, ModelFolder
from gputop_llm.models.formats.safetensors_header import StoredTensor
from gputop_llm.models.formats.tensors import MAX_LAYERS, positive
from gputop_llm.models.spec import EXL2_FAMILIES, exl2_name, exl2_width
from gputop_llm.models.storage import Report

FAMILIES = EXL2_FAMILIES
RECIPE = ROUNDING_RECIPE
"""Stored in the output and part of its name in the cache: raise it when the output changes."""
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_ITEM_BYTES = {"F16": 2, "BF16": 2, "F32": 4, "I16": 2, "I32": 4}
# These describe the source's weights, or are written anew.
_NOT_COPIED = ("config.json", "quantize_config.json", "model.safetensors.index.json")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
# As in ExLlamaV2's own converter: errors in the head go straight into the logits.
_LEAST_HEAD_BITS = 6
# The fused MLP applies its activation in steps of 64 columns, and the kernels index inputs with 16 bits.
_MLP_STEP, _MOST_INPUTS = 64, 2**16 - 1
_COPY_ITEMS = 2**20


class _Part(NamedTuple):
    name: str
    source: StoredTensor
    bits: int | None
    """None for a tensor that is kept, as FP16."""

    @property
    def layout(self) -> Layout:
        if self.bits is None:
            return {self.name: ("F16", self.source.shape)}
        outputs, inputs = self.source.shape
        packed = packed_layout(outputs, inputs, self.bits)
        return {self.name.removesuffix("weight") + suffix: entry for suffix, entry in packed.items()}


def _refuse(what: str) -> BadInput:
    return BadInput(
        f"Cannot make EXL2 from this model: {what}. Use a ready-made EXL2, GPTQ or GGUF version of it."
    )


def _read_items(tensor: StoredTensor, start: int, end: int) -> Array:
    """Some of a tensor's values, as flat FP32."""
    size = _ITEM_BYTES[tensor.dtype]
    raw = np.fromfile(tensor.file, np.uint8, (end - start) * size, offset=tensor.offset + start * size)
    if tensor.dtype == "BF16":  # The upper half of an FP32.
        return (raw.view("<u2").astype(np.uint32) << np.uint32(16)).view(np.float32)
    return raw.view(f"<f{size}").astype(np.float32, copy=False)


def _read_rows(tensor: StoredTensor, start: int, end: int) -> Array:
    inputs = tensor.shape[1]
    return _read_items(tensor, start * inputs, end * inputs).reshape(-1, inputs)


def _contents(part: _Part) -> Iterator[Array]:
    """Its bytes in the file, in the order of its layout."""
    if part.bits is not None:
        outputs, inputs = part.source.shape
        yield from pack_rows(partial(_read_rows, part.source), outputs, inputs, part.bits).values()
        return
    count = math.prod(part.source.shape)
    for start in range(0, count, _COPY_ITEMS):
        values = _read_items(part.source, start, min(count, start + _COPY_ITEMS))
        if not np.abs(values).max() <= np.finfo(np.float16).max:
            raise ValueError("its weights are not finite in FP16")
        yield values.astype(np.float16)


def _byte_count(dtype: str, shape: tuple[int, ...]) -> int:
    return _ITEM_BYTES[dtype] * math.prod(shape)


def _safetensors_header(parts: list[_Part]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for part in parts:
        for name, (dtype, shape) in part.layout.items():
            end = offset + _byte_count(dtype, shape)
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (offset, end)}
            offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class Exl2Conversion:
    """Creating one checks the settings, and needs no weights."""

    def __init__(self, folder: ModelFolder, bits: int) -> None:
        self._folder, self._bits = folder, exl2_width(bits)
        self._head_bits = max(self._bits, _LEAST_HEAD_BITS)
        config = folder.config
        if folder.declared_format:
            raise self._already(folder.declared_format)
        if folder.architecture not in FAMILIES:
            raise _refuse(f"it is a {folder.architecture}, and only {', '.join(FAMILIES)} are quantized here")
        for key in _SIZES:
            if not positive(config.get(key)):
                raise _refuse(f"its config.json has no usable {key}")
        if config["num_hidden_layers"] > MAX_LAYERS:
            raise _refuse("its config.json has no usable num_hidden_layers")
        if not (folder.path / "tokenizer.json").is_file():
            raise BadInput(f"{folder.path} has no tokenizer.json. Copy it from the original model.")
        self._head_size = (
            positive(config.get("head_dim")) or config["hidden_size"] // config["num_attention_heads"]
        )
        self._check_widths()

    def _already(self, model_format: str) -> BadInput:
        return BadInput(
            f"This model is already {model_format}. Make {exl2_name(self._bits)} from the unquantized one."
        )

    def _layer_matrices(self) -> dict[str, tuple[int, int]]:
        """Outputs and inputs."""
        config = self._folder.config
        width, mlp, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
        queries = heads * self._head_size
        keys = (positive(config.get("num_key_value_heads")) or heads) * self._head_size
        return {
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (mlp, width),
            "mlp.up_proj": (mlp, width),
            "mlp.down_proj": (width, mlp),
        }

    def _check_widths(self) -> None:
        mlp = self._folder.config["intermediate_size"]
        if mlp % _MLP_STEP:
            raise _refuse(f"its MLP is {mlp} wide, and the kernels need a multiple of {_MLP_STEP}")
        for name, (outputs, inputs) in self._layer_matrices().items():
            if outputs % GROUP or inputs % GROUP or not 0 < inputs <= _MOST_INPUTS:
                raise _refuse(
                    f"its {name} is {outputs} by {inputs}, and the kernels need multiples of {GROUP} "
                    f"below {_MOST_INPUTS + 1:,}"
                )

    def _expected(self) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
        """The shapes of the tensors that must be there, and of those that may be."""
        config = self._folder.config
        width, table = config["hidden_size"], (config["vocab_size"], config["hidden_size"])
        required: dict[str, tuple[int, ...]] = {_EMBEDDING: table}
        optional: dict[str, tuple[int, ...]] = {}
        for layer in range(config["num_hidden_layers"]):
            prefix = f"model.layers.{layer}"
            for norm in ("input_layernorm", "post_attention_layernorm"):
                required[f"{prefix}.{norm}.weight"] = (width,)
            for norm in ("q_norm", "k_norm"):
                optional[f"{prefix}.self_attn.{norm}.weight"] = (self._head_size,)
            for name, shape in self._layer_matrices().items():
                required[f"{prefix}.{name}.weight"] = shape
                optional[f"{prefix}.{name}.bias"] = shape[:1]
        return required | {"model.norm.weight": (width,), _HEAD: table}, optional

    @cached_property
    def _parts(self) -> list[_Part]:
        if self._folder.format != "F16":
            raise self._already(self._folder.format)
        stored = {
            name: tensor
            for name, tensor in self._folder.tensors.items()
            if not name.endswith("rotary_emb.inv_freq")
        }
        # A tied head is packed too, or every step would read the whole FP16 table.
        if self._folder.config.get("tie_word_embeddings") and _EMBEDDING in stored:
            stored.setdefault(_HEAD, stored[_EMBEDDING])
        required, optional = self._expected()
        shapes = required | optional
        for name, tensor in stored.items():
            if name not in shapes or tensor.dtype not in FLOAT_TYPES:
                raise _refuse(f"it has an unexpected tensor, {name}")
            if tensor.shape != shapes[name]:
                raise _refuse(f"{name} has the shape {tensor.shape}, and config.json implies {shapes[name]}")
            if tensor.bytes != _byte_count(tensor.dtype, tensor.shape):
                raise BadInput(f"{tensor.file} is damaged: {name} has the wrong size. Download it again.")
        for name in required:
            if name not in stored:
                raise BadInput(f"{self._folder.path} lacks the tensor {name}. Download it again.")
        return [_Part(name, stored[name], self._bits_of(name)) for name in shapes if name in stored]

    def _bits_of(self, name: str) -> int | None:
        if name == _HEAD:
            return self._head_bits
        return self._bits if name.endswith("_proj.weight") else None

    def _copied_files(self) -> list[Path]:
        paths = (self._folder.path / name for name in SETTINGS_FILES if name not in _NOT_COPIED)
        return [path for path in paths if path.is_file()]

    @property
    def output_bytes(self) -> int:
        tensors = sum(_byte_count(*entry) for part in self._parts for entry in part.layout.values())
        return tensors + sum(path.stat().st_size for path in self._copied_files()) + 2**20

    def write(self, target: Path, report: Report) -> None:
        """Makes the folder `target`. The caller removes it if this does not finish."""
        parts = self._parts
        stage = f"Quantizing to {exl2_name(self._bits)} ({ROUND_TO_NEAREST})"
        done, total = 0, sum(part.source.bytes for part in parts)
        target.mkdir(parents=True, exist_ok=True)
        with (target / "model.safetensors").open("xb") as file:
            file.write(_safetensors_header(parts))
            for part in parts:
                report(stage, done, total)
                try:
                    file.writelines(values.data for values in _contents(part))
                except ValueError as error:
                    raise _refuse(f"{part.name} is unusable: {error}") from error
                done += part.source.bytes
        for path in self._copied_files():
            shutil.copyfile(path, target / path.name)
        settings = {
            "quant_method": "exl2",
            "bits": float(self._bits),
            "head_bits": self._head_bits,
            "rounding": ROUND_TO_NEAREST,
            "rounding_version": RECIPE,
        }
        config = self._folder.config | {"quantization_config": settings}
        (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")
