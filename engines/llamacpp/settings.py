"""What the loading flags mean to llama.cpp, in this process or as llama-server."""

from collections.abc import Iterable

from msgspec.structs import replace

from gputop_llm.core.commands import KV_ELEMENT_BYTES, Load
from gputop_llm.core.errors import BadInput
from gputop_llm.core.model import CPU, ELSEWHERE, ModelInfo, Placement
from gputop_llm.core.tuning.llama_flags import USUAL_CHUNK
from gputop_llm.sensors.host import cpu_name, default_threads

_ATTENTION = {"auto": "llama.cpp's choice", "on": "flash attention", "off": "no flash attention"}


def check_settings(load: Load, streams: int = 1) -> None:
    if load.flash_attn == "off" and load.kv != "f16":
        raise BadInput(f"llama.cpp's {load.kv} cache needs flash attention. Drop --flash-attn off, or --kv.")
    if load.chunk and load.chunk < streams:
        raise BadInput(f"A step of {streams} streams does not fit --chunk {load.chunk}. Raise that.")


def with_settings(info: ModelInfo, load: Load) -> ModelInfo:
    """The model's description under the settings of `load` that leave its weights where they are."""
    threads = load.threads or default_threads()
    return replace(
        info,
        threads=threads,
        prefill_threads=None if load.prefill_threads == threads else load.prefill_threads,
        prefill_chunk=load.chunk or USUAL_CHUNK,
        attention=_ATTENTION[load.flash_attn],
        kv_element_bytes=KV_ELEMENT_BYTES[load.kv],
        kv_traffic_bytes=KV_ELEMENT_BYTES[load.kv],
    )


def as_loaded(info: ModelInfo, load: Load, file: object) -> ModelInfo:
    """The description of a model that was just loaded from `file`, with every setting of `load` in it."""
    layers = info.shape.layers[: load.cpu_moe] if info.shape else ()
    in_ram = [number for number, layer in enumerate(layers) if layer.routed.bytes]
    return replace(
        with_settings(info, load), placements=_move_experts(info.placements, in_ram), file=str(file)
    )


def _move_experts(placements: tuple[Placement, ...], layers: Iterable[int]) -> tuple[Placement, ...]:
    wanted = set(layers)
    gpus = [
        replace(place, without_experts=tuple(layer for layer in place.layers if layer in wanted))
        for place in placements
        if place.device not in (CPU, ELSEWHERE)
    ]
    moved = tuple(sorted(layer for place in gpus for layer in place.without_experts))
    if not moved:
        return placements
    cpu = next((place for place in placements if place.device == CPU), Placement(CPU, cpu_name(), (), False))
    return (replace(cpu, only_experts=moved), *gpus)


def idle_cpu_moe(info: ModelInfo, load: Load) -> str | None:
    """Why --cpu-moe changed nothing, if it did not."""
    if not load.cpu_moe or info.shape is None or info.elsewhere:
        return None
    if any(place.only_experts for place in info.placements):
        return None
    if not any(layer.routed.bytes for layer in info.shape.layers):
        return "--cpu-moe changes nothing: this model has no routed experts."
    return "--cpu-moe changes nothing: those layers have no experts on a GPU."
