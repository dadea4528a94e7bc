"""The EXL2 folder for a model that is still to be quantized, made once."""

from gputop_llm.models.conversion.derived import make_once
from gputop_llm.models.conversion.exl2_writer import Exl2Conversion
from gputop_llm.models.derived_names import rounded_path
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.locate import Located
from gputop_llm.models.storage import Report


def as_exl2(name: str, folder: ModelFolder, bits: int, report: Report) -> Located:
    conversion = Exl2Conversion(folder, bits)
    target = rounded_path(name, folder.source_files, bits)
    if not target.exists():
        make_once(target, conversion.output_bytes, lambda path: conversion.write(path, report), report)
    return Located(name, target, ModelFolder(target), None)
