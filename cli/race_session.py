"""Running a race's lanes one after another, each in a fresh worker."""

import contextlib
import os
import tempfile
import threading
import time
from functools import partial
from typing import BinaryIO

from gputop_llm.cli.export import save_here
from gputop_llm.cli.job import Errand, Job, Listener, Stopped, WorkerFailed
from gputop_llm.cli.journal import Journal
from gputop_llm.cli.race_export import race_file
from gputop_llm.cli.race_plan import RacePlan
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Compare, Generate, Score
from gputop_llm.core.folds.race import RaceSnapshot, RaceState
from gputop_llm.engines.process.client import WorkerClient
from gputop_llm.models.storage import cache_dir


def _nameless_file() -> BinaryIO:
    """No name is left behind, however the program ends. /tmp is often RAM, so it is the last resort."""
    with contextlib.suppress(OSError):
        cache_dir().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_dir())
    return tempfile.TemporaryFile()


def _path_for_workers(file: BinaryIO) -> str:
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


class RaceSession(Job[RaceSnapshot]):
    def __init__(
        self,
        plan: RacePlan,
        after: WorkerClient | None = None,
        listener: Listener | None = None,
        journal: Journal | None = None,
    ) -> None:
        self._plan = plan
        # The text's scores do not depend on the prompt, so a new race reuses them.
        self._scores: dict[int, ev.Scored] = {}
        self._rescored: ev.Event | None = None
        self._text_logits, self._answer_logits = _nameless_file(), _nameless_file()
        super().__init__(RaceState(), after, listener, journal)

    def race(self, prompt: str) -> None:
        self._begin(partial(self._race, prompt))

    def save(self, svg: str) -> str:
        race = self.snapshot()
        files = {suffix: race_file(race, suffix) for suffix in (".json", ".md")}
        return save_here("race", files | {".svg": svg}, self._journal)

    def _serve(self) -> None:
        with self._text_logits, self._answer_logits:
            super()._serve()

    def _race(self, prompt: str, stopping: threading.Event) -> None:
        plan = self._plan
        self._publish(ev.RaceStarted(time.monotonic(), prompt, plan.labels, plan.settings.max_tokens))
        with contextlib.suppress(Stopped):
            for index, load in enumerate(plan.loads):
                self._publish(ev.LaneStarted(time.monotonic(), index))
                with contextlib.suppress(WorkerFailed), self._loaded(load, stopping) as errand:
                    self._lane(index, prompt, errand)
        self._publish(ev.RaceEnded(time.monotonic(), stopping.is_set()))

    def _lane(self, index: int, prompt: str, errand: Errand) -> None:
        self._publish(ev.Asked(time.monotonic(), prompt))
        errand.do(Generate(prompt, self._plan.settings), ev.RunEnded)
        errand.until(ev.Sample, patience=2)  # However short the run, its memory is read once.
        self._publish(ev.ScoringStarted(time.monotonic(), self.snapshot().lanes[index].departs_at))
        if self._plan.text is not None:
            self._score(index, self._plan.text, errand)

    def _score(self, index: int, text: str, errand: Errand) -> None:
        reference = self._scores.get(0)
        if index in self._scores:
            self._publish(self._scores[index])
        elif index and not (reference and reference.quality):
            why = reference.missing if reference else "The reference gave no logits to compare with."
            self._publish(ev.Scored(time.monotonic(), None, why))
        else:
            scored = errand.do(Score(text, _path_for_workers(self._text_logits), index == 0), ev.Scored)
            if isinstance(scored, ev.Scored):
                self._scores[index] = scored
        if index == 0:
            self._answer_logits.truncate(0)
            self._measure_floor(text, errand)
        scored_now = self._scores.get(index)
        if scored_now and scored_now.quality and (index == 0 or self._reference_answered):
            errand.do(Compare(_path_for_workers(self._answer_logits), is_reference=index == 0), ev.Compared)

    def _measure_floor(self, text: str, errand: Errand) -> None:
        """ExLlamaV2's kernels add in no fixed order, so its reference is scored again, against itself."""
        lane = self.snapshot().lanes[0]
        if not (lane.quality and lane.run and lane.run.model.engine == "exllamav2"):
            return
        if self._rescored:
            self._publish(self._rescored)
        else:
            self._rescored = errand.do(Score(text, _path_for_workers(self._text_logits), False), ev.Scored)

    @property
    def _reference_answered(self) -> bool:
        stored = os.fstat(self._answer_logits.fileno()).st_size
        return self.snapshot().lanes[0].finished_run is not None and stored > 0
