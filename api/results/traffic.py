"""The result of `traffic`. docs/servers.md defines each figure."""

from gputop_llm.results.base import Record
from gputop_llm.results.gpus import GpusResult
from gputop_llm.results.model import Model


class ServerAdvice(Record):
    cause: str
    evidence: str
    flag: str
    """In the server's own spelling."""
    value: str | None
    """The flag's present value, if that is known."""
    text: str


class ServerTraffic(Record):
    url: str
    local: bool
    model: Model
    decode_tok_s: float | None
    prefill_tok_s: float | None
    running: int | None
    waiting: int | None
    kv_fraction: float | None
    ttft_s: float | None
    itl_s: float | None
    batch: float | None
    context: float | None
    context_estimated: bool
    speculating: bool
    tokens_per_pass: float | None
    estimated: bool
    bound: str
    ceiling_fraction: float | None
    advice: list[ServerAdvice]
    missing: str | None
    """What the server does not expose, and the flag that would."""


class TrafficResult(GpusResult):
    server: ServerTraffic
