"""Opening a GGUF file in llama.cpp, with each failure put into words."""

import ctypes
import os
import re
from pathlib import Path
from typing import Any

import llama_cpp as lib

from gputop_llm.core.commands import KvPrecision, Load
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.engines.llamacpp import log
from gputop_llm.engines.process.failures import OUT_OF_RAM, OUT_OF_VRAM, mentions_vram
from gputop_llm.models.storage import Report

CHUNK = 512
_GGML_TYPES: dict[KvPrecision, int] = {"f16": 1, "q8": 8, "q4": 2}
_ALL_LAYERS = 9999
_NO_MEMORY = re.compile(r"(failed|unable) to allocate|bad_alloc")


def _failure(captured: log.Captured, otherwise: str) -> Problem:
    text = "".join(captured.lines[-50:])
    if mentions_vram(text):
        return Problem(f"{OUT_OF_VRAM} --gpu-layers keeps part of the model on the CPU.")
    return Problem(OUT_OF_RAM) if _NO_MEMORY.search(text) else BadInput(otherwise)


def open_model(path: Path, load: Load, report: Report) -> tuple[Any, list[str]]:
    """The model, and the log of its loading."""
    lib.llama_backend_init()

    def progress(fraction: float, _: object) -> bool:
        report("Loading weights", fraction, 1)
        return True

    options = lib.llama_model_default_params()
    options.n_gpu_layers = _ALL_LAYERS if load.gpu_layers is None else load.gpu_layers
    options.progress_callback = lib.llama_progress_callback(progress)
    if load.gpu_split:
        devices = lib.llama_max_devices()
        options.tensor_split = (ctypes.c_float * devices)(*load.gpu_split[:devices])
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


def open_context(model: Any, tokens: int, threads: int, kv: KvPrecision, streams: int = 1) -> Any:
    options = lib.llama_context_default_params()
    options.n_ctx, options.n_seq_max = tokens * streams, streams
    options.n_batch = options.n_ubatch = CHUNK
    options.n_threads = options.n_threads_batch = threads
    options.type_k = options.type_v = _GGML_TYPES[kv]
    with log.capture() as captured:
        context = lib.llama_init_from_model(model, options)
    if not context:
        raise _failure(
            captured, f"llama.cpp cannot make a cache: {captured.cause}. Try --kv f16 or another --context."
        )
    return context
