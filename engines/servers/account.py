"""What a server says of one reply: its counts, its timings and its drafts."""

from typing import Any

from gputop_llm.sensors.http import part

_MOST_COUNT = 2**24


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value <= _MOST_COUNT else None


def _positive(value: object, scale: float = 1) -> float | None:
    """TabbyAPI writes "Indeterminate" for a rate."""
    return value * scale if isinstance(value, int | float) and 0 < value < 1e15 else None


class Account:
    """Each figure is None until the server gives it."""

    def __init__(self) -> None:
        self.prompt_tokens: int | None = None
        self.cached: int | None = None
        self.generated: int | None = None
        self.reasoning: int | None = None
        self.prefill_s: float | None = None
        self.prefill_tok_s: float | None = None
        self.decode_s: float | None = None
        self.decode_tok_s: float | None = None
        self.ttft_s: float | None = None
        self.drafted: int | None = None
        self.accepted: int | None = None
        self.verified: int | None = None
        """The passes that verified a draft."""
        self.tells_drafts = False
        """It would have counted any draft, so silence means that there was none."""

    def read_usage(self, usage: dict[str, Any]) -> None:
        self.generated = _count(usage.get("completion_tokens")) or self.generated
        self.prompt_tokens = _count(usage.get("prompt_tokens")) or self.prompt_tokens
        cached = _count(part(usage, "prompt_tokens_details", "cached_tokens"))
        self.cached = self.cached if cached is None else cached
        self.prefill_s = _positive(usage.get("prompt_time"))
        self.prefill_tok_s = _positive(usage.get("prompt_tokens_per_sec"))
        self.decode_tok_s = _positive(usage.get("completion_tokens_per_sec"))
        details = usage.get("completion_tokens_details")
        if isinstance(details, dict):
            self.reasoning = _count(details.get("reasoning_tokens"))
            accepted = _count(details.get("accepted_prediction_tokens")) or 0
            rejected = _count(details.get("rejected_prediction_tokens")) or 0
            self._read_drafts(accepted + rejected, accepted)

    def read_timings(self, timings: dict[str, Any]) -> None:
        """llama-server's."""
        self.generated = _count(timings.get("predicted_n")) or self.generated
        fresh, cached = _count(timings.get("prompt_n")), _count(timings.get("cache_n"))
        if fresh is not None and cached is not None:
            self.prompt_tokens, self.cached = _count(fresh + cached), cached
        self.prefill_s = _positive(timings.get("prompt_ms"), 1e-3)
        self.prefill_tok_s = _positive(timings.get("prompt_per_second"))
        self._timed_decode(_positive(timings.get("predicted_ms"), 1e-3))
        self._read_drafts(timings.get("draft_n"), timings.get("draft_n_accepted"))
        self.tells_drafts = True

    def read_metrics(self, metrics: dict[str, Any]) -> None:
        """vLLM's. Its time to first token starts when the request leaves the queue."""
        gap = _positive(metrics.get("mean_itl_ms"), 1e-3)
        self.decode_tok_s = 1 / gap if gap else self.decode_tok_s
        self.prefill_s = _positive(metrics.get("time_to_first_token_ms"), 1e-3)
        if self.prefill_s:
            self.ttft_s = self.prefill_s + (_positive(metrics.get("queue_time_ms"), 1e-3) or 0)
        drafts = metrics.get("speculative_decoding")
        self._read_drafts(part(drafts, "num_draft_tokens"), part(drafts, "num_accepted_draft_tokens"))
        self.verified = _count(part(drafts, "num_spec_steps")) or None

    def read_sglang_drafts(self, drafts: object) -> None:
        self._read_drafts(part(drafts, "spec_num_proposed_drafts"), part(drafts, "spec_num_correct_drafts"))
        self.verified = _count(part(drafts, "spec_verify_ct")) or None

    def read_ollama(self, last: dict[str, Any]) -> None:
        """Zeros are left out, and times are in nanoseconds."""
        self.generated = _count(last.get("eval_count"))
        self.prompt_tokens = _count(last.get("prompt_eval_count"))
        self.prefill_s = _positive(last.get("prompt_eval_duration"), 1e-9)
        self._timed_decode(_positive(last.get("eval_duration"), 1e-9))

    def _read_drafts(self, drafted: object, accepted: object) -> None:
        if _count(drafted) or _count(accepted):
            self.drafted, self.accepted = _count(drafted), _count(accepted)

    def _timed_decode(self, seconds: float | None) -> None:
        """These clocks start at the first token, so n tokens are n - 1 steps, though some builds divide n."""
        steps = (self.generated or 0) - 1
        self.decode_s, self.decode_tok_s = seconds, steps / seconds if seconds and steps > 0 else None
