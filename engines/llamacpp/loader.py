"""Opening a GGUF file in llama.cpp, with each failure put into words."""

import ctypes
import os
import re
from pathlib import Path
from typing import Any

import llama_cpp as lib

from gputop_llm.core.commands import KvPrecision, Load
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.tuning.llama_flags import ALL_LAYERS, USUAL_CHUNK
from gputop_llm.engines.llamacpp import ggml, log
from gputop_llm.engines.llamacpp.settings import check_settings
from gputop_llm.engines.process.failures import OUT_OF_RAM, OUT_OF_VRAM, mentions_vram
from gputop_llm.models.storage import Report

CHUNK = USUAL_CHUNK
_GGML_TYPES: dict[KvPrecision, int] = {"f16": 1, "q8": 8, "q4": 2}
_FLASH_TYPES = {"auto": -1, "off": 0, "on": 1}
# The tensors that llama.cpp's own --n-cpu-moe moves.
_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_MOST_LISTED_LAYERS = 1024
_NO_MEMORY = re.compile(r"(failed|unable) to allocate|bad_alloc")


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _experts_in_ram(layers: int) -> Any:
    """A list of overrides, which ends with an empty one."""
    numbers = r"\d+" if layers > _MOST_LISTED_LAYERS else "|".join(map(str, range(layers)))
    in_ram = ggml.call("backend_cpu_buffer_type", ctypes.c_void_p)
    return (_Override * 2)(_Override(rf"^blk\.({numbers}){_EXPERTS}".encode(), in_ram))


def _failure(captured: log.Captured, otherwise: str) -> Problem:
    text = "".join(captured.lines[-50:])
    if mentions_vram(text):
        return Problem(f"{OUT_OF_VRAM} --gpu-layers keeps part of the model on the CPU.")
    return Problem(OUT_OF_RAM) if _NO_MEMORY.search(text) else BadInput(otherwise)


def open_model(path: Path, load: Load, report: Report) -> tuple[Any, list[str]]:
    """The model, and the log of its loading."""
    check_settings(load)
    lib.llama_backend_init()

    def progress(fraction: float, _: object) -> bool:
        report("Loading weights", fraction, 1)
        return True

    options = lib.llama_model_default_params()
    options.n_gpu_layers = ALL_LAYERS if load.gpu_layers is None else load.gpu_layers
    options.progress_callback = lib.llama_progress_callback(progress)
    if load.gpu_split:
        devices = lib.llama_max_devices()
        options.tensor_split = (ctypes.c_float * devices)(*load.gpu_split[:devices])
    overrides = _experts_in_ram(load.cpu_moe) if load.cpu_moe else None
    if overrides:
        options.tensor_buft_overrides = ctypes.addressof(overrides)
    report("Loading weights")
    with log.capture() as captured:
        model = lib.llama_model_load_from_file(os.fsencode(path), options)
    if not model:
        raise _failure(
            captured, f"llama.cpp cannot load {path.name}: {captured.cause}. Use another file of the model."
        )
    if lib.llama_model_has_encoder(model) or not lib.llama_model_has_decoder(model):
        raise BadInput(f"{path.name} is not a decoder-only model. Use a chat or text-generation model.")
    return model, captured.lines


def open_context(
    model: Any,
    tokens: int,
    threads: int,
    kv: KvPrecision,
    streams: int = 1,
    load: Load | None = None,
    on_node: Any = None,
) -> Any:
    """`load` gives the chunk, the threads for prompts and flash attention. `on_node` is a `cb_eval`."""
    load = load or Load("")
    check_settings(load, streams)
    options = lib.llama_context_default_params()
    options.n_ctx, options.n_seq_max = tokens * streams, streams
    options.n_ubatch = load.chunk or CHUNK
    options.n_batch = max(CHUNK, options.n_ubatch)  # llama.cpp cuts a longer call into passes itself.
    options.n_threads, options.n_threads_batch = threads, load.prefill_threads or threads
    options.flash_attn_type = _FLASH_TYPES[load.flash_attn]
    options.type_k = options.type_v = _GGML_TYPES[kv]
    if on_node:
        options.cb_eval = on_node
    with log.capture() as captured:
        context = lib.llama_init_from_model(model, options)
    if not context:
        raise _failure(
            captured, f"llama.cpp cannot make a cache: {captured.cause}. Try --kv f16 or another --context."
        )
    return context
