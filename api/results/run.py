"""The results of `run` and `race`, and of a recorded dashboard. docs/method.md defines each figure."""

from gputop_llm.results.base import Record, Result
from gputop_llm.results.bench import BenchResult
from gputop_llm.results.breakdown import Breakdown
from gputop_llm.results.gpus import GpuReading, GpusResult
from gputop_llm.results.model import Model


class Counters(Record):
    bound: str
    dram_fraction: float | None
    math_fraction: float | None
    disagrees: bool


class Cause(Record):
    kind: str
    text: str
    minor: bool


class Phase(Record):
    tok_s: float | None
    bound: str
    """`memory`, `compute`, `overhead` or `unknown`."""
    ceiling_fraction: float | None
    ceiling_tok_s: float | None
    evidence: str | None
    roofs: str | None
    tokens: int | None
    seconds: float | None
    memory_fraction: float | None
    compute_fraction: float | None
    bytes_s: float | None
    flops_s: float | None
    bandwidth_roof_bytes_s: float | None
    compute_roof_flops_s: float | None
    counters: Counters | None
    power_w: float | None
    power_source: str | None
    joules_per_token: float | None
    tok_s_per_watt: float | None
    advice: str | None
    causes: list[Cause]
    estimated: bool
    note: str | None
    above_roof: str | None
    tied_with: str | None
    overruled: str | None
    roofs_disturbed: bool | None
    core_wait: float | None


class Speculation(Record):
    passes: int
    drafted: int | None
    accepted: int
    acceptance: float | None
    tokens_per_pass: float | None
    drafter: str
    """`ngram`, `model` or `unknown`."""
    draft_model: str | None
    draft_passes: int | None
    plain_pass_s: float | None
    verifying_s: float | None
    drafting_s: float | None
    speedup: float | None
    """Over plain decoding, estimated from the run's own plain passes."""
    near_tie_at_token: int | None
    estimated: bool
    note: str | None


class TimePerToken(Record):
    median_s: float
    p99_s: float
    worst_s: float
    stalls: int


class Rates(Record):
    bandwidth_bytes_s: float | None
    flops_s: float | None


class Roofs(Record):
    nominal: Rates
    measured: Rates
    given: Rates


class RoofConditions(Record):
    setup: str
    usual: Rates
    other_cores: float | None
    disturbed: bool
    date: str | None


class DeviceMemory(Record):
    weights_bytes: int
    kv_used_bytes: int
    kv_reserved_bytes: int
    ours_other_bytes: int | None
    others_bytes: int
    free_bytes: int


class Device(Record):
    kind: str
    name: str
    uuid: str | None
    layers: int
    share: float
    roofs: Roofs
    roofs_note: str | None
    roofs_conditions: RoofConditions | None
    memory: DeviceMemory | None
    reading: GpuReading | None


class ServerTimings(Record):
    url: str
    local: bool
    buffered: bool | None
    decode_tok_s: float | None
    prefill_tok_s: float | None
    prefill_s: float | None
    ttft_s: float | None


class Explanation(Record):
    title: str
    rows: list[list[str]]


class ProbeStep(Record):
    tokens: int
    seconds: float
    roof_seconds: float | None


class Probe(Record):
    steps: list[ProbeStep]
    bend_tokens: float | None
    predicted_bend_tokens: float | None
    contradicts: bool
    conclusion: str


class ShortProbe(Record):
    one_s: float
    two_s: float
    four_s: float | None
    four_bit_s: float | None
    arithmetic_s: float | None


class Gains(Record):
    fewer_bits: float | None
    batch_of_4: float | None
    half_context: float | None


class Generation(Record):
    model: Model
    text: str | None
    reasoning: str | None
    finish_reason: str
    error: str | None
    prompt_tokens: int | None
    cached_tokens: int | None
    generated_tokens: int | None
    estimated: bool
    server: ServerTimings | None
    ttft_s: float | None
    prefill: Phase
    decode: Phase
    time_per_token: TimePerToken | None
    speculation: Speculation | None
    peak_memory_bytes: int | None
    torch_peak_bytes: int | None
    devices: list[Device]
    explanation: list[Explanation] | None
    probe: Probe | None
    short_probe: ShortProbe | None
    gains: Gains | None
    breakdown: Breakdown | None


class RunResult(Result, Generation):
    """One answer, with its figures."""


class Quality(Record):
    tokens: int | None
    kl_mean: float | None
    kl_mean_se: float | None
    kl_p99: float | None
    kl_p99_se: float | None
    top1_agreement: float | None
    top1_agreement_se: float | None
    perplexity: float | None
    perplexity_se: float | None
    missing: str | None
    kl_floor: float | None


class TimedToken(Record):
    t_s: float
    text: str | None


class TokenDamage(Record):
    kl: float
    same_top: bool
    reference: list[list[str | float]]
    lane: list[list[str | float]]


class OtherWord(Record):
    token: int
    before: str
    reference: str
    reference_probability: float
    lane: str
    lane_probability: float


class Recommendation(Record):
    label: str | None
    reason: str
    max_kl: float | None


class Lane(Generation):
    label: str
    rounding: str | None
    size_bytes: int | None
    memory_bytes: int | None
    decode_noise: float | None
    disturbed: bool
    departs_at_token: int | None
    quality: Quality
    damage: str | None
    other_word: OtherWord | None
    tokens: list[TimedToken]
    reference_answer: list[TokenDamage]


class RaceResult(Result):
    prompt: str | None
    lanes: list[Lane]
    conclusion: list[str]
    recommendation: Recommendation


class DashboardRun(Generation):
    prompt: str | None


class DashboardResult(GpusResult):
    """The last reading of a recorded dashboard, and what was run in it."""

    runs: list[DashboardRun]
    server: Record | None
    fleet: GpusResult | None
    race: RaceResult | None
    bench: BenchResult | None
