"""Running a race's lanes one after another, each in a fresh worker."""

import contextlib
import os
import threading
import time
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Compare, Generate, Load, Score, Settings
from gputop_llm.core.engines import engine_spec
from gputop_llm.core.folds.race import RaceSnapshot, RaceState
from gputop_llm.engines.process.client import WorkerClient
from gputop_llm.reports.race import race_document
from gputop_llm.runtime.base import Listener, Runtime
from gputop_llm.runtime.blocking_worker import BlockingWorker, WorkerFailed
from gputop_llm.runtime.logits_file import nameless_file, path_for_workers
from gputop_llm.store.exports import save_here
from gputop_llm.store.recorder import Recorder


class RacePlan(NamedTuple):
    labels: tuple[str, ...]
    loads: tuple[Load, ...]
    settings: Settings
    text: str | None
    """What quality is scored on; None for speed alone."""
    max_kl: float | None = None
    scores: tuple[ev.Scored, ...] = ()
    """If the text was scored beforehand: every lane's result, and then any second one of the reference."""


class RaceSession(Runtime[RaceSnapshot]):
    def __init__(
        self,
        plan: RacePlan,
        after: WorkerClient | None = None,
        listener: Listener | None = None,
        journal: Recorder | None = None,
        api_key: str | None = None,
    ) -> None:
        self._plan, self._recorder = plan, journal
        # The text's scores do not depend on the prompt, so a new race reuses them.
        self._scores = dict(enumerate(plan.scores[: len(plan.loads)]))
        self._rescored: ev.Event | None = next(iter(plan.scores[len(plan.loads) :]), None)
        self._text_logits, self._answer_logits = nameless_file(), nameless_file()
        super().__init__(
            RaceState(), (journal.add_from_job if journal else None, listener), after=after, api_key=api_key
        )
        self._resources.enter_context(self._text_logits)
        self._resources.enter_context(self._answer_logits)
        self.open()

    def race(self, prompt: str) -> None:
        self._start_task(partial(self._race, prompt), ev.RaceEnded)

    def save(self, svg: str) -> str:
        race = self.snapshot()
        files = {suffix: race_document(race, suffix) for suffix in (".json", ".md")}
        return save_here("race", files | {".svg": svg}, self._recorder)

    def scores(self) -> tuple[ev.Scored, ...]:
        """For the `scores` of a later plan with the same lanes and text. Empty unless every lane has one."""
        found = [self._scores.get(index) for index in range(len(self._plan.loads))]
        if not all(scored and scored.quality for scored in found):
            return ()
        return tuple(scored for scored in (*found, self._rescored) if isinstance(scored, ev.Scored))

    def _race(self, prompt: str, stopping: threading.Event) -> None:
        plan = self._plan
        started = ev.RaceStarted(time.monotonic(), prompt, plan.labels, plan.settings.max_tokens, plan.max_kl)
        self.publish(started)
        for index, load in enumerate(plan.loads):
            self.publish(ev.LaneStarted(time.monotonic(), index))
            with contextlib.suppress(WorkerFailed), self._loaded(load, stopping) as worker:
                self._lane(index, prompt, worker)

    def _lane(self, index: int, prompt: str, worker: BlockingWorker) -> None:
        self.publish(ev.Asked(time.monotonic(), prompt))
        worker.request(Generate(prompt, self._plan.settings), ev.RunEnded)
        worker.wait_for_sample()
        self.publish(ev.ScoringStarted(time.monotonic(), self.snapshot().lanes[index].departs_at))
        if self._plan.text is not None:
            self._score(index, self._plan.text, worker)

    def _score(self, index: int, text: str, worker: BlockingWorker) -> None:
        reference = self._scores.get(0)
        if index in self._scores:
            self.publish(replace(self._scores[index], t=time.monotonic()))
        elif index and not (reference and reference.quality):
            why = reference.missing if reference else "The reference gave no logits to compare with."
            self.publish(ev.Scored(time.monotonic(), None, why))
        else:
            scored = worker.request(Score(text, path_for_workers(self._text_logits), index == 0), ev.Scored)
            if isinstance(scored, ev.Scored):
                self._scores[index] = scored
        if index == 0:
            self._answer_logits.truncate(0)
            self._measure_floor(text, worker)
        scored_now = self._scores.get(index)
        if scored_now and scored_now.quality and (index == 0 or self._reference_answered):
            worker.request(
                Compare(path_for_workers(self._answer_logits), is_reference=index == 0), ev.Compared
            )

    def _measure_floor(self, text: str, worker: BlockingWorker) -> None:
        """Score the reference against itself, if its engine gives other logits on each run."""
        lane = self.snapshot().lanes[0]
        if not (lane.quality and lane.run) or engine_spec(lane.run.model.engine).repeatable:
            return
        if self._rescored:
            self.publish(replace(self._rescored, t=time.monotonic()))
        else:
            self._rescored = worker.request(
                Score(text, path_for_workers(self._text_logits), False), ev.Scored
            )

    @property
    def _reference_answered(self) -> bool:
        stored = os.fstat(self._answer_logits.fileno()).st_size
        return self.snapshot().lanes[0].finished_run is not None and stored > 0
