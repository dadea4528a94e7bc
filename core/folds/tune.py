"""The fold of a search for settings: its contenders, their turns and how each was judged."""

from msgspec import Struct
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.sweep import Cell
from gputop_llm.core.trial import Mean, Trial
from gputop_llm.core.tuning import contest
from gputop_llm.core.tuning.goal import Goal, Knob, Outcome, PhaseName


class Turns(Struct, frozen=True):
    """Tokens a second, a figure for each turn."""

    decode: tuple[float, ...] = ()
    prefill: tuple[float, ...] = ()

    def of(self, phase: PhaseName) -> tuple[float, ...]:
        return self.decode if phase == "decode" else self.prefill

    def mean(self, phase: PhaseName) -> Mean:
        return Mean.of(self.of(phase))


class Contender(Struct, frozen=True):
    load: Load
    knob: Knob | None = None
    phase: PhaseName = "decode"
    against: int | None = None
    model: ModelInfo | None = None
    """As a worker last described it when loading these very settings."""
    search: Turns = Turns()
    proof: Turns = Turns()
    outcome: Outcome | None = None
    ratio: float | None = None
    kl: float | None = None
    error: str | None = None
    tokens_per_pass: float | None = None


class TuneSnapshot(Struct, frozen=True):
    start: ev.TuneStarted | None = None
    model: ModelInfo | None = None
    """As first loaded."""
    cell: Cell | None = None
    contenders: tuple[Contender, ...] = ()
    skipped: tuple[ev.Skipped, ...] = ()
    turn: ev.TurnStarted | None = None
    leader: int = 0
    """The last contender that won."""
    progress: ev.Progress | None = None
    failure: ev.Failed | None = None
    notices: tuple[str, ...] = ()
    gpu_count: int = 0
    elapsed_s: float = 0
    spent_s: float = 0
    """Of the budget."""
    running: bool = False
    stopped: bool = False

    @property
    def goal(self) -> Goal:
        return self.start.goal if self.start else Goal()

    @property
    def reference(self) -> int:
        """The starting point; if that cannot run, the first settings that won."""
        if self.contenders and self.contenders[0].outcome == "failed":
            return next((n for n, each in enumerate(self.contenders) if each.outcome == "won"), 0)
        return 0

    @property
    def has_compared(self) -> bool:
        """Whether any contest has ended with a ratio."""
        return any(each.ratio is not None for each in self.contenders)

    def proof_ratios(self, phase: PhaseName) -> list[float]:
        if self.leader == self.reference:
            return []
        leader, reference = self.contenders[self.leader], self.contenders[self.reference]
        return contest.ratios(leader.proof.of(phase), reference.proof.of(phase))

    @property
    def proven_phase(self) -> PhaseName | None:
        """The phase in which the leader won again. The job's own phase may not pay for the other."""
        own = self.goal.phase
        other: PhaseName = "prefill" if own == "decode" else "decode"
        if contest.wins(self.proof_ratios(own)):
            return own
        is_free = not contest.loses(self.proof_ratios(own))
        return other if is_free and contest.wins(self.proof_ratios(other)) else None

    @property
    def refuted(self) -> bool:
        """Measured afresh, the leader was no faster, or failed."""
        if self.leader == self.reference or self.running:
            return False
        if self.contenders[self.leader].outcome != "won":
            return True
        return len(self.proof_ratios("decode")) >= contest.USUAL_ROUNDS and self.proven_phase is None

    @property
    def best(self) -> int | None:
        """None until some settings have been measured."""
        index = self.reference if self.refuted else self.leader
        return index if self.contenders and self.contenders[index].search.decode else None


class TuneState:
    def __init__(self) -> None:
        self._now = TuneSnapshot()
        self._t = 0.0
        self._sized_t: float | None = None

    def apply(self, event: ev.Event) -> None:
        if isinstance(event, ev.TuneStarted):
            self._now, self._t, self._sized_t = TuneSnapshot(event, running=True), event.t, None
        now = self._now
        if not now.running:
            return
        self._t = max(self._t, event.t)
        match event:
            case ev.Progress():
                self._now = replace(now, progress=event)
            case ev.Notice() if event.text not in now.notices:
                self._now = replace(now, notices=(*now.notices, event.text))
            case ev.Sample():
                self._now = replace(now, gpu_count=sum(gpu.mig_slice is None for gpu in event.gpus))
            case ev.Loaded() if now.turn:
                self._now = replace(now, model=now.model or event.model, progress=None)
                self._change(now.turn.index, model=event.model)
            case ev.JobSized():
                self._now = replace(now, cell=event.cell)
                self._sized_t = event.t if self._sized_t is None else self._sized_t
            case ev.Entered() if event.against is None or event.against < len(now.contenders):
                entrant = Contender(event.load, event.knob, event.phase, event.against)
                self._now = replace(now, contenders=(*now.contenders, entrant))
            case ev.TurnStarted() if event.index < len(now.contenders):
                self._now = replace(now, turn=event, progress=None)
            case ev.Measured() if now.turn and now.turn.purpose != "pilot":
                self._measured(now.turn, Trial(event.streams))
            case ev.Judged() if event.index < len(now.contenders):
                self._judged(event)
            case ev.Skipped():
                self._now = replace(now, skipped=(*now.skipped, event))
            case ev.Failed() if event.in_parent:
                self._now = replace(now, failure=event)
            case ev.TuneEnded():
                self._now = replace(now, running=False, stopped=event.stopped, turn=None, progress=None)

    def _change(self, index: int, **fields: object) -> None:
        contenders = list(self._now.contenders)
        contenders[index] = replace(contenders[index], **fields)
        self._now = replace(self._now, contenders=tuple(contenders))

    def _measured(self, turn: ev.TurnStarted, trial: Trial) -> None:
        decode, prefill = trial.decode_tok_s, trial.prefill_tok_s
        if decode and prefill:
            field = "proof" if turn.purpose == "proof" else "search"
            old: Turns = getattr(self._now.contenders[turn.index], field)
            drafts = trial.good[0].speculation
            turns = Turns((*old.decode, decode), (*old.prefill, prefill))
            self._change(turn.index, tokens_per_pass=drafts and drafts.tokens_per_pass, **{field: turns})

    def _judged(self, event: ev.Judged) -> None:
        self._change(event.index, outcome=event.outcome, ratio=event.ratio, kl=event.kl, error=event.error)
        if event.outcome == "won":
            self._now = replace(self._now, leader=event.index)

    def snapshot(self) -> TuneSnapshot:
        if self._now.start is None:
            return self._now
        spent = 0 if self._sized_t is None else self._t - self._sized_t
        return replace(self._now, elapsed_s=self._t - self._now.start.t, spent_s=spent)
