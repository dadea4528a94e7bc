"""What the worker asks of an engine."""

import threading
from collections.abc import Iterator
from typing import Protocol

from gputop_llm.core.commands import DEFAULT_CONTEXT, Settings
from gputop_llm.core.errors import BadInput
from gputop_llm.core.events import Prefilled, Prefilling, RunEnded, Token
from gputop_llm.core.model import ModelInfo, Rates
from gputop_llm.models.chat import ChatTemplate

Step = Prefilling | Prefilled | Token | RunEnded
# How many recent tokens the repeat penalty looks at.
PENALTY_WINDOW = 64


class Engine(Protocol):
    """Creating one loads the model and warms it up."""

    info: ModelInfo
    """Its placements name a GPU by UUID or PCI address, and have no roofs yet."""
    template: ChatTemplate | None

    def encode(self, text: str, add_special: bool) -> list[int]:
        """With `add_special`, follow the tokenizer's own rule for a leading BOS."""

    def generate(
        self, prompt: list[int], settings: Settings, reuse_cache: bool, cancelled: threading.Event
    ) -> Iterator[Step]:
        """Ends with RunEnded. The prompt and `settings.max_tokens` are known to fit the context."""

    def time_step(self, tokens: int) -> float:
        """Seconds for one pass over that many tokens, from an empty cache."""

    def measure_gpu(self, device: str) -> Rates:
        """The roofs of the GPU of one of its placements."""


def choose_context(asked: int | None, trained: int | None) -> int:
    if asked and trained and asked > trained:
        raise BadInput(f"This model was trained for {trained:,} tokens. Use --context {trained} or less.")
    return asked or min(DEFAULT_CONTEXT, trained or DEFAULT_CONTEXT)


def filler_tokens(count: int, vocabulary: int) -> list[int]:
    """Varied tokens for passes whose output nobody reads; a mixture of experts routes them apart."""
    return [(7919 * (position + 1)) % vocabulary for position in range(count)]
