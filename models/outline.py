"""What any MODEL amounts to, from its headers alone: nothing is loaded, and no weight is downloaded."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.shape import ModelShape
from gputop_llm.models.built_in import DESIGNS, built_in_name, design_header
from gputop_llm.models.formats.gguf_header import GgufHeader, read_gguf
from gputop_llm.models.formats.gguf_shape import gguf_format, gguf_shape
from gputop_llm.models.formats.quantized_sizes import Resize, parse_quant
from gputop_llm.models.spec import HubSpec, LocalSpec, parse_spec

if TYPE_CHECKING:
    from gputop_llm.models.formats.folder import ModelFolder


class Outline(NamedTuple):
    name: str
    format: str
    shape: ModelShape
    headers: "GgufHeader | ModelFolder | None" = None

    def quantized(self, typed: str) -> "Outline":
        """The outline that the model would have in the format that the user typed."""
        quant, resize = parse_quant(typed)
        if quant == self.format:
            return self
        if self.headers is None:
            raise BadInput(
                f"Only the {self.format} sizes of {self.name} are known. Name its files or its hub id."
            )
        return outline_of(self.name, self.headers, resize)._replace(format=quant)


def outline_of(name: str, headers: "GgufHeader | ModelFolder", resize: Resize | None = None) -> Outline:
    if isinstance(headers, GgufHeader):
        format_, shape = gguf_format(headers), gguf_shape(headers, resize)
    else:
        from gputop_llm.models.formats.folder_shape import folder_shape

        format_, shape = headers.stored_format, folder_shape(headers, resize)
    if shape is None or not shape.multiplied.bytes or not shape.multiplied.matrix_parameters:
        raise BadInput(
            f"The header of {name} does not give its layers and heads. Use another file of the model."
        )
    return Outline(name, format_, shape, headers)


def local_outline(path: Path, quant: str | None = None) -> Outline:
    from gputop_llm.models.locate import locate_local

    model = locate_local(LocalSpec(path, quant))
    outline = outline_of(model.name, model.folder or read_gguf(model.path))
    return outline.quantized(model.quant) if model.quant else outline


def cached_outline(spec: HubSpec) -> Outline | None:
    from gputop_llm.models.hub import cached

    path = cached(spec)
    return local_outline(path, spec.quant)._replace(name=spec.title.partition("/")[2]) if path else None


def built_in_outline(model: str) -> Outline | None:
    typed, _, quant = model.partition(":")
    name = None if os.path.exists(typed) else built_in_name(typed)  # noqa: PTH110
    if name is None:
        return None
    outline = outline_of(name, design_header(DESIGNS[name]))
    return outline.quantized(quant) if quant else outline


def read_outline(model: str) -> Outline:
    if built_in := built_in_outline(model):
        return built_in
    try:
        spec = parse_spec(model)
    except BadInput:
        raise BadInput(
            f"No model at '{model}'. Give a folder, a .gguf file, a hub id, or one of: {', '.join(DESIGNS)}."
        ) from None
    if isinstance(spec, LocalSpec):
        outline = local_outline(spec.path, spec.quant)
        return outline._replace(name=spec.ollama_name or outline.name)
    from gputop_llm.models.hub import with_exl2_branch
    from gputop_llm.models.hub_headers import read_hub_headers

    branch = with_exl2_branch(spec)
    assert isinstance(branch, HubSpec)
    if known := cached_outline(branch):
        return known
    outline = outline_of(branch.title.partition("/")[2], read_hub_headers(branch))
    is_quantized = isinstance(outline.headers, GgufHeader) and outline.format not in ("F16", "BF16", "F32")
    return outline.quantized(branch.quant) if branch.quant and not is_quantized else outline


def outline_if_readable(model: str) -> Outline | None:
    """For checks that leave an unreadable model for the load itself to explain."""
    try:
        return read_outline(model)
    except (Problem, OSError):
        return None
