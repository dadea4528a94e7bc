"""The registry of engines: what each one is called, what it runs and what it can do.

It is plain data, so that every layer may read it. What an engine does is in the plugin that its entry names.
"""

from msgspec import Struct


class EngineSpec(Struct, frozen=True):
    name: str
    """In `--engine`, results and recordings."""
    title: str
    plugin: str = ""
    """Its EnginePlugin class, as `module:Class`."""
    formats: tuple[str, ...] = ()
    """Of `GGUF`, `EXL2`, `GPTQ` and `F16`, which is a folder of unquantized safetensors."""
    usual_quant: str = "Q4_K_M"
    estimator: str = "llamacpp"
    """Whose constants and memory layout `fit` uses for it: a key of core.fit.speed_constants.CONSTANTS."""
    needs_gpu: bool = False
    repeatable: bool = True
    """False if its kernels add in no fixed order. A race then scores its reference against itself."""
    fills_gpus_in_turn: bool = False
    """Its automatic split fills each GPU before the next, so a bench must name its largest cache first."""
    overlaps_gpus: bool = False
    """On a long prompt, the GPUs of a layer split work at the same time."""
    stores_whole_windows: bool = False
    """A layer with a sliding window still gets a cache for the whole context."""
    fp32_sum_formats: tuple[str, ...] = ()
    """The formats whose matrix products add up in FP32."""
    in_process: bool = True
    """False for a program of the user's. It runs nothing but the model, so a GPU's roofs stay nominal."""
    speculates: bool = False
    """It follows `Load.draft`, and gets a draft model as `Located.draft`."""


ENGINES: dict[str, EngineSpec] = {}
"""By name, the preferred engine first."""


def register(engine: EngineSpec) -> None:
    ENGINES[engine.name] = engine


def engine_spec(name: str) -> EngineSpec:
    """The entry of that name. A server's kind, or an engine of a later release, gets the defaults."""
    return ENGINES.get(name) or EngineSpec(name, name)


def engines_that_run(model_format: str) -> list[EngineSpec]:
    return [engine for engine in ENGINES.values() if model_format in engine.formats]


def asked_or_all(name: str | None) -> list[EngineSpec]:
    """The engines that `--engine` leaves to choose from."""
    return [ENGINES[name]] if name else list(ENGINES.values())


register(
    EngineSpec(
        "exllamav2",
        "ExLlamaV2",
        "gputop_llm.engines.exllamav2.plugin:ExLlamaPlugin",
        formats=("EXL2", "GPTQ", "F16"),
        usual_quant="4.0bpw",
        estimator="exllamav2",
        needs_gpu=True,
        speculates=True,
        repeatable=False,
        fills_gpus_in_turn=True,
        fp32_sum_formats=("F16",),
    )
)
register(
    EngineSpec(
        "llamacpp",
        "llama.cpp",
        "gputop_llm.engines.llamacpp.plugin:LlamaPlugin",
        formats=("GGUF", "F16"),
        overlaps_gpus=True,
        speculates=True,
        stores_whole_windows=True,
    )
)
register(
    EngineSpec(
        "llama-server",
        "llama-server",
        "gputop_llm.engines.llama_server.plugin:LlamaServerPlugin",
        formats=("GGUF", "F16"),
        in_process=False,
        speculates=True,
    )
)
