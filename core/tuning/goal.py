"""The job that settings are tuned for, and the words in which a search reports."""

from typing import Literal

from msgspec import Struct

from gputop_llm.core.sweep import Count

DEFAULT_BUDGET_S = 90.0
THROUGHPUT_STREAMS = 4

Aim = Literal["decode", "prefill", "throughput"]
PhaseName = Literal["decode", "prefill"]
Knob = Literal[
    "offload", "split", "threads", "prefill_threads", "flash_attn", "chunk", "kv", "quant", "draft"
]
Outcome = Literal["won", "tied", "slower", "failed", "too_slow", "damaged", "unscored", "no_time"]
SkipReason = Literal[
    "no_gpu", "all_on_gpu", "one_device", "one_core", "at_roof", "small_cache", "one_pass", "not_this_job",
    "no_max_kl", "no_logits", "no_source", "nothing_smaller", "no_time", "no_flash",
]  # fmt: skip


class Goal(Struct, frozen=True):
    aim: Aim = "decode"
    budget_s: float = DEFAULT_BUDGET_S
    depth: Count = 0
    batch: Count = 1
    prompt_tokens: Count | None = None
    """Like `gen_tokens`, None to size it by the model's speed."""
    gen_tokens: Count | None = None
    max_kl: float | None = None
    own_prompt: bool = False

    @property
    def phase(self) -> PhaseName:
        """The phase whose rate is to be raised."""
        return "prefill" if self.aim == "prefill" else "decode"
