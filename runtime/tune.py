"""Running a search's turns: one worker at a time, which is kept wherever the settings allow."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator, Sequence
from importlib.resources import files
from statistics import median
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Command, Load, Score, TakeTurn
from gputop_llm.core.engines import engine_spec
from gputop_llm.core.errors import Problem
from gputop_llm.core.folds.tune import TuneSnapshot, TuneState
from gputop_llm.core.model import CPU, Roofs
from gputop_llm.core.search import Purpose, Search
from gputop_llm.core.sweep import Cell, Pace
from gputop_llm.core.trial import Trial
from gputop_llm.core.tuning.allowance import TurnTimes
from gputop_llm.core.tuning.goal import Goal, Knob, Outcome, PhaseName, SkipReason
from gputop_llm.core.tuning.space import Situation, size_job
from gputop_llm.models.outline import read_outline
from gputop_llm.models.spec import parse_spec
from gputop_llm.reports.tune import SUFFIXES, tune_file
from gputop_llm.runtime.base import Listener, Runtime
from gputop_llm.runtime.blocking_worker import BlockingWorker, WorkerFailed
from gputop_llm.runtime.logits_file import nameless_file, path_for_workers
from gputop_llm.store.exports import save_here
from gputop_llm.store.provenance import now_text, program_version
from gputop_llm.store.recorder import Recorder


class TunePlan(NamedTuple):
    load: Load
    goal: Goal = Goal()
    prompt: str | None = None


class _Late(Exception):
    """An answer did not come in time."""


def _weights_and_drafts(load: Load) -> Load:
    """What is left of a load without the settings that a running engine can change."""
    return replace(load, threads=None, prefill_threads=None, chunk=None, flash_attn="auto", kv="f16")


class TuneSession(Runtime[TuneSnapshot]):
    """The search's Arena."""

    def __init__(
        self, plan: TunePlan, listener: Listener | None = None, journal: Recorder | None = None
    ) -> None:
        self._plan, self._recorder = plan, journal
        self._open_worker = contextlib.ExitStack()
        self._in_force: Load | None = None
        self._deadline = math.inf
        self._times = TurnTimes()
        self._last_failure: ev.Failed | None = None
        self._timed_from = 0.0
        self._has_reference_logits = False
        super().__init__(TuneState(), (journal.add_from_job if journal else None, listener))
        self._logits = self._resources.enter_context(nameless_file())
        self.open()

    def start(self) -> None:
        self._start_task(self._tune, ev.TuneEnded)

    def save(self, svg: str) -> str:
        contents = {suffix: tune_file(self.snapshot(), suffix) for suffix in SUFFIXES}
        return save_here("tune", contents | {".svg": svg}, self._recorder)

    def _react(self, event: ev.Event) -> None:
        if isinstance(event, ev.Failed):
            self._last_failure = event
        elif isinstance(event, ev.Measured) and event.streams:
            self._timed_from = event.streams[0].sent_t
        super()._react(event)

    def _tune(self, stopping: threading.Event) -> None:
        plan, search = self._plan, Search(self)
        self.publish(ev.TuneStarted(time.monotonic(), plan.load, plan.goal, program_version(), now_text()))
        self.publish(ev.Entered(time.monotonic(), plan.load, phase=plan.goal.phase))
        with self._open_worker:
            if self.take_turn(0, "search", 0):
                search.offload()
            else:
                self._find_room(search)
            search.vary_each_setting()
            self._drop_worker()  # The winner is loaded as the printed command would load it.
            search.prove()

    def _find_room(self, search: Search) -> None:
        """The starting point failed. If VRAM was why, the search starts from the most that fits."""
        failure, found = self._last_failure, None
        assert failure
        if failure.out_of_vram and not engine_spec(self._plan.load.engine or "").needs_gpu:
            with contextlib.suppress(Problem, OSError):
                outline = read_outline(self._plan.load.model)
                found = None if outline.format in ("EXL2", "GPTQ") else search.fit(outline.shape)
        if found is None:
            self.publish(replace(failure, t=time.monotonic(), in_parent=True))
            raise WorkerFailed(failure)
        self.judge(found, "won", None)

    def enter(self, load: Load, knob: Knob, phase: PhaseName, against: int) -> int:
        self.publish(ev.Entered(time.monotonic(), load, knob, phase, against))
        return len(self.snapshot().contenders) - 1

    def judge(self, index: int, outcome: Outcome, ratio: float | None, kl: float | None = None) -> None:
        self.publish(ev.Judged(time.monotonic(), index, outcome, ratio, kl))

    def skip(self, knob: Knob, reason: SkipReason) -> None:
        self.publish(ev.Skipped(time.monotonic(), knob, reason))

    def has_time(self, turns: int, purpose: Purpose) -> bool:
        return self.has_time_for([self.snapshot().leader] * turns, purpose)

    def has_time_for(self, indexes: Sequence[int], purpose: Purpose) -> bool:
        return time.monotonic() + self._times.round_s(indexes, self.snapshot().leader) <= self._limit(purpose)

    def _limit(self, purpose: Purpose) -> float:
        now = self.snapshot()
        # Time held back from the first contest would leave nothing to prove.
        if purpose == "proof" or not now.has_compared:
            return self._deadline
        return self._deadline - self._times.proof_s({now.leader, now.reference}, now.goal.budget_s)

    def situation(self) -> Situation:
        now = self.snapshot()
        leader, first = now.contenders[now.leader], now.contenders[now.reference].model
        assert first and now.cell
        load, model = leader.load, leader.model or first
        threads = load.threads or first.threads
        on_cpu = any(place.device == CPU for place in model.placements)
        # Only the first load has roofs, and a CPU's hold for its number of threads.
        keeps_roofs = load.model == self._plan.load.model and (threads == first.threads or not on_cpu)
        places = (
            first.placements if keeps_roofs and model.gpus == first.gpus and not on_cpu else model.placements
        )
        if on_cpu and not keeps_roofs:
            places = tuple(replace(place, roofs=Roofs()) for place in places)
        model = replace(
            model,
            threads=threads,
            prefill_threads=load.prefill_threads,
            prefill_chunk=load.chunk or model.prefill_chunk,
            placements=places,
        )
        rate = median(leader.search.of(now.goal.phase))
        cores = psutil.cpu_count(logical=False) or 1
        return Situation(
            load, model, rate, now.goal, now.cell, cores, now.gpu_count, self._source(first.format)
        )

    def _source(self, model_format: str) -> str | None:
        name = self._plan.load.model.strip()
        if parse_spec(name).quant:
            return name.rpartition(":")[0]
        return name if model_format in ("F16", "BF16", "F32") else None

    def take_turn(self, index: int, purpose: Purpose, seed: int) -> bool:
        load, started = self.snapshot().contenders[index].load, time.monotonic()
        before = self._turns_of(index)
        self.publish(ev.TurnStarted(started, index, purpose))
        # Until something has been measured there is no result to keep, so nothing is cut.
        limit = self._limit(purpose) if self._times else math.inf
        with self._judging_failure(index, limit):
            retune = self._put_in_force(load, limit)
            if self.snapshot().cell is None:
                self._size_job(index)
                started = time.monotonic()
            turn = TakeTurn(self.snapshot().cell or Cell(), seed, self._plan.prompt, retune)
            asked = time.monotonic()
            self._ask(turn, ev.CellEnded, min(limit, asked + self._times.patience_s))
            filling_s = max(0, self._timed_from - asked) if self._keeps_depth(load) else 0
            self._times.add(index, time.monotonic() - started, filling_s)
        return self._turns_of(index) > before

    def _can_retune(self, load: Load) -> bool:
        first = self.snapshot().model
        return first is not None and first.engine == "llamacpp" and not load.draft

    def _keeps_depth(self, load: Load) -> bool:
        """Whether the depth is still in the cache after a rival's turn."""
        goal = self._plan.goal
        return goal.depth > 0 and goal.batch == 1 and self._can_retune(load)

    def _turns_of(self, index: int) -> int:
        contender = self.snapshot().contenders[index]
        return len(contender.search.decode) + len(contender.proof.decode)

    def _size_job(self, index: int) -> None:
        self.publish(ev.TurnStarted(time.monotonic(), index, "pilot"))
        model, goal = self.snapshot().contenders[index].model, self._plan.goal
        assert model
        size = min(256 if model.gpus else 24, model.context // 2)
        measured = self._ask(TakeTurn(Cell(size, 6)), ev.Measured, math.inf)
        self._ask(None, ev.CellEnded, math.inf)
        assert isinstance(measured, ev.Measured)
        trial = Trial(measured.streams)
        pace = Pace(1 / (trial.prefill_tok_s or 1), 1 / (trial.decode_tok_s or 1))
        self.publish(ev.JobSized(time.monotonic(), size_job(goal, pace, model.context - goal.depth)))
        self._deadline = time.monotonic() + goal.budget_s
        self.publish(ev.TurnStarted(time.monotonic(), index))

    def divergence(self, index: int) -> float | None:
        now, limit, kl = self.snapshot(), self._limit("search"), None
        with self._judging_failure(index, limit):
            scored = None if self._has_reference_logits else self._score(now.reference, True, limit)
            if scored is None or scored.quality:
                self._has_reference_logits = True
                scored = self._score(index, False, limit)
            kl = scored.quality.kl_mean if scored.quality else None
            if kl is None:
                self.publish(ev.Judged(time.monotonic(), index, "unscored", error=scored.missing))
        return kl

    def _score(self, index: int, is_reference: bool, limit: float) -> ev.Scored:
        self.publish(ev.TurnStarted(time.monotonic(), index, "score"))
        self._drop_worker()  # A batch may have taken the place of the engine's own cache.
        self._put_in_force(self.snapshot().contenders[index].load, limit)
        text = files("gputop_llm.models").joinpath("scoring_text.txt").read_text("utf-8").rstrip()
        scored = self._ask(Score(text, path_for_workers(self._logits), is_reference), ev.Scored, limit)
        assert isinstance(scored, ev.Scored)
        return scored

    @contextlib.contextmanager
    def _judging_failure(self, index: int, limit: float) -> Iterator[None]:
        try:
            yield
        except WorkerFailed:
            self._drop_worker()
            error = self._last_failure.message if self._last_failure else None
            self.publish(ev.Judged(time.monotonic(), index, "failed", error=error))
        except _Late:
            self._drop_worker()
            now = self.snapshot()
            if index not in (now.leader, now.reference):
                self.judge(index, "no_time" if time.monotonic() >= limit else "too_slow", None)

    def _put_in_force(self, load: Load, limit: float) -> Load | None:
        """Load it anew if need be. Returns it if the running engine is to take it on instead."""
        old, self._in_force, first = self._in_force, load, self.snapshot().model
        if old == load:
            return None
        if old and self._can_retune(load) and _weights_and_drafts(old) == _weights_and_drafts(load):
            return load
        self._open_worker.close()
        self._open_worker.callback(self._end_worker)
        worker = self._blocking_worker = BlockingWorker(self._stopping)
        later = replace(load, measure="never", engine=first.engine, install=False) if first else load
        worker.worker = self._start_worker(later)
        self._ask(None, ev.Loaded, limit)
        return None

    def _ask(self, command: Command | None, ending: type, limit: float) -> ev.Event:
        worker = self._blocking_worker
        assert worker and worker.worker
        if command:
            worker.worker.send(command)
        answer = worker.wait_for(ending, limit - time.monotonic())
        if answer is None:
            raise _Late
        return answer

    def _end_worker(self) -> None:
        self._blocking_worker = None
        self._close_worker()
        if self.last_worker:
            self.last_worker.wait()

    def _drop_worker(self) -> None:
        self._in_force = None
        self._open_worker.close()
