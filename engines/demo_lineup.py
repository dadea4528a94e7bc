"""What the demo races on this machine: a model, three quantizations of it, and what they still need."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from gputop_llm.core.commands import SUGGESTED
from gputop_llm.core.engines import ENGINES
from gputop_llm.core.errors import BadInput
from gputop_llm.engines.free_memory import free_vram
from gputop_llm.engines.llamacpp.plugin import built_for_cuda, has_llama
from gputop_llm.engines.setup.machine import read_cards, read_machine
from gputop_llm.models import hub
from gputop_llm.models.derived_names import sources_digest
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.formats.gguf_header import read_gguf, split_files
from gputop_llm.models.formats.gguf_shape import gguf_format
from gputop_llm.models.hub_headers import read_hub_headers
from gputop_llm.models.locate import locate_local
from gputop_llm.models.spec import (
    EXL2_FAMILIES,
    HubSpec,
    exl2_bits,
    exl2_name,
    match_gguf,
    model_ggufs,
    names_a_server,
    parse_spec,
)

# With the free VRAM that the largest lane takes. A small model leaves a GPU waiting on its host, and fewer
# bytes would then gain nothing.
_EXL2_MODELS = (("turboderp/Llama-3.1-8B-Instruct-exl2", 12e9), ("turboderp/Llama-3.2-3B-Instruct-exl2", 6e9))
_CUDA_GGUF_MODELS = (("HuggingFaceTB/SmolLM2-1.7B-Instruct", 6e9),)
_UNQUANTIZED = ("F16", "BF16", "F32")
# Of the files of a repository, the first three kinds that it has.
_GGUF_KINDS = (("F16", "BF16"), ("Q8_0", "Q6_K"), ("Q4_0", "Q4_K_M"), ("Q2_K", "Q3_K_M", "Q3_K_S"))
_USABLE_MEMORY = 0.85


class Venue(NamedTuple):
    """The engine that the demo will use, and the room that it has."""

    runs_exl2: bool
    on_gpu: bool
    free_bytes: float
    is_installed: bool


class Lineup(NamedTuple):
    model: str
    quants: tuple[str, ...]


def find_venue(engine: str | None, may_install: bool) -> Venue:
    """ExLlamaV2 where it is installed, or can be while nothing else is; otherwise llama.cpp."""
    gpus = read_cards().gpus
    vram = max(free_vram(gpus), default=0)
    has_server = engine != "llamacpp" and shutil.which("llama-server") is not None
    has_gguf_engine = has_server or (engine != "llama-server" and has_llama())
    asked_for_exl2 = engine is not None and "EXL2" in ENGINES[engine].formats
    if asked_for_exl2 or (gpus and engine is None):
        from gputop_llm.engines.exllamav2 import environment, routes

        is_installed = environment.package_obstacle() is None
        is_wanted = may_install or not has_gguf_engine
        if asked_for_exl2 or is_installed or (is_wanted and routes.routes(read_machine())):
            return Venue(True, True, vram or float("inf"), is_installed)
    on_gpu = bool(vram) and built_for_cuda()
    return Venue(False, on_gpu, vram if on_gpu else psutil.virtual_memory().available, has_gguf_engine)


def demo_model(venue: Venue) -> str:
    if not venue.on_gpu or venue.free_bytes == float("inf"):
        return SUGGESTED
    models = _EXL2_MODELS if venue.runs_exl2 else _CUDA_GGUF_MODELS
    return next((model for model, needed in models if venue.free_bytes >= needed), SUGGESTED)


def choose_lineup(model: str, venue: Venue) -> Lineup:
    """The widest quantization first. It may ask the hub, and downloads no weights."""
    spec = None if names_a_server(model) else parse_spec(model)
    if spec is None or spec.quant:
        raise BadInput("The demo chooses the quantizations: give a model with no :QUANT, or use `race`.")
    if not isinstance(spec, HubSpec):
        return Lineup(model, _of_local(model, spec.path, venue))
    path = hub.cached(spec)
    if path and (path.is_dir() or spec.file):
        return Lineup(model, _of_local(model, path, venue))
    with hub.explained(spec):
        return _of_hub(model, spec, venue)


def _already(model: str, present: str) -> BadInput:
    return BadInput(
        f"{model} is already {present}, and the demo needs three quantizations. Give the unquantized model, "
        "or a repository that has three."
    )


def _to_be_made(widest: str, size: int, folder: ModelFolder | None, venue: Venue) -> tuple[str, ...]:
    fits = size <= _USABLE_MEMORY * venue.free_bytes
    if folder and venue.runs_exl2 and folder.architecture in EXL2_FAMILIES:
        return (widest, "8.0bpw", "4.0bpw") if fits else ("8.0bpw", "4.0bpw", "3.0bpw")
    return (widest, "Q8_0", "Q4_0") if fits else ("Q8_0", "Q4_0", "Q2_K")


def _ready_ggufs(sizes: dict[str, int], venue: Venue) -> tuple[str, ...]:
    """Three that exist and fit; or none."""

    def is_usable(quant: str) -> bool:
        files = match_gguf(list(sizes), quant)
        return len(files) == 1 and _total(sizes, files[0]) <= _USABLE_MEMORY * venue.free_bytes

    quants = tuple(filter(None, (next(filter(is_usable, kind), None) for kind in _GGUF_KINDS)))
    return quants[:3] if len(quants) >= 3 else ()


def _total(sizes: dict[str, int], first_part: str) -> int:
    return sum(sizes.get(part.as_posix(), 0) for part in split_files(Path(first_part)))


def _unquantized_gguf(model: str, names: list[str]) -> tuple[str, str]:
    """Its type and its file."""
    for quant in _UNQUANTIZED[:2]:
        if files := match_gguf(names, quant):
            return quant, files[0]
    raise _already(model, "quantized")


def _of_local(model: str, path: Path, venue: Venue) -> tuple[str, ...]:
    if path.is_dir() and not any(path.glob("*.safetensors")):
        sizes = {file.name: file.stat().st_size for file in path.glob("*.gguf")}
        if ready := _ready_ggufs(sizes, venue):
            return ready
        if sizes:
            widest, file = _unquantized_gguf(model, list(sizes))
            return _to_be_made(widest, _total(sizes, file), None, venue)
    folder = ModelFolder(path) if path.is_dir() else None
    present = folder.format if folder else gguf_format(read_gguf(path))
    if present not in _UNQUANTIZED:
        raise _already(model, present)
    size = sum(file.stat().st_size for file in (folder.weight_files if folder else split_files(path)))
    return _to_be_made(present, size, folder, venue)


def _of_hub(model: str, spec: HubSpec, venue: Venue) -> Lineup:
    sizes = hub.repo_files(spec)
    ggufs = [spec.file] if spec.file else model_ggufs(list(sizes))
    if weights := [size for name, size in sizes.items() if name.endswith(".safetensors") and not spec.file]:
        folder = read_hub_headers(spec)
        assert isinstance(folder, ModelFolder)
        if folder.declared_format is None:
            return Lineup(model, _to_be_made("F16", sum(weights), folder, venue))
    elif ggufs:
        if not spec.file and (ready := _ready_ggufs(sizes, venue)):
            return Lineup(model, ready)
        widest, file = _unquantized_gguf(model, ggufs)
        # By its address, so that what is made from it is later found with no network.
        address = f"hf.co/{spec.repo}/blob/{spec.revision or 'main'}/{file}"
        return Lineup(address, _to_be_made(widest, _total(sizes, file), None, venue))
    widths = set(filter(None, map(exl2_bits, hub.branches_of(spec.repo))))
    if len(widths) < 3:
        raise BadInput(f"{spec.title} has no unquantized model, nor three EXL2 branches. Give another model.")
    return Lineup(spec.repo, _nearest_widths(widths))


def _nearest_widths(widths: set[float]) -> tuple[str, ...]:
    chosen: list[float] = []
    for wanted in (8, 4, 3):
        chosen.append(min((abs(bits - wanted), bits) for bits in widths - set(chosen))[1])
    return tuple(map(exl2_name, sorted(chosen, reverse=True)))


def download_bytes(models: Sequence[str]) -> int | None:
    """What the hub cache lacks of these models; None if it lacks something of unknown size."""
    missing: dict[tuple[str, str], int] = {}
    for spec in (hub.with_exl2_branch(parse_spec(model)) for model in models):
        if isinstance(spec, HubSpec) and not hub.cached(spec):
            with hub.explained(spec):
                missing |= {(spec.title, name): size for name, size in hub.missing_files(spec).items()}
    return (sum(missing.values()) or None) if missing else 0


def fingerprint(models: Sequence[str]) -> str | None:
    """Changes with the files that the models are made from; None if any is not on this machine."""
    files: list[Path] = []
    try:
        for spec in (hub.with_exl2_branch(parse_spec(model)) for model in models):
            path = hub.cached(spec) if isinstance(spec, HubSpec) else locate_local(spec).path
            if path is None:
                return None
            files += ModelFolder(path).source_files if path.is_dir() else split_files(path)
        return sources_digest(files)
    except (BadInput, OSError):
        return None
