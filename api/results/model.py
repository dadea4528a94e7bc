"""The model that a result is about."""

from gputop_llm.results.base import Record


class Model(Record):
    name: str | None
    engine: str | None
    bits_per_weight: float | None
    weight_bytes_per_token: int | None
    kv_bytes_per_token: int | None
    state_bytes: int | None
    parameters: int | None
    active_parameters: int | None
    count_caveat: str | None
    format: str | None
    engine_version: str | None
    engine_reason: str | None
    attention: str | None
    context: int | None
    threads: int | None
    tensor_parallel: bool | None
    rounding: str | None
    unused_gpu: str | None
