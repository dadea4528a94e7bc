"""What the worker asks of an engine."""

import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

from gputop_llm.core.commands import DEFAULT_CONTEXT, Settings
from gputop_llm.core.errors import BadInput
from gputop_llm.core.events import Prefilled, Prefilling, RunEnded, Speculated, Token
from gputop_llm.core.model import ModelInfo, Rates
from gputop_llm.models.templates.chat import ChatTemplate

Step = Prefilling | Prefilled | Token | Speculated | RunEnded
# How many recent tokens the repeat penalty looks at.
PENALTY_WINDOW = 64
# Rows of logits handled at once: 16 MB in FP32 for a vocabulary of 256k.
LOGIT_ROWS = 16


class Arrays(NamedTuple):
    """The array library of an engine's logits, and the way to and from numpy FP16."""

    module: Any
    to_half: Callable[[Any], Any]
    from_half: Callable[[Any, Any], Any]
    """Gives FP32 on the device of its second argument."""


class WeightKernels(NamedTuple):
    """Timers of a matrix times a vector, in seconds per weight, from an engine's `weight_kernels`."""

    cached: Callable[[], float]
    """The model's own kernel, over weights that are in the CPU's cache."""
    from_memory: tuple[Callable[[], float], ...]
    """That kernel, the 4-bit one and the one for a 4-bit model's head; or none of them."""


class PastStep(NamedTuple):
    """A step of a batch that is reported late, with the `time.monotonic()` of its end."""

    t: float


class Batch(Protocol):
    """Streams that advance together, each with its own cache."""

    warm_up_steps: int

    def prepare(self, contexts: list[list[int]]) -> None:
        """Leave each stream's cache holding just these tokens. They are of one length, which may be zero."""

    def run(self, prompts: list[list[int]], tokens: int) -> Iterator[PastStep | None]:
        """Greedy, past any stop token. Yields each time that every stream has one more token."""


class BasicEngine(Protocol):
    """The least that an engine must do. Creating one loads the model and warms it up."""

    info: ModelInfo
    """Its placements name a GPU by UUID or PCI address, and have no roofs yet."""
    template: ChatTemplate | None
    vocabulary: int

    def encode(self, text: str, add_special: bool) -> list[int]:
        """With `add_special`, follow the tokenizer's own rule for a leading BOS."""

    def generate(
        self, prompt: list[int], settings: Settings, reuse_cache: bool, cancelled: threading.Event
    ) -> Iterator[Step]:
        """Ends with RunEnded. The prompt and `settings.max_tokens` are known to fit the context."""

    def time_step(self, tokens: int) -> float:
        """Seconds for one pass over that many tokens, from an empty cache."""

    def open_batch(self, streams: int, length: int) -> Batch:
        """Frees the engine's own cache, or the last batch's, so that the memory in use is this batch's."""

    def measure_gpu(self, device: str) -> Rates:
        """The roofs of the GPU of one of its placements."""


@runtime_checkable
class Engine(BasicEngine, Protocol):
    """An engine that also gives its logits, from which a race scores quality."""

    arrays: Arrays
    last_run: tuple[list[int], list[int]]
    """The tokens of the last prompt and of its answer."""

    def decode(self, tokens: list[int]) -> str:
        """Special tokens are spelled out."""

    def predictions(self, tokens: list[int], first: int) -> Iterator[Any]:
        """The FP32 logits after each token from position `first` on, a few rows at a time."""


def model_pid(engine: BasicEngine) -> int:
    """The process that holds the model: this one, unless the engine has a `pid`."""
    return getattr(engine, "pid", os.getpid())


def peak_memory(engine: BasicEngine) -> dict[str, int]:
    """The engine's own peak of bytes on each GPU since the last call; empty if it keeps no count."""
    read = getattr(engine, "peak_memory_bytes", None)
    return dict(read()) if read else {}


def choose_context(asked: int | None, trained: int | None) -> int:
    if asked and trained and asked > trained:
        raise BadInput(f"This model was trained for {trained:,} tokens. Use --context {trained} or less.")
    return asked or min(DEFAULT_CONTEXT, trained or DEFAULT_CONTEXT)


def shared_prefix(first: list[int], second: list[int]) -> int:
    """How many tokens the two lists have in common at their start."""
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return position
    return min(len(first), len(second))


def filler_tokens(count: int, vocabulary: int) -> list[int]:
    """Varied tokens for passes whose output nobody reads; a mixture of experts routes them apart."""
    return [(7919 * (position + 1)) % vocabulary for position in range(count)]
