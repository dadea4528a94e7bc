"""The GGUF file for a model: itself, or a conversion or quantization that is made once."""

import ctypes
import os
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.models.conversion.derived import make_once
from gputop_llm.models.conversion.llamas_converter import LlamasConversion, find_converter
from gputop_llm.models.derived_names import derived_path, has_derived
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.formats.ggml_types import QUANTS
from gputop_llm.models.formats.gguf_header import read_gguf, split_files
from gputop_llm.models.formats.gguf_shape import gguf_format
from gputop_llm.models.locate import Located
from gputop_llm.models.ready_made import NotConvertible
from gputop_llm.models.spec import EXL2_WIDTHS, exl2_name
from gputop_llm.models.storage import Report

if TYPE_CHECKING:
    from gputop_llm.models.conversion.gguf_writer import Conversion

_TENSOR_DONE = re.compile(r"\[ *(\d+)/ *(\d+)\]")


Quantizer = Callable[[Path, str, Report, Path], None]
"""Takes the source, the quantization's name, where to report, and the file to write."""


class PendingFile(NamedTuple):
    """A file that is ready to be written."""

    most_bytes: int
    write: Callable[[Path], None]


def _check_quant(quant: str | None) -> None:
    if quant is not None and quant not in QUANTS:
        raise BadInput(
            f"{quant} is not a quantization that can be made here. Choose from {', '.join(QUANTS)}, or for "
            f"ExLlamaV2 from {', '.join(map(exl2_name, EXL2_WIDTHS))}."
        )


def is_convertible(folder: ModelFolder) -> bool:
    """Told from its settings alone, without the converter's packages."""
    if folder.architecture == "LlamaForCausalLM" and folder.rope["rope_type"] in ("default", "llama3"):
        return True
    return _was_converted(folder) or find_converter() is not None


def _was_converted(folder: ModelFolder) -> bool:
    try:
        return has_derived(folder.source_files, "F16")
    except BadInput:  # Its weights are still to be downloaded.
        return False


def _converter(folder: ModelFolder) -> "Conversion | LlamasConversion":
    """Ours where it has been checked, since it needs no torch; otherwise llama.cpp's."""
    from gputop_llm.models.conversion.gguf_writer import Conversion

    try:
        return Conversion(folder)
    except NotConvertible:
        script = find_converter()
        if script is None:
            raise
    return LlamasConversion(script, folder)


def check_convertible(folder: ModelFolder, quant: str | None) -> None:
    _check_quant(quant)
    if not _was_converted(folder):
        _converter(folder)


def gguf_file(model: Located, report: Report, quantizer: Quantizer | None = None) -> Path:
    """By default, llama-cpp-python quantizes."""
    path = _converted(model.name, model.folder, model.quant, report) if model.folder else model.path
    if model.quant is None or gguf_format(read_gguf(path)) == model.quant:
        return path
    step = _quantization(path, model.quant, report, quantizer or _quantize)
    target = derived_path(model.name, split_files(path), model.quant)
    if not target.exists():
        make_once(target, step.most_bytes, step.write, report)
    return target


def last_step(model: Located, report: Report) -> PendingFile:
    """For writing a model's quantization outside the cache. Only an F16 on the way to it is cached."""
    quant = model.quant or "F16"
    if model.folder and quant == "F16":
        return _conversion(model.folder, report)
    path = _converted(model.name, model.folder, quant, report) if model.folder else model.path
    if gguf_format(read_gguf(path)) == quant and len(split_files(path)) == 1:
        return PendingFile(path.stat().st_size, partial(_copy, path))
    return _quantization(path, quant, report, partial(_quantize, echo=False))


def _copy(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)


def _conversion(folder: ModelFolder, report: Report) -> PendingFile:
    conversion = _converter(folder)
    return PendingFile(conversion.output_bytes, lambda target: conversion.write(target, report))


def _converted(name: str, folder: ModelFolder, quant: str | None, report: Report) -> Path:
    _check_quant(quant)
    target = derived_path(name, folder.source_files, "F16")
    if not target.exists():
        step = _conversion(folder, report)
        make_once(target, step.most_bytes, step.write, report)
    return target


def _quantization(source: Path, quant: str, report: Report, quantizer: Quantizer) -> PendingFile:
    _check_quant(quant)
    header = read_gguf(source)
    present = gguf_format(header)
    if present not in ("F16", "BF16", "F32"):
        raise BadInput(f"{source.name} is already {present}. Make {quant} from an F16 version of the model.")
    weights = sum(tensor.bytes for tensor in header.tensors) / (4 if present == "F32" else 2)
    return PendingFile(int(weights * QUANTS[quant] / 8), partial(quantizer, source, quant, report))


def _quantize(source: Path, quant: str, report: Report, target: Path, echo: bool = True) -> None:
    from concurrent.futures import ThreadPoolExecutor

    import llama_cpp

    from gputop_llm.engines.llamacpp import log

    def show(line: str) -> None:
        if match := _TENSOR_DONE.match(line):
            report(f"Quantizing to {quant}, once", int(match[1]), int(match[2]))

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
    with log.capture(show, echo) as captured:
        # On a thread: the main one must stay free to remove the partial file if we are told to stop.
        job = ThreadPoolExecutor(1).submit(
            llama_cpp.llama_model_quantize, os.fsencode(source), os.fsencode(target), ctypes.byref(options)
        )
        if job.result() != 0:
            raise Problem(
                f"llama.cpp could not make {quant}: {captured.cause}. Check the disk space in "
                f"{target.parent}."
            )
