"""From a MODEL name to files on this machine."""

from pathlib import Path
from typing import NamedTuple

from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.formats.gguf_header import SPLIT_SUFFIX, split_files
from gputop_llm.models.hub import Vet, fetch
from gputop_llm.models.spec import HubSpec, LocalSpec, choose_gguf, match_gguf, model_ggufs
from gputop_llm.models.storage import Report


class Located(NamedTuple):
    name: str
    path: Path
    folder: ModelFolder | None
    """None for a GGUF file."""
    quant: str | None
    """A GGUF quantization still to be made from it."""
    draft: "Located | None" = None
    """The model that drafts for it."""


def locate(spec: LocalSpec | HubSpec, report: Report, vet: Vet) -> Located:
    if isinstance(spec, HubSpec):
        path, name = fetch(spec, report, vet), spec.title.partition("/")[2]
        if path.is_dir():
            return Located(name, path, ModelFolder(path), spec.quant)
        return Located(name, path, None, _still_to_make(path, spec.quant))

    return locate_local(spec)


def locate_local(spec: LocalSpec) -> Located:
    path, quant, ollama_name = spec
    if ollama_name:
        return Located(ollama_name, path, None, quant)
    if path.suffix == ".safetensors" or path.name == "config.json":
        path = path.parent
    if path.is_dir():
        names = [file.name for file in path.iterdir()]
        has_weights = any(name.endswith(".safetensors") for name in names)
        if not model_ggufs(names) or (has_weights and not (quant and match_gguf(names, quant))):
            return Located(_folder_name(path), path, ModelFolder(path), quant)
        path /= choose_gguf(names, quant, str(path))
        quant = _still_to_make(path, quant)
    return Located(SPLIT_SUFFIX.sub("", path.name).removesuffix(".gguf"), split_files(path)[0], None, quant)


def _still_to_make(file: Path, quant: str | None) -> str | None:
    return None if quant is None or match_gguf([file.name], quant) else quant


def _folder_name(path: Path) -> str:
    path = path.resolve()
    in_hub_cache = path.parent.name == "snapshots"
    return path.parent.parent.name.rpartition("--")[2] if in_hub_cache else path.name
