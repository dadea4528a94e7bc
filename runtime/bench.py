"""Running a bench's cells, with a fresh worker whenever one is lost or its context is too short."""

import contextlib
import threading
import time
from typing import NamedTuple

from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load, Measure
from gputop_llm.core.folds.bench import BenchSnapshot, BenchState, measurements
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.sweep import LONG_BASE, Cell, Limits, Pace, default_cells
from gputop_llm.core.variants import Variant, varied
from gputop_llm.engines.process.client import WorkerClient
from gputop_llm.reports.bench import SUFFIXES, bench_file
from gputop_llm.runtime.base import Listener, Runtime
from gputop_llm.runtime.blocking_worker import BlockingWorker, Stopped, WorkerFailed
from gputop_llm.store.exports import save_here
from gputop_llm.store.measurements import remember
from gputop_llm.store.provenance import now_text, program_version
from gputop_llm.store.recorder import Recorder

DEFAULT_REPEATS = 3
_PILOT = Cell(8, 8)
# A short prompt is read little faster than it is written, so a quick model gets a longer pilot too.
_QUICK_PILOT_S = 2.0


class BenchPlan(NamedTuple):
    load: Load
    cells: tuple[Cell, ...] | None
    """None for the default sweep, which depends on the model's speed."""
    repeats: int = DEFAULT_REPEATS
    limits: Limits = Limits()
    variants: tuple[Variant, ...] = ()
    """Each cell is measured under each of these settings."""


def _largest_cell(cells: tuple[Cell, ...], longest: int | None) -> Cell | None:
    """The one with the largest cache, of those that are short enough to run."""
    allowed = [cell for cell in cells if longest is None or cell.length <= longest]
    return max(allowed, key=lambda cell: cell.batch * cell.length, default=None)


class BenchSession(Runtime[BenchSnapshot]):
    def __init__(
        self,
        plan: BenchPlan,
        after: WorkerClient | None = None,
        listener: Listener | None = None,
        journal: Recorder | None = None,
        api_key: str | None = None,
    ) -> None:
        self._plan, self._recorder = plan, journal
        self._largest: Cell | None = None
        self._in_force = plan.load
        self._open_worker = contextlib.ExitStack()
        super().__init__(
            BenchState(), (journal.add_from_job if journal else None, listener), after=after, api_key=api_key
        )
        self.open()

    def start(self) -> None:
        self._start_task(self._bench, ev.BenchEnded)

    def save(self, svg: str) -> str:
        bench = self.snapshot()
        files = {suffix: bench_file(bench, suffix) for suffix in SUFFIXES}
        return save_here("bench", files | {".svg": svg}, self._recorder)

    def _bench(self, stopping: threading.Event) -> None:
        plan = self._plan
        self.publish(
            ev.BenchStarted(
                time.monotonic(), plan.load, plan.repeats, plan.limits, program_version(), now_text()
            )
        )
        with contextlib.suppress(Stopped, WorkerFailed), self._open_worker:
            cells = self._load_and_plan(stopping)
            # A cell's rivals follow one another, so that a slow drift of the machine touches them alike.
            variants = plan.variants * len(cells)
            cells = tuple(cell for cell in cells for _ in plan.variants or [()])
            self.publish(ev.Planned(time.monotonic(), cells, variants))
            for index, cell in enumerate(cells):
                self.publish(ev.CellStarted(time.monotonic(), index))
                try:
                    self._measure(cell, varied(plan.load, variants[index] if variants else ()), stopping)
                except WorkerFailed as failure:
                    if failure.fatal:
                        self._open_worker.close()
        remember(measurements(self.snapshot()))

    def _load_and_plan(self, stopping: threading.Event) -> tuple[Cell, ...]:
        plan = self._plan
        self._largest = _largest_cell(plan.cells or (), plan.load.context)
        worker = self._load_first(stopping)
        cells = plan.cells or default_cells(self._pilot(worker), plan.repeats, self._longest)
        # Only now is it known which cells will run, and an automatic split must leave room for them.
        foreseen, self._largest = self._largest, _largest_cell(cells, self._longest)
        if self._largest != foreseen and self._is_split_automatically:
            self._load(self._in_force, stopping)
        return cells

    def _load_first(self, stopping: threading.Event) -> BlockingWorker:
        """With the first settings that load. Those before them fail again in their own rows."""
        *earlier, last = [varied(self._plan.load, variant) for variant in self._plan.variants or [()]]
        for self._in_force in earlier:
            with contextlib.suppress(WorkerFailed):
                return self._load(self._in_force, stopping)
        self._in_force = last
        return self._load(last, stopping)

    @property
    def _is_split_automatically(self) -> bool:
        load, model = self._in_force, self._model
        by_hand = load.gpu_split or load.tensor_parallel
        return model.engine == "exllamav2" and len(model.gpus) > 1 and not by_hand

    def _load(self, load: Load, stopping: threading.Event, cell: Cell | None = None) -> BlockingWorker:
        self._open_worker.close()
        return self._open_worker.enter_context(
            self._loaded(replace(load, room_for=self._largest), stopping, cell)
        )

    def _measure(self, cell: Cell, load: Load, stopping: threading.Event) -> None:
        worker = self._blocking_worker
        if refusal := self._refusal(cell):
            self.publish(ev.Failed(time.monotonic(), refusal, bad_input=True))
            if worker:
                worker.wait_for(ev.Failed)  # Taken from the inbox here, or the next cell would find it.
            return
        if worker is None or load != self._in_force:
            worker, self._in_force = self._load(load, stopping), load
        if cell.length > self._model.context and not self._model.server:
            worker = self._load(replace(load, context=cell.length), stopping, cell)
        worker.request(Measure(cell, self._plan.repeats), ev.CellEnded)
        worker.wait_for_sample()

    @property
    def _model(self) -> ModelInfo:
        model = self.snapshot().model
        assert model
        return model

    @property
    def _longest(self) -> int | None:
        model = self._model
        if model.server:
            return self._plan.load.context or model.known_context
        return self._plan.load.context or (model.shape.trained_context if model.shape else None)

    def _refusal(self, cell: Cell) -> str | None:
        if self._longest is None or cell.length <= self._longest:
            return None
        limit = "the server allows" if self._model.server else "the model was trained for"
        limit = "--context is" if self._plan.load.context else limit
        return (
            f"A stream needs {cell.length:,} tokens of context, and {limit} {self._longest:,}. Shorten the "
            "cell."
        )

    def _pilot(self, worker: BlockingWorker) -> Pace:
        self.publish(ev.Progress(time.monotonic(), "Sizing the sweep"))
        pace = None
        for cell in (_PILOT, Cell(32, 4), replace(LONG_BASE, gen_tokens=8)):
            if pace is None or (
                pace.seconds(cell, 1) < _QUICK_PILOT_S and cell.length <= (self._model.context or cell.length)
            ):
                worker.request(Measure(cell, 1), ev.CellEnded)
                pace = self.snapshot().pace
        if pace is None:
            self.publish(
                failure := ev.Failed(time.monotonic(), "The model gave no tokens to time. Try `run`.")
            )
            raise WorkerFailed(failure)
        return pace
