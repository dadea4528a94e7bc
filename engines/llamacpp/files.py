"""The GGUF file for a model: itself, or a conversion or quantization that is made once."""

import ctypes
import os
import re
from functools import partial
from pathlib import Path

from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.models.derived import derived_path, make_once
from gputop_llm.models.folder import ModelFolder
from gputop_llm.models.gguf_header import read_gguf, split_files
from gputop_llm.models.gguf_shape import gguf_format
from gputop_llm.models.locate import Located
from gputop_llm.models.spec import QUANTS
from gputop_llm.models.storage import Report

_TENSOR_DONE = re.compile(r"\[ *(\d+)/ *(\d+)\]")


def _check_quant(quant: str | None) -> None:
    if quant is not None and quant not in QUANTS:
        raise BadInput(
            f"{quant} is not a quantization that can be made here. Choose from {', '.join(QUANTS)}."
        )


def check_convertible(folder: ModelFolder, quant: str | None) -> None:
    from gputop_llm.models.convert import Conversion

    _check_quant(quant)
    Conversion(folder)


def gguf_file(model: Located, report: Report) -> Path:
    path = _converted(model.name, model.folder, model.quant, report) if model.folder else model.path
    if model.quant is None:
        return path
    header = read_gguf(path)
    present = gguf_format(header)
    if present == model.quant:
        return path
    _check_quant(model.quant)
    if present not in ("F16", "BF16", "F32"):
        raise BadInput(
            f"{path.name} is already {present}. Make {model.quant} from an F16 version of the model."
        )
    target = derived_path(model.name, split_files(path), model.quant)
    if not target.exists():
        size = (
            sum(tensor.bytes for tensor in header.tensors)
            * QUANTS[model.quant]
            / (32 if present == "F32" else 16)
        )
        make_once(target, int(size), partial(_quantize, path, model.quant, report), report)
    return target


def _converted(name: str, folder: ModelFolder, quant: str | None, report: Report) -> Path:
    _check_quant(quant)
    settings = [
        path for path in folder.path.iterdir() if path.suffix in (".json", ".jinja") and path.is_file()
    ]
    target = derived_path(name, [*folder.weight_files, *settings], "F16")
    if not target.exists():
        from gputop_llm.models.convert import Conversion

        conversion = Conversion(folder)
        make_once(target, conversion.output_bytes, lambda path: conversion.write(path, report), report)
    return target


def _quantize(source: Path, quant: str, report: Report, target: Path) -> None:
    from concurrent.futures import ThreadPoolExecutor

    import llama_cpp

    from gputop_llm.engines.llamacpp import log

    def show(line: str) -> None:
        if match := _TENSOR_DONE.match(line):
            report(f"Quantizing to {quant}, once", int(match[1]), int(match[2]))

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
    with log.capture(show) as captured:
        # On a thread: the main one must stay free to remove the partial file if we are told to stop.
        job = ThreadPoolExecutor(1).submit(
            llama_cpp.llama_model_quantize, os.fsencode(source), os.fsencode(target), ctypes.byref(options)
        )
        if job.result() != 0:
            raise Problem(
                f"llama.cpp could not make {quant}: {captured.cause}. Check the disk space in "
                f"{target.parent}."
            )
