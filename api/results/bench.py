"""The results of `bench` and `compare`."""

from typing import Any

from gputop_llm.results.base import Record, Result
from gputop_llm.results.model import Model
from gputop_llm.results.traffic import ServerAdvice


class CellPhase(Record):
    tok_s: float | None
    tok_s_stdev: float | None
    tok_s_samples: list[float]
    tok_s_per_stream: float | None
    bound: str
    ceiling_fraction: float | None
    evidence: str | None
    tied_with: str | None
    memory_fraction: float | None
    compute_fraction: float | None
    power_w: float | None
    joules_per_token: float | None


class Percentiles(Record):
    median_s: float | None
    p95_s: float | None
    p99_s: float | None
    count: int


class Cell(Record):
    prompt_tokens: int
    gen_tokens: int
    depth: int
    batch: int
    rate: float | None
    repeats: int
    prefill: CellPhase
    decode: CellPhase
    ttft_s: float | None
    ttft: Percentiles
    time_per_token: Percentiles
    requests_per_s: float | None
    goodput_per_s: float | None
    server_decode_tok_s: float | None
    prefilled_tokens: float | None
    generated_tokens: float | None
    failed_requests: int
    estimated: bool
    peak_memory_bytes: int | None
    torch_peak_bytes: int | None
    settings: dict[str, Any]
    warnings: list[str]
    error: str | None


class Curve(Record):
    prompt_tokens: int
    gen_tokens: int
    depth: int
    compute_bound_from_batch: int | None
    largest_batch: int | None
    highest_rate: float | None
    settings: dict[str, Any]


class Winner(Record):
    cell: str
    phase: str
    settings: dict[str, Any]
    tok_s: float
    ratio: float
    clear: bool


class Limits(Record):
    max_ttft_s: float | None
    min_tok_s: float | None


class BenchResult(Result):
    kind: str
    model: Model
    setup: dict[str, Any]
    limits: Limits
    rows: list[Cell]
    curves: list[Curve]
    winners: list[Winner]
    conclusion: list[str]
    advice: list[ServerAdvice]
    passed: bool | None
    """Whether every cell meets `max_ttft` and `min_tok_s`; None without them."""
    misses: list[str]
    calibration: list[Record]
    interrupted: bool
    error: str | None


class Difference(Record):
    cell: str
    phase: str
    old_tok_s: float | None
    new_tok_s: float | None
    ratio: float | None
    noise: float | None
    change: str
    ratio_low: float | None
    ratio_high: float | None
    outcome: str | None


class SetupChange(Record):
    old: Any
    new: Any


class CompareResult(Result):
    rows: list[Difference]
    setup_changes: dict[str, SetupChange]
    notes: list[str]
    passed: bool | None
    """None without `fail_below`."""
    outcome: str | None
    """`passed`, `failed` or `inconclusive`."""
    repeats_needed: int | None
