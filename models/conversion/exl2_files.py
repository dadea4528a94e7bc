"""The EXL2 folder for a model that is still to be quantized, made once."""

from gputop_llm.models.conversion.derived import derived_path, make_once
from gputop_llm.models.conversion.exl2_writer import RECIPE, Exl2Conversion
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.locate import Located
from gputop_llm.models.spec import exl2_name
from gputop_llm.models.storage import Report


def as_exl2(name: str, folder: ModelFolder, bits: int, report: Report) -> Located:
    conversion = Exl2Conversion(folder, bits)
    target = derived_path(name, folder.source_files, f"{exl2_name(bits)}-rtn{RECIPE}", ".exl2")
    if not target.exists():
        make_once(target, conversion.output_bytes, lambda path: conversion.write(path, report), report)
    return Located(name, target, ModelFolder(target), None)
