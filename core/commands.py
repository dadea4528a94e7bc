"""What a worker can be asked to do."""

from typing import Literal

from msgspec import Struct

from gputop_llm.core.model import EngineName, Rates
from gputop_llm.core.sweep import Cell

DEFAULT_CONTEXT = 4096
DEFAULT_MAX_TOKENS = 512
KvPrecision = Literal["f16", "q8", "q4"]


class Load(Struct, frozen=True, tag=True):
    model: str
    engine: EngineName | None = None
    context: int | None = None
    threads: int | None = None
    gpu_split: tuple[float, ...] | None = None
    """GiB per GPU; None lets the engine decide."""
    tensor_parallel: bool = False
    gpu_layers: int | None = None
    kv: KvPrecision = "f16"
    roofs: Rates = Rates()
    measure: Literal["auto", "always", "never"] = "auto"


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


class Generate(Struct, frozen=True, tag=True):
    prompt: str
    settings: Settings = Settings()
    earlier: tuple[Turn, ...] = ()
    reuse_cache: bool = False
    """False for a run whose prefill is to be timed in full."""


class Probe(Struct, frozen=True, tag=True):
    pass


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


class Cancel(Struct, frozen=True, tag=True):
    pass


Command = Load | Generate | Probe | Score | Compare | Measure | Cancel
