"""What a worker can be asked to do."""

from typing import Literal

from msgspec import Struct

from gputop_llm.core.model import Rates
from gputop_llm.core.sweep import Cell

SUGGESTED = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_CONTEXT = 4096
DEFAULT_MAX_TOKENS = 512
KvPrecision = Literal["f16", "q8", "q4"]
FlashAttention = Literal["auto", "on", "off"]


KV_ELEMENT_BYTES: dict[KvPrecision, float] = {"f16": 2, "q8": 34 / 32, "q4": 18 / 32}
KEY_VARIABLE = "GPUTOP_LLM_API_KEY"
CONVERTER_VARIABLE = "GPUTOP_LLM_CONVERTER"


class ServerOptions(Struct, frozen=True, omit_defaults=True):
    """For a model that is an address. Recordings hold this, so the key travels in the environment instead."""

    model: str | None = None
    shape: str | None = None
    pid: int | None = None
    ca_file: str | None = None
    timeout_s: float = 300
    watch: Literal["once", "continuously", "patiently"] | None = None
    """Poll its counters. Continuously, or by its older name, also waits for a server that is not up yet."""
    auth_file: str | None = None
    """The name of a file of passwords and headers, which the worker reads itself."""


class Load(Struct, frozen=True, tag=True):
    model: str
    engine: str | None = None
    context: int | None = None
    threads: int | None = None
    gpu_split: tuple[float, ...] | None = None
    """GiB per GPU; None lets the engine decide."""
    tensor_parallel: bool = False
    gpu_layers: int | None = None
    kv: KvPrecision = "f16"
    roofs: Rates = Rates()
    measure: Literal["auto", "always", "never", "cached"] = "auto"
    """`cached` takes the stored roofs and probe however old they are, and never waits for new ones."""
    server: ServerOptions = ServerOptions()
    check_room: bool = False
    """Refuse a model that the estimator says will not fit."""
    room_for: Cell | None = None
    """A bench's largest cell: an automatic split over several GPUs leaves room for its cache."""
    install: bool = False
    """The user asked, with --install, for a missing engine to be installed into this environment."""
    fallback: str | None = None
    """For a default model: what to load instead if the hub or its engine cannot provide it."""
    converter: str | None = None
    """llama.cpp's convert_hf_to_gguf.py, or its folder; None looks on PATH."""
    check_only: bool = False
    """Load nothing and download no weights: answer with Checked, or fail as the load would."""
    prefill_threads: int | None = None
    """For passes over several tokens; None is as many as `threads`."""
    chunk: int | None = None
    """The most tokens in one pass; None is the engine's usual number."""
    flash_attn: FlashAttention = "auto"
    cpu_moe: int = 0
    """The routed experts of this many layers, from the first, stay in RAM."""
    draft: str | None = None
    """Speculate: `ngram`, or a smaller model with the same vocabulary."""
    draft_tokens: int | None = None
    """The tokens in a draft; None chooses for each pass, from measured times."""
    freed_ram: int = 0
    """For a check: the bytes that the loaded model will give back first."""
    freed_vram: int = 0


class Sampling(Struct, frozen=True):
    temperature: float = 0.7
    """Zero is greedy."""
    top_k: int = 40
    top_p: float = 0.9
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    seed: int | None = None


class Settings(Struct, frozen=True):
    max_tokens: int = DEFAULT_MAX_TOKENS
    sampling: Sampling = Sampling()
    ignore_eos: bool = False
    raw: bool = False
    system: str | None = None


class Turn(Struct, frozen=True):
    prompt: str
    answer: str = ""
    reasoning: str = ""
    """What a server marked as thinking. It is shown apart, and not sent back."""
    accepted: tuple[tuple[int, int], ...] = ()
    """The ranges of the answer's characters that came from drafts."""


class Generate(Struct, frozen=True, tag=True):
    prompt: str
    settings: Settings = Settings()
    earlier: tuple[Turn, ...] = ()
    reuse_cache: bool = False
    """False for a run whose prefill is to be timed in full."""


class CountPrompt(Struct, frozen=True, tag=True):
    """Count the tokens that a request would start from. The answer repeats `number`."""

    number: int
    request: Generate


class Probe(Struct, frozen=True, tag=True):
    pass


class TimeParts(Struct, frozen=True, tag=True):
    """Time a decode step part by part, at `context` tokens of the last run."""

    context: int
    sampling: Sampling = Sampling()


class Score(Struct, frozen=True, tag=True):
    """Predict a text. The reference writes its logits to `file`; a lane is compared with them."""

    text: str
    file: str
    is_reference: bool


class Compare(Struct, frozen=True, tag=True):
    """The same, token by token, for the answer that the reference has just given."""

    file: str
    is_reference: bool


class Measure(Struct, frozen=True, tag=True):
    """One cell of a bench. Its cache replaces the conversation's, so no Generate may follow."""

    cell: Cell
    repeats: int


class TakeTurn(Struct, frozen=True, tag=True):
    """Time a job once for `tune`: one stream on real text, or several as in a bench."""

    cell: Cell
    seed: int = 0
    prompt: str | None = None
    """In place of the built-in text."""
    retune: Load | None = None
    """Settings to put in force first. Only for an engine that has `retune`."""


class Cancel(Struct, frozen=True, tag=True):
    pass


Command = Load | Generate | CountPrompt | Probe | TimeParts | Score | Compare | Measure | TakeTurn | Cancel
