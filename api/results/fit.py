"""The result of `fit`. Every speed in it is predicted, not measured."""

from gputop_llm.results.base import Record, Result


class Offload(Record):
    gpu_layers: int
    cpu_moe: int
    decode_tok_s: float
    decode_tok_s_low: float
    decode_tok_s_high: float
    decode_bound: str
    prefill_tok_s: float | None
    prefill_tok_s_low: float | None
    prefill_tok_s_high: float | None
    prefill_bound: str | None
    binds: str
    vram_bytes: int
    ram_bytes: int
    flags: str
    own_flags: str


class BatchRate(Record):
    streams: int
    total_tok_s: float
    stream_tok_s: float


class Prediction(Record):
    model: str
    gpu: str
    count: int
    quant: str
    fits: bool
    decode_tok_s: float | None
    decode_tok_s_low: float | None
    decode_tok_s_high: float | None
    decode_bound: str | None
    prefill_tok_s: float | None
    prefill_tok_s_low: float | None
    prefill_tok_s_high: float | None
    prefill_bound: str | None
    ttft_s: float | None
    engine: str
    bits_per_weight: float | None
    weights_bytes: float
    weight_bytes_per_token: int | None
    kv_bytes: float
    buffers_bytes: float
    available_bytes: int
    longest_context: int | None
    fewest_cards: int | None
    power_w: float | None
    price_usd: float | None
    price_year: int | None
    tok_s_per_watt: float | None
    tok_s_per_usd: float | None
    usd_per_million_tokens: float | None
    local: bool
    calibrated_by: int
    decode_assumed: bool | None
    prefill_assumed: bool | None
    stream_tok_s: float | None
    replicas: int
    offload: Offload | None
    ram_needed_bytes: int | None
    free_bytes: int | None
    fits_now: bool | None
    most_streams: int | None
    cache_bytes: int | None
    memory_share: float | None
    basis: str | None
    flags: str | None
    by_batch: list[BatchRate]
    notes: list[str]


class FitModel(Record):
    name: str
    parameters: int
    active_parameters: int | None
    count_caveat: str | None


class RunningCosts(Record):
    usd_per_kwh: float
    years: float


class Comparison(Record):
    quant: str
    what_matters: list[str]


class FitResult(Result):
    kind: str
    predicted: bool
    answer: str
    model: FitModel | None
    context: int
    batch: int
    kv: str
    tensor_parallel: bool
    budget_usd: float | None
    users: int | None
    min_tok_s: float | None
    ram_bytes: int | None
    ram_bandwidth_gb_s: float | None
    tariff: RunningCosts
    rows: list[Prediction]
    comparison: list[Comparison]
    cards: list[Record]
    notes: list[str]
