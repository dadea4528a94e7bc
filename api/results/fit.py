"""The result of `fit`. Every speed in it is predicted, not measured."""

from gputop_llm.results.base import Record, Result


class Prediction(Record):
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
    model: FitModel
    context: int
    batch: int
    kv: str
    tensor_parallel: bool
    tariff: RunningCosts
    rows: list[Prediction]
    comparison: list[Comparison]
    cards: list[Record]
    notes: list[str]
