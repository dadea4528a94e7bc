"""What any MODEL amounts to, from its headers alone: nothing is loaded, and no weight is downloaded."""

from pathlib import Path
from typing import NamedTuple

from gputop_llm.core.errors import BadInput
from gputop_llm.core.shape import ModelShape
from gputop_llm.models.folder import ModelFolder
from gputop_llm.models.folder_shape import folder_shape
from gputop_llm.models.gguf_header import GgufHeader, read_gguf
from gputop_llm.models.gguf_shape import gguf_format, gguf_shape
from gputop_llm.models.spec import HubSpec, LocalSpec, parse_spec


class Outline(NamedTuple):
    name: str
    format: str
    shape: ModelShape


def outline_of(name: str, headers: GgufHeader | ModelFolder) -> Outline:
    if isinstance(headers, GgufHeader):
        format_, shape = gguf_format(headers), gguf_shape(headers)
    else:
        format_, shape = headers.stored_format, folder_shape(headers)
    if shape is None:
        raise BadInput(
            f"The header of {name} does not give its layers and heads. Use another file of the model."
        )
    return Outline(name, format_, shape)


def local_outline(path: Path, quant: str | None = None) -> Outline:
    from gputop_llm.models.locate import locate_local

    model = locate_local(LocalSpec(path, quant))
    return outline_of(model.name, model.folder or read_gguf(model.path))


def cached_outline(spec: HubSpec) -> Outline | None:
    from gputop_llm.models.hub import cached

    path = cached(spec)
    return local_outline(path)._replace(name=spec.title.partition("/")[2]) if path else None


def read_outline(model: str) -> Outline:
    spec = parse_spec(model)
    if isinstance(spec, LocalSpec):
        return local_outline(*spec)
    from gputop_llm.models.hub import with_exl2_branch
    from gputop_llm.models.hub_headers import read_hub_headers

    branch = with_exl2_branch(spec)
    assert isinstance(branch, HubSpec)
    return cached_outline(branch) or outline_of(branch.title.partition("/")[2], read_hub_headers(branch))
