"""What is known of a prompt before it is sent."""

import math
from typing import NamedTuple

_BYTES_PER_TOKEN = 4


class PromptCount(NamedTuple):
    tokens: int | None = None
    """With the template, the system prompt and the conversation so far."""
    exact: bool = False
    """The model's own tokenizer counted them."""
    context: int | None = None
    files: tuple[str, ...] = ()
    """Those that `@path` pulls in."""
    not_files: tuple[str, ...] = ()
    """Words after an `@` that look like a file's name and are none. They are sent as typed."""
    problem: str | None = None
    """Why it cannot be sent."""

    @property
    def overflows(self) -> bool:
        return bool(self.context and self.tokens and self.tokens >= self.context)


def estimated_tokens(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / _BYTES_PER_TOKEN)
