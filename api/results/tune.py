"""The result of `tune`."""

from typing import Any

from gputop_llm.results.base import Record, Result
from gputop_llm.results.model import Model


class TunedJob(Record):
    aim: str
    context: int | None
    depth: int
    batch: int
    prompt_tokens: int | None
    gen_tokens: int | None
    budget_s: float
    max_kl: float | None


class TimedSettings(Record):
    settings: dict[str, Any]
    """Keywords for `gputop_llm.run`."""
    decode_tok_s: float | None
    prefill_tok_s: float | None
    decode_tok_s_stdev: float | None
    prefill_tok_s_stdev: float | None
    turns: int
    kl: float | None
    error: str | None


class Choice(TimedSettings):
    measured_afresh: bool
    command: str
    llama_server_command: str | None


class TuneTrial(TimedSettings):
    label: str
    against: int | None
    judged_by: str
    ratio: float | None
    outcome: str | None


class SkippedSetting(Record):
    setting: str
    reason: str


class TuneResult(Result):
    kind: str
    model: Model
    job: TunedJob
    baseline: Choice | None
    best: Choice | None
    gain: float | None
    trials: list[TuneTrial]
    skipped: list[SkippedSetting]
    conclusion: list[str]
    seconds: float
    program_version: str | None
    date: str | None
    interrupted: bool
    error: str | None
