"""Writing a Llama-family safetensors folder as an F16 GGUF file."""

import math
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np

from gputop_llm.core.errors import BadInput
from gputop_llm.models.conversion.gguf_vocab import Vocabulary
from gputop_llm.models.conversion.llamas_converter import WHERE_TO_GET
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.formats.safetensors_header import StoredTensor
from gputop_llm.models.formats.tensors import MAX_LAYERS, positive
from gputop_llm.models.ready_made import NotConvertible
from gputop_llm.models.storage import Report

_DTYPES = {"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
Array = np.ndarray[Any, Any]


def _refuse(what: str) -> BadInput:
    return NotConvertible(f"Cannot convert this model for llama.cpp: {what}. {WHERE_TO_GET}.")


class Conversion:
    """Creating one checks the settings and the tokenizer, and needs no weights."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        config, rope = folder.config, folder.rope
        if folder.architecture != "LlamaForCausalLM":
            raise _refuse(f"it is a {folder.architecture}, and our own converter knows only LlamaForCausalLM")
        for key in _SIZES:
            if not positive(config.get(key)) or config.get("num_hidden_layers", 0) > MAX_LAYERS:
                raise _refuse(f"its config.json has no usable {key}")
        has_biases = config.get("attention_bias") or config.get("mlp_bias")
        if has_biases or config.get("hidden_act", "silu") != "silu":
            raise _refuse("it has biases or an activation that Llama lacks")
        is_llama3_rope = rope["rope_type"] == "llama3" and set(_LLAMA3_ROPE) <= set(rope)
        if rope["rope_type"] != "default" and not is_llama3_rope:
            raise _refuse(f"its RoPE scaling ({rope['rope_type']}) has not been checked")
        self._heads: int = config["num_attention_heads"]
        self._kv_heads = positive(config.get("num_key_value_heads")) or self._heads
        self._head_size = positive(config.get("head_dim")) or config["hidden_size"] // self._heads
        self._theta = float(rope["rope_theta"] or 10000)
        try:
            self._vocabulary = Vocabulary(folder)
        except (ValueError, KeyError, TypeError) as error:
            raise _refuse(f"its tokenizer is unusable or has not been checked ({error})") from error

    @property
    def output_bytes(self) -> int:
        return sum(2 * math.prod(tensor.shape) for tensor in self._folder.tensors.values()) + 2**23

    def write(self, target: Path, report: Report) -> None:
        writer = gguf.GGUFWriter(target, "llama")
        try:
            self._describe(writer)
            tensors = self._renamed()
            extra = self._rope_factors()
            for name, tensor in tensors.items():
                dtype = np.dtype(np.float16 if len(tensor.shape) > 1 else np.float32)
                writer.add_tensor_info(name, tensor.shape, dtype, math.prod(tensor.shape) * dtype.itemsize)
            if extra is not None:
                writer.add_tensor_info("rope_freqs.weight", extra.shape, extra.dtype, extra.nbytes)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            # One tensor at a time, so that memory stays flat for a model of any size.
            for done, (name, tensor) in enumerate(tensors.items()):
                report("Converting to GGUF, once", done, len(tensors))
                writer.write_tensor_data(self._values(name, tensor))
            if extra is not None:
                writer.write_tensor_data(extra)
        finally:
            writer.close()

    def _describe(self, writer: Any) -> None:
        config = self._folder.config
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(positive(config.get("max_position_embeddings")) or 2048)
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_vocab_size(config["vocab_size"])
        writer.add_head_count(self._heads)
        writer.add_head_count_kv(self._kv_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(self._theta)
        writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
        self._vocabulary.describe(writer)

    def _renamed(self) -> dict[str, StoredTensor]:
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self._folder.config["num_hidden_layers"])
        renamed = {}
        for name, tensor in self._folder.tensors.items():
            if name.endswith("rotary_emb.inv_freq"):
                continue
            new_name = names.get_name(name, try_suffixes=(".weight",))
            if new_name is None or tensor.dtype not in _DTYPES:
                raise _refuse(f"it has an unexpected tensor, {name}")
            if tensor.bytes != math.prod(tensor.shape) * np.dtype(_DTYPES[tensor.dtype]).itemsize:
                raise BadInput(f"{tensor.file} is damaged: {name} has the wrong size. Download it again.")
            renamed[new_name] = tensor
        return renamed

    def _values(self, name: str, tensor: StoredTensor) -> Array:
        raw = np.fromfile(tensor.file, np.uint8, tensor.bytes, offset=tensor.offset)
        values: Array = raw.view(_DTYPES[tensor.dtype]).reshape(tensor.shape).astype(np.float32)
        if values.ndim == 1:
            return values
        heads = {"attn_q": self._heads, "attn_k": self._kv_heads}.get(name.split(".")[-2])
        if heads:
            # The source rotates a head's two halves against each other; GGUF rotates neighbours.
            values = values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        return values.astype(np.float16)

    def _rope_factors(self) -> Array | None:
        """Llama 3 slows its long wavelengths; llama.cpp takes that as one divisor per frequency."""
        rope = self._folder.rope
        if rope["rope_type"] != "llama3":
            return None
        factor, low, high, original = (rope[key] for key in _LLAMA3_ROPE)
        wavelengths = 2 * np.pi * self._theta ** (np.arange(0, self._head_size, 2) / self._head_size)
        kept = np.clip((original / wavelengths - low) / (high - low), 0, 1)
        divisors: Array = (1 / ((1 - kept) / factor + kept)).astype(np.float32)
        return divisors
