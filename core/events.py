"""What happens, stamped where it happens with the system-wide monotonic clock.

Recordings store these, so a name, a field or a default never changes; a new field needs a default.
"""

from typing import Annotated, Literal

from msgspec import Meta

from gputop_llm.core.commands import Load
from gputop_llm.core.fleet import FleetGpu
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.quality import Quality, TokenDiff
from gputop_llm.core.ram_layout import RamLayout
from gputop_llm.core.sample import Sample as Sample
from gputop_llm.core.sample import Stamped as Stamped
from gputop_llm.core.speculation import Speculation
from gputop_llm.core.step_times import StepTimes
from gputop_llm.core.sweep import Cell, Count, Limits
from gputop_llm.core.trial import Stream
from gputop_llm.core.tuning.goal import Goal, Knob, Outcome, PhaseName, SkipReason
from gputop_llm.core.units import out_of, percent

Rate = Annotated[float, Meta(ge=0, le=1e19)]
Bytes = Annotated[int, Meta(ge=0, le=2**60)]
FinishReason = Literal["length", "stop", "cancelled", "error"]


class LoadStarted(Stamped, frozen=True):
    model: str


class Progress(Stamped, frozen=True):
    stage: str
    done: float | None = None
    total: float | None = None
    in_bytes: bool = False

    @property
    def fraction(self) -> float | None:
        return self.done / self.total if self.done is not None and self.total else None

    @property
    def amount(self) -> str:
        if self.in_bytes:
            return out_of(self.done, self.total, "B")
        return "" if self.fraction is None else percent(self.fraction)


class Loaded(Stamped, frozen=True):
    model: ModelInfo
    worker_pid: int | None
    """The process that holds the model: a server's, if it is one, and None if that is elsewhere."""
    torch_peak_bytes: Bytes | None = None
    """The most VRAM that torch's allocator held, on all GPUs together. Only ExLlamaV2 has it."""


class Described(Stamped, frozen=True):
    """What is known of a server's model has changed."""

    model: ModelInfo
    worker_pid: int | None


class Unloaded(Stamped, frozen=True):
    pass


class Notice(Stamped, frozen=True):
    text: str


class Failed(Stamped, frozen=True):
    message: str
    bad_input: bool = False
    fatal: bool = False
    """The worker is gone, and the model with it."""
    quote: str = ""
    """The part of the message that is a template's or a server's, and so may repeat the prompt."""
    no_room: bool = False
    """Only the estimator objects: nothing was tried."""
    fitting_context: Count | None = None
    out_of_vram: bool = False
    torch_peak_bytes: Bytes | None = None
    """Up to the failure; or, if the worker ended without a word, up to its last load, run or cell."""
    in_parent: bool = False
    """An exception in the program itself, not in a worker."""
    fitting_layout: RamLayout | None = None


class Cleared(Stamped, frozen=True):
    """A fresh conversation."""


class Asked(Stamped, frozen=True):
    prompt: str
    replaces_last: bool = False


class PromptCounted(Stamped, frozen=True):
    """The answer to CountPrompt. `tokens` is None if the template or the tokenizer refused the text."""

    number: int
    tokens: Count | None


class Checked(Stamped, frozen=True):
    """A model that was only to be checked has passed."""


class RunStarted(Stamped, frozen=True):
    """Stamped when the worker took the request, before the template and the tokenizer."""

    prompt_tokens: Count | None


class Sent(Stamped, frozen=True):
    """Stamped when the request left for a server, and emitted with its first output."""

    prompt_tokens: Count | None
    counts_live: bool


class Prefilling(Stamped, frozen=True):
    done: int
    """Prompt tokens in the cache, reused ones included."""


class Prefilled(Stamped, frozen=True):
    tokens: Count
    cached: Count
    seconds: float
    core_wait: Annotated[float, Meta(ge=0, le=1)] | None = None
    """For a model on the CPU: the share of the time in which a thread was ready, but had no core."""


class Token(Stamped, frozen=True):
    """One sampled token. Its text is empty for a stop token or the start of a longer character."""

    text: str
    count: Count = 1
    """For a server's chunk: its tokens, or 1 as an estimate."""
    reasoning: bool = False
    same_pass: bool = False
    """Under speculation: it came from the same pass as the token before it."""


class Speculated(Stamped, frozen=True):
    """The run's totals so far, emitted after the tokens that they cover."""

    totals: Speculation


class Counted(Stamped, frozen=True):
    """A server's own account of a whole reply. What it did not say is None."""

    prompt_tokens: Count | None
    cached: Count | None
    generated: Count | None
    timed: Count
    """The tokens up to the last chunk."""
    maybe_cached: bool = False
    buffered: bool = False
    prefill_s: float | None = None
    prefill_tok_s: float | None = None
    decode_tok_s: float | None = None
    ttft_s: float | None = None
    first: Count | None = None
    """An estimate of the first chunk's tokens, if chunks held several and the server did not count them."""
    hidden: Count = 0
    """Tokens of reasoning that came before the first chunk, and were never sent."""
    after_load: bool = False
    """The server loaded its model while the request waited."""


class RunEnded(Stamped, frozen=True):
    reason: FinishReason
    text: str = ""
    """Text that was held back for a token that never came."""
    torch_peak_bytes: Bytes | None = None
    core_wait: Annotated[float, Meta(ge=0, le=1)] | None = None
    """During decode."""


class ProbeStarted(Stamped, frozen=True):
    pass


class ProbeStep(Stamped, frozen=True):
    tokens: Count
    seconds: float


class ProbeEnded(Stamped, frozen=True):
    pass


class BreakdownStarted(Stamped, frozen=True):
    pass


class BreakdownEnded(Stamped, frozen=True):
    """It belongs to the last run."""

    times: StepTimes


class RaceStarted(Stamped, frozen=True):
    prompt: str
    labels: tuple[str, ...]
    max_tokens: int
    max_kl: float | None = None
    """The most damage of a lane that may be recommended; None is "slight"."""


class LaneStarted(Stamped, frozen=True):
    """The events from here to the next lane are this lane's."""

    index: int


class ScoringStarted(Stamped, frozen=True):
    """The lane's speed and memory are final."""

    departs_at: int | None = None
    """Stated, so that a recording without text keeps it."""


class Scored(Stamped, frozen=True):
    quality: Quality | None
    missing: str | None = None
    """Why there is no quality."""


class Compared(Stamped, frozen=True):
    tokens: tuple[TokenDiff, ...]


class RaceEnded(Stamped, frozen=True):
    stopped: bool


class BenchStarted(Stamped, frozen=True):
    load: Load
    repeats: Count
    limits: Limits
    program_version: str
    date: str


class Planned(Stamped, frozen=True):
    cells: tuple[Cell, ...]
    variants: tuple[tuple[tuple[str, str | int | None], ...], ...] = ()
    """For each cell, the settings that a bench varies, by name; empty if it varies none."""


class CellStarted(Stamped, frozen=True):
    """The events from here to the next cell are this cell's."""

    index: int


class WarmedUp(Stamped, frozen=True):
    pass


class Measured(Stamped, frozen=True):
    """One repeat."""

    streams: tuple[Stream, ...]


class CellEnded(Stamped, frozen=True):
    torch_peak_bytes: Bytes | None = None
    core_wait: Annotated[float, Meta(ge=0, le=1)] | None = None


class BenchEnded(Stamped, frozen=True):
    stopped: bool


class TuneStarted(Stamped, frozen=True):
    load: Load
    goal: Goal
    program_version: str
    date: str


class JobSized(Stamped, frozen=True):
    """Turns from here on time this cell. The budget runs from the first such event."""

    cell: Cell


class Entered(Stamped, frozen=True):
    """One more contender. They are numbered from zero, which is the starting point."""

    load: Load
    knob: Knob | None = None
    phase: PhaseName = "decode"
    """What it is judged by."""
    against: Count | None = None
    """The contender that it varies."""


class TurnStarted(Stamped, frozen=True):
    index: Count
    purpose: Literal["pilot", "search", "score", "proof"] = "search"


class Judged(Stamped, frozen=True):
    index: Count
    outcome: Outcome
    ratio: float | None = None
    """The median, over the rounds, of its rate over that of the contender that it varies."""
    kl: float | None = None
    error: str | None = None


class Skipped(Stamped, frozen=True):
    knob: Knob
    reason: SkipReason


class TuneEnded(Stamped, frozen=True):
    stopped: bool


class Traffic(Stamped, frozen=True):
    """Everyone's requests, by a server's own counters."""

    decode_tok_s: Rate | None = None
    prefill_tok_s: Rate | None = None
    running: Count | None = None
    waiting: Count | None = None
    kv_fraction: float | None = None
    ttft_s: float | None = None
    itl_s: float | None = None
    batch: Rate | None = None
    """The mean number of streams, if there were some throughout."""
    context: Rate | None = None
    estimated: bool = False
    missing: str | None = None
    """What the server does not expose, and the flag that would."""
    error: str | None = None
    context_estimated: bool = False
    """`context` comes from the lengths of recent requests."""
    speculating: bool = False
    tokens_per_pass: Rate | None = None
    """For one stream under speculation; None if the server does not count its passes."""
    drafted_per_pass: Rate | None = None
    copies: Count = 1
    """The data-parallel groups that are at work. Each makes its own passes."""
    shared_layers: Literal["experts", "feed-forward"] | None = None
    """What those groups hold only once between them."""
    queue_is_steady: bool = False
    """Requests also waited at the look before, beside as many running ones."""
    preempted: Count | None = None
    """Requests that lost their cache to others in the last 30 s."""
    prompted: Rate | None = None
    """The prompt tokens that were computed in the last 30 s."""
    acceptance: Rate | None = None
    """Accepted / drafted tokens over the last 30 s, if there were enough to tell."""
    longest_context: Rate | None = None
    reloads: Count = 0
    """How often the model was seen to be unloaded and then loaded again."""


class FleetRead(Stamped, frozen=True):
    source: str
    gpus: tuple[FleetGpu, ...]
    error: str | None = None


class Ended(Stamped, frozen=True):
    """The last event of a whole recording."""

    interrupted: bool = False


Event = (
    LoadStarted | Progress | Loaded | Unloaded | Notice | Failed | Cleared | Asked | RunStarted | Prefilling
    | Prefilled | Token | RunEnded | ProbeStarted | ProbeStep | ProbeEnded | Sample
    | RaceStarted | LaneStarted | ScoringStarted | Scored | Compared | RaceEnded
    | BenchStarted | Planned | CellStarted | WarmedUp | Measured | CellEnded | BenchEnded | Ended
    | TuneStarted | JobSized | Entered | TurnStarted | Judged | Skipped | TuneEnded
    | Speculated | Described | Sent | Counted | Traffic | FleetRead
    | PromptCounted | Checked | BreakdownStarted | BreakdownEnded
)  # fmt: skip
JOB_STARTS = (RaceStarted, BenchStarted, TuneStarted)
JOB_ENDS = (RaceEnded, BenchEnded, TuneEnded)
