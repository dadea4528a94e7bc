"""Running a bench's cells, with a fresh worker whenever one is lost or its context is too short."""

import contextlib
import threading
import time

from msgspec.structs import replace

from gputop_llm.cli.bench_export import SUFFIXES, bench_file
from gputop_llm.cli.bench_plan import BenchPlan
from gputop_llm.cli.export import save_here
from gputop_llm.cli.job import Errand, Job, Listener, Stopped, WorkerFailed
from gputop_llm.cli.journal import Journal
from gputop_llm.cli.measurements import remember
from gputop_llm.cli.output import now_text, program_version
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load, Measure
from gputop_llm.core.folds.bench import BenchSnapshot, BenchState
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.sweep import LONG_BASE, Cell, Pace, default_cells
from gputop_llm.engines.process.client import WorkerClient
from gputop_llm.reports.words.bench import measurements

_PILOT = Cell(8, 8)
# A short prompt is read little faster than it is written, so a quick model gets a longer pilot too.
_QUICK_PILOT_S = 2.0


def _largest_cell(cells: tuple[Cell, ...], longest: int | None) -> Cell | None:
    """The one with the largest cache, of those that are short enough to run."""
    allowed = [cell for cell in cells if longest is None or cell.length <= longest]
    return max(allowed, key=lambda cell: cell.batch * cell.length, default=None)


class BenchSession(Job[BenchSnapshot]):
    def __init__(
        self,
        plan: BenchPlan,
        after: WorkerClient | None = None,
        listener: Listener | None = None,
        journal: Journal | None = None,
    ) -> None:
        self._plan = plan
        self._largest: Cell | None = None
        self._worker = contextlib.ExitStack()
        super().__init__(BenchState(), after, listener, journal)

    def start(self) -> None:
        self._begin(self._bench)

    def save(self, svg: str) -> str:
        bench = self.snapshot()
        files = {suffix: bench_file(bench, suffix) for suffix in SUFFIXES}
        return save_here("bench", files | {".svg": svg}, self._journal)

    def _bench(self, stopping: threading.Event) -> None:
        plan = self._plan
        self._publish(
            ev.BenchStarted(
                time.monotonic(), plan.load, plan.repeats, plan.limits, program_version(), now_text()
            )
        )
        with contextlib.suppress(Stopped, WorkerFailed), self._worker:
            cells = self._load_and_plan(stopping)
            self._publish(ev.Planned(time.monotonic(), cells))
            for index, cell in enumerate(cells):
                self._publish(ev.CellStarted(time.monotonic(), index))
                try:
                    self._measure(cell, stopping)
                except WorkerFailed as failure:
                    if failure.fatal:
                        self._worker.close()
        remember(measurements(self.snapshot()))
        self._publish(ev.BenchEnded(time.monotonic(), stopping.is_set()))

    def _load_and_plan(self, stopping: threading.Event) -> tuple[Cell, ...]:
        plan = self._plan
        self._largest = _largest_cell(plan.cells or (), plan.load.context)
        errand = self._load(plan.load, stopping)
        cells = plan.cells or default_cells(self._pilot(errand), plan.repeats, self._longest)
        # Only now is it known which cells will run, and an automatic split must leave room for them.
        foreseen, self._largest = self._largest, _largest_cell(cells, self._longest)
        if self._largest != foreseen and self._is_split_automatically:
            self._load(plan.load, stopping)
        return cells

    @property
    def _is_split_automatically(self) -> bool:
        load, model = self._plan.load, self._model
        by_hand = load.gpu_split or load.tensor_parallel
        return model.engine == "exllamav2" and len(model.gpus) > 1 and not by_hand

    def _load(self, load: Load, stopping: threading.Event, cell: Cell | None = None) -> Errand:
        self._worker.close()
        return self._worker.enter_context(self._loaded(replace(load, room_for=self._largest), stopping, cell))

    def _measure(self, cell: Cell, stopping: threading.Event) -> None:
        errand, load = self._errand, self._plan.load
        if refusal := self._refusal(cell):
            self._publish(ev.Failed(time.monotonic(), refusal, bad_input=True))
            if errand:
                errand.until(ev.Failed)  # Taken from the inbox here, or the next cell would find it.
            return
        if errand is None:
            errand = self._load(load, stopping)
        if cell.length > self._model.context and not self._model.server:
            errand = self._load(replace(load, context=cell.length), stopping, cell)
        errand.do(Measure(cell, self._plan.repeats), ev.CellEnded)
        errand.until(ev.Sample, patience=2)  # However short the cell, its memory is read once.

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

    def _pilot(self, errand: Errand) -> Pace:
        self._publish(ev.Progress(time.monotonic(), "Sizing the sweep"))
        pace = None
        for cell in (_PILOT, Cell(32, 4), replace(LONG_BASE, gen_tokens=8)):
            if pace is None or (
                pace.seconds(cell, 1) < _QUICK_PILOT_S and cell.length <= (self._model.context or cell.length)
            ):
                errand.do(Measure(cell, 1), ev.CellEnded)
                pace = self.snapshot().pace
        if pace is None:
            self._publish(
                failure := ev.Failed(time.monotonic(), "The model gave no tokens to time. Try `run`.")
            )
            raise WorkerFailed(failure)
        return pace
