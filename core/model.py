"""A loaded model: what it is and where it runs."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gputop_llm.core.shape import ModelShape
from gputop_llm.core.speculation import Drafter
from gputop_llm.core.units import decimal

CPU = "cpu"
ELSEWHERE = "elsewhere"
"""The device of a server that is not known to run on ours. No local reading or roof applies to it."""
# ExLlamaV2 expands a quantized cache to FP16 at every step: two bytes written and two read, per element.
EXLLAMA_EXPANSION_BYTES = 4

EngineName = str
"""The name of an engine in the registry."""
ServerKind = str
"""The name of a server's dialect."""


class _Titles(dict[str, str]):
    def __missing__(self, name: str) -> str:
        return name


# For recordings that hold no title. An engine or a dialect that is not here sets `ModelInfo.engine_title`.
ENGINE_TITLES = _Titles({
    "exllamav2": "ExLlamaV2", "llamacpp": "llama.cpp", "llama-server": "llama-server", "ollama": "Ollama",
    "vllm": "vLLM", "sglang": "SGLang", "tabbyapi": "TabbyAPI", "openai": "OpenAI-compatible server",
})  # fmt: skip


def accumulates_in_fp32(engine: str, model_format: str) -> bool:
    """Whether its matrix products add up in FP32, as torch's do. GeForce cards do that at half their rate."""
    return engine in ("vllm", "sglang") or (engine == "exllamav2" and model_format == "F16")


class Rates(Struct, frozen=True):
    """Bytes and FLOPs per second."""

    bandwidth: float | None = None
    compute: float | None = None

    @property
    def summary(self) -> str:
        return f"{decimal(self.bandwidth, 'B/s')}, {decimal(self.compute, 'FLOP/s')}"


class RoofConditions(Struct, frozen=True, omit_defaults=True):
    """How a device's roofs were measured."""

    setup: str
    """The device and the settings that they hold for, under which they are cached."""
    usual: Rates = Rates()
    """The median repeat; a roof is the best one."""
    other_cores: float | None = None
    """How many cores other work kept busy."""
    disturbed: bool = False
    date: str | None = None


class StepProbe(Struct, frozen=True):
    """The least seconds of a pass over one, two and four tokens, from an empty cache."""

    one_s: Annotated[float, Meta(ge=1e-9, le=1e9)]
    two_s: Annotated[float, Meta(ge=1e-9, le=1e9)]
    four_s: Annotated[float, Meta(ge=1e-9, le=1e9)] | None = None
    four_bit_s: Annotated[float, Meta(ge=1e-9, le=1e9)] | None = None
    """What one token's pass would take with 4-bit weights, by timing those kernels."""
    arithmetic_s: Annotated[float, Meta(ge=1e-9, le=1e9)] | None = None
    """What its matrix products would take with no wait for memory, by timing their kernel in the cache."""


class Roofs(Struct, frozen=True):
    """A device's two limits. The user's figure beats a measured one, which beats the nominal one."""

    nominal: Rates = Rates()
    measured: Rates = Rates()
    given: Rates = Rates()
    note: str | None = None
    """Why the roofs were not measured, or why the measurement may be low."""
    conditions: RoofConditions | None = None

    def pick(self, roof: Literal["bandwidth", "compute"]) -> tuple[float | None, str | None]:
        """The figure in force and its source."""
        for source in ("given", "measured", "nominal"):
            value: float | None = getattr(getattr(self, source), roof)
            if value is not None and 0 < value < float("inf"):
                return value, source
        return None, None


class Placement(Struct, frozen=True):
    """The layers that one device holds. Under tensor parallelism each holds a share of every layer."""

    device: str
    """`cpu`, `elsewhere`, or a GPU's UUID."""
    name: str
    layers: tuple[int, ...]
    head: bool
    roofs: Roofs = Roofs()
    share: float = 1.0
    without_experts: tuple[int, ...] = ()
    """Those of its layers whose routed experts are in RAM."""
    only_experts: tuple[int, ...] = ()
    """Other devices' layers whose routed experts it holds."""


class Server(Struct, frozen=True):
    url: str
    pids: tuple[int, ...] = ()
    """Its processes on this machine."""
    why_elsewhere: str | None = None
    flags: tuple[tuple[str, str], ...] = ()
    """The settings that bear on speed, by the server's long names for them. Never a secret."""
    drafter: Drafter | None = None
    """Set if it is known to speculate."""
    offloaded: bool = False
    """It uses a GPU, and is known to keep part of the model off it."""
    gpu_share: float | None = None
    """The VRAM that such a server holds, over what the model needs."""
    physical_cores: int | None = None
    """Those that a server on this machine's CPU may use."""


class DraftModel(Struct, frozen=True):
    """The model that drafts for another. Its devices have the roofs of the main model's."""

    name: str
    format: str
    shape: ModelShape | None
    placements: tuple[Placement, ...]

    def __post_init__(self) -> None:
        layers = range(len(self.shape.layers)) if self.shape else None
        if layers is not None and any(n not in layers for place in self.placements for n in place.layers):
            raise ValueError("a device holds a layer that the draft model lacks")


class ModelInfo(Struct, frozen=True):
    name: str
    format: str
    engine: str
    """The name of an engine or of a server's dialect; in a recording, perhaps one that is unknown here."""
    engine_version: str
    attention: str
    """The attention path in use, such as `paged`."""
    context: int
    """Zero if a server does not say; show `known_context`."""
    shape: ModelShape | None
    placements: tuple[Placement, ...]
    tensor_parallel: bool = False
    threads: int | None = None
    kv_element_bytes: float = 2
    kv_traffic_bytes: float = 2
    """Bytes moved per cached element in a step; more than is stored if the engine expands its cache."""
    prefill_chunk: Annotated[int, Meta(ge=16)] = 512
    prefill_has_logits: bool = True
    engine_reason: str = ""
    driver: str | None = None
    server: Server | None = None
    rounding: str | None = None
    """`round-to-nearest` for an EXL2 model that was quantized here, with no calibration."""
    unused_gpu: str | None = None
    """Why the model is on the CPU although this machine has a GPU, and the fix."""
    engine_title: str | None = None
    """The engine's name as people write it. Show `title`."""
    fp32_sums: bool = False
    """The engine says that its matrix products add up in FP32."""
    cores: int | None = None
    """The logical CPUs that a local worker may use."""
    probe: StepProbe | None = None
    draft: DraftModel | None = None
    prefill_threads: int | None = None
    """Set only if they differ from `threads`."""
    file: str | None = None
    """The GGUF file that was loaded."""

    def __post_init__(self) -> None:
        layers = range(len(self.shape.layers)) if self.shape else None
        held = (n for place in self.placements for n in (*place.layers, *place.only_experts))
        if layers is not None and any(n not in layers for n in held):
            raise ValueError("a device holds a layer that the model lacks")

    @property
    def title(self) -> str:
        """The engine's title, or else its name."""
        return self.engine_title or ENGINE_TITLES[self.engine]

    @property
    def gpus(self) -> tuple[str, ...]:
        return tuple(place.device for place in self.placements if place.device not in (CPU, ELSEWHERE))

    @property
    def elsewhere(self) -> bool:
        return any(place.device == ELSEWHERE for place in self.placements)

    @property
    def known_context(self) -> int | None:
        return self.context or None

    @property
    def server_pids(self) -> tuple[int, ...]:
        return self.server.pids if self.server else ()

    @property
    def device_names(self) -> str:
        return " + ".join(place.name for place in self.placements)

    @property
    def kv_bytes_per_token(self) -> int | None:
        return round(self.shape.kv_elements_per_token * self.kv_element_bytes) if self.shape else None

    @property
    def precision(self) -> str:
        """`Q4_0 5.35 bpw`: the format's name beside the bits it really spends."""
        bits = self.shape.bits_per_weight if self.shape else None
        text = (self.format or "unknown format") if bits is None else f"{self.format} {bits:.3g} bpw"
        return f"{text}, {self.rounding}" if self.rounding else text
