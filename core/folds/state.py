"""The fold: events in, frozen snapshots out. Every view and command reads these."""

from collections import deque
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Turn
from gputop_llm.core.fleet import Fleet, FleetState
from gputop_llm.core.folds.conditions import ConditionsTally, model_gpus
from gputop_llm.core.folds.history import History, Point, Scope
from gputop_llm.core.folds.peaks import VramPeaks
from gputop_llm.core.folds.probe import after_probe
from gputop_llm.core.folds.run import Phase, PhaseName, Run
from gputop_llm.core.folds.run_tally import RunTally
from gputop_llm.core.folds.stale_readings import StaleReadings
from gputop_llm.core.folds.traffic import in_flight
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.roofline.verdict import Bound, SteadyLabel

Status = Literal["empty", "loading", "ready", "generating", "probing"]
KEPT_RUNS = 100
TRAIL_POINTS = 64
_MOST_CHARACTERS_PER_TOKEN = 16
_LONG_CONTEXT = 2**17


class TrailPoint(Struct, frozen=True):
    phase: PhaseName
    intensity: float
    flops_s: float
    bound: Bound


class Snapshot(Struct, frozen=True):
    status: Status = "empty"
    requested: str | None = None
    model: ModelInfo | None = None
    worker_pid: int | None = None
    progress: ev.Progress | None = None
    failure: ev.Failed | None = None
    notice: str | None = None
    turns: tuple[Turn, ...] = ()
    run: Run | None = None
    """The run in progress, or else the loaded model's last one."""
    runs: tuple[Run, ...] = ()
    context_used: int = 0
    sample: ev.Sample | None = None
    gpu_bounds: dict[str, Bound] = {}
    """By GPU label: what its counters alone say, held steady."""
    points: tuple[Point, ...] = ()
    scope: Scope = Scope()
    trail: tuple[TrailPoint, ...] = ()
    probe: tuple[ev.ProbeStep, ...] = ()
    traffic: ev.Traffic | None = None
    in_flight: Phase | None = None
    """One second of that traffic's work, with its verdict."""
    fleet: Fleet | None = None
    sensor_note: str | None = None
    load_started_t: float | None = None
    cards: dict[str, tuple[Point, ...]] = {}
    """By GPU label: its own series."""

    @property
    def latest_run(self) -> Run | None:
        """Unlike `run`, it outlives the model."""
        return self.run or (self.runs[-1] if self.runs else None)


class State:
    def __init__(self) -> None:
        self._runs: deque[Run] = deque(maxlen=KEPT_RUNS)
        self._history, self._fleet = History(), FleetState()
        self._stale_readings = StaleReadings()
        self._sample: ev.Sample | None = None
        self._gpu_labels: dict[str, SteadyLabel] = {}
        self._requested: str | None = None
        self._failure: ev.Failed | None = None
        self._notice: str | None = None
        self._turns: list[Turn] = []
        self._replaced: Turn | None = None
        self._tally: RunTally | None = None
        self._charted = (0, 0.0)
        self._ended_uncharted = self._decoding = False
        self._forget_model()

    def _forget_model(self) -> None:
        self.status: Status = "empty"
        self._model: ModelInfo | None = None
        self.worker_pid: int | None = None
        self._progress: ev.Progress | None = None
        self._last_run: Run | None = None
        self._context_used = 0
        self._vram_peaks = VramPeaks()
        self._load_started_t: float | None = None
        self._trail: deque[TrailPoint] = deque(maxlen=TRAIL_POINTS)
        self._probe: list[ev.ProbeStep] = []
        self._traffic: ev.Traffic | None = None
        self._in_flight: Phase | None = None
        self._traffic_label = SteadyLabel()
        self._traffic_conditions: ConditionsTally | None = None

    def apply(self, event: ev.Event) -> None:
        match event:
            case ev.Token() if self._tally:
                is_first = not self._tally.tokens
                self._tally.token(event)
                if is_first:
                    self._charted, self._decoding = (self._tally.tokens, event.t), False
            case ev.Sample():
                self._sampled(event)
            case ev.LoadStarted():
                self._end_run("cancelled")
                self._forget_model()
                self.status, self._requested = "loading", event.model
                self._load_started_t = event.t
                self._failure = self._notice = None
            case ev.Progress():
                self._progress = event
            case ev.Loaded() if self.status == "loading":
                self.status, self._model, self.worker_pid = "ready", event.model, event.worker_pid
                self._progress = None
            case ev.Described() if self._model:
                self._model, self.worker_pid, self._progress = event.model, event.worker_pid, None
            case ev.Traffic() if self._model:
                self._saw_traffic(event, self._model)
            case ev.FleetRead():
                self._fleet.read(event.t, event.source, event.gpus, event.error)
            case ev.Speculated() if self._tally:
                self._tally.speculation = event.totals
            case ev.Sent() if self._tally:
                self._tally.sent(event)
            case ev.Counted() if self._tally:
                self._tally.counted(event)
                self._extend_trail(self._tally.prefill)
            case ev.RunEnded() if self.status == "generating" and not self._tally:
                self._forget_turn()
                self.status = "ready"
            case ev.Unloaded():
                self._end_run("cancelled")
                self._forget_model()
            case ev.Notice():
                self._notice = event.text
            case ev.Failed():
                self._failed(event)
            case ev.Cleared() if self.status != "generating":
                self._turns, self._context_used = [], 0
                self._failure = self._notice = None
            case ev.Asked() if self.status == "ready":
                self._replaced = self._turns.pop() if event.replaces_last and self._turns else None
                self._drop_oldest_turns()
                self._turns.append(Turn(event.prompt))
                self.status, self._failure, self._notice = "generating", None, None
                self._progress = None
            case ev.RunStarted() if self._model and self.status == "generating":
                number = self._runs[-1].number + 1 if self._runs else 1
                self._tally = RunTally(number, self._model, self.worker_pid, self._turns[-1].prompt, event)
                self._charted, self._decoding = (0, event.t), False
            case ev.Prefilling() if self._tally:
                self._tally.prefilled_tokens = event.done
            case ev.Prefilled() if self._tally:
                self._tally.prefilled(event)
                prefill = self._tally.prefill
                self._extend_trail(prefill)
                self._history.relabel_since(self._tally.started_t, prefill.verdict.bound)
            case ev.RunEnded() if self._tally:
                self._tally.ended(event)
                self._end_run(event.reason)
            case ev.ProbeStarted() if self.status == "ready":
                self.status, self._probe, self._failure = "probing", [], None
            case ev.BreakdownStarted() if self.status == "ready":
                self.status, self._failure = "probing", None
            case ev.BreakdownEnded() if self.status == "probing":
                self.status = "ready"
                if self._last_run:
                    self._last_run = self._runs[-1] = replace(self._last_run, step_times=event.times)
            case ev.ProbeStep():
                self._probe.append(event)
            case ev.ProbeEnded() if self.status == "probing" and self._model:
                self.status = "ready"
                self._model, self._last_run = after_probe(self._model, self._last_run, self._probe)
                if self._last_run:
                    self._runs[-1] = self._last_run

    def snapshot(self) -> Snapshot:
        run, turns = self._last_run, tuple(self._turns)
        if self._tally:
            run = self._tally.view()
            turns = (*turns[:-1], run.turn)
        return Snapshot(
            status=self.status,
            requested=self._requested,
            model=self._model,
            worker_pid=self.worker_pid,
            progress=self._progress,
            failure=self._failure,
            notice=self._notice,
            turns=turns,
            run=run,
            runs=tuple(self._runs),
            context_used=run.context_used if self._tally and run else self._context_used,
            sample=self._sample,
            gpu_bounds={name: label.bound for name, label in self._gpu_labels.items()},
            points=tuple(self._history.points),
            scope=self._history.scope,
            cards=self._history.cards,
            trail=tuple(self._trail),
            probe=tuple(self._probe),
            traffic=self._traffic,
            in_flight=self._in_flight,
            fleet=self._fleet.view(),
            sensor_note=self._stale_readings.note,
            load_started_t=self._load_started_t,
        )

    def _drop_oldest_turns(self) -> None:
        """Drop the turns that no context could still hold, as when a server cuts the conversation itself."""
        room = _MOST_CHARACTERS_PER_TOKEN * (
            (self._model.known_context if self._model else None) or _LONG_CONTEXT
        )
        for position in range(len(self._turns) - 1, 0, -1):
            turn = self._turns[position]
            # A turn is some tokens of template, however short its text.
            room -= len(turn.prompt) + len(turn.answer) + 4 * _MOST_CHARACTERS_PER_TOKEN
            if room < 0:
                del self._turns[:position]
                return

    def _forget_turn(self) -> None:
        """Take back a prompt that never ran, restoring the turn that it replaced."""
        self._turns[-1:] = [self._replaced] if self._replaced else []

    def _saw_traffic(self, traffic: ev.Traffic, model: ModelInfo) -> None:
        seen = self._traffic_conditions or ConditionsTally(model, self.worker_pid)
        phase = in_flight(traffic, model, seen.conditions())
        if phase:
            bound = self._traffic_label.update(traffic.t, phase.verdict.bound)
            phase = replace(phase, verdict=replace(phase.verdict, bound=bound))
            self._extend_trail(phase)
        else:
            self._traffic_label = SteadyLabel()
        self._traffic, self._in_flight = traffic, phase
        self._traffic_conditions = ConditionsTally(model, self.worker_pid)

    def _failed(self, event: ev.Failed) -> None:
        self._failure = self._vram_peaks.explain(event, self._model)
        if self.status == "generating" and not self._tally:
            self._forget_turn()
        self._end_run("error")
        if event.fatal or self._model is None:
            self._forget_model()
        else:
            self.status = "ready"

    def _end_run(self, reason: ev.FinishReason) -> None:
        if self._tally is None:
            return
        run = self._tally.view(reason)
        self._turns[-1] = run.turn
        if self._runs and (last := self._runs[-1]).spread:
            # Only the latest run's is ever drawn, and a hundred would be most of the dashboard's memory.
            self._runs[-1] = replace(last, spread=replace(last.spread, timeline=()))
        self._runs.append(run)
        self._extend_trail(run.decode)
        # A run shorter than the sampling interval still gets its point on the charts.
        self._ended_uncharted = not self._decoding
        self._last_run, self._context_used = run, run.context_used
        self._tally, self.status = None, "ready"

    def _sampled(self, sample: ev.Sample) -> None:
        self._stale_readings.add(sample.gpus)
        self._vram_peaks.add(sample)
        for gpu in sample.gpus:
            self._gpu_labels.setdefault(gpu.label, SteadyLabel()).update(sample.t, gpu.counter_verdict.bound)
        tok_s: float | None = 0.0 if self._model else None
        bound: Bound | None = None
        phase: PhaseName | None = None
        if self._traffic_conditions and self._sample:
            self._traffic_conditions.add(self._sample, sample)
        if self._tally:
            self._tally.sampled(self._sample, sample)
            decode = self._tally.live_decode()
            # The prefill's colour is due once, even if it ended before this sample.
            bound = (decode if self._decoding else self._tally.prefill).verdict.bound
            phase = "decode" if self._decoding else "prefill"
            tok_s = self._recent_rate(self._tally)
            self._extend_trail(decode)
        elif self._ended_uncharted and self._last_run:
            tok_s, bound = self._last_run.decode.tok_s, self._last_run.decode.verdict.bound
            phase = "decode"
        elif self._model and self._model.server:
            tok_s = self._traffic.decode_tok_s if self._traffic else None
            phase = self._in_flight.name if self._in_flight else None
            bound = self._in_flight.verdict.bound if self._in_flight else None
        else:
            gpus = model_gpus(self._model, sample) if self._model else sample.gpus
            bounds = [self._gpu_labels[gpu.label].bound for gpu in gpus]
            known = [bound for bound in bounds if bound != "unknown"]
            bound = max(known, key=known.count, default=None)
        self._ended_uncharted = False
        self._history.add(sample, self._model, tok_s, bound, phase, self._gpu_labels)
        self._sample = sample

    def _recent_rate(self, tally: RunTally) -> float | None:
        """Tokens since the last charted one, over the time between their own stamps."""
        tokens, t = self._charted
        if tally.tokens <= tokens or tally.last_token_t <= t:
            return None if tally.tokens else 0.0
        self._charted, self._decoding = (tally.tokens, tally.last_token_t), True
        return (tally.tokens - tokens) / (tally.last_token_t - t)

    def _extend_trail(self, phase: Phase) -> None:
        if phase.demand and phase.demand.intensity and phase.flops_s:
            self._trail.append(
                TrailPoint(phase.name, phase.demand.intensity, phase.flops_s, phase.verdict.bound)
            )
