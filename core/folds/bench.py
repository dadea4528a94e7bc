"""The fold of a bench: its cells in turn, into one snapshot."""

from msgspec import Struct
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.fit.calibration import Measurement
from gputop_llm.core.fit.structure import Structure
from gputop_llm.core.folds.bench_row import Row, RowTally
from gputop_llm.core.folds.peaks import VramPeaks
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.sweep import Pace
from gputop_llm.core.trial import Stream
from gputop_llm.core.variants import Variant

NOT_RUN = "Not run: the sweep ended first."
# As for the warning that repeats vary.
_NOISY = 0.10


class BenchSnapshot(Struct, frozen=True):
    start: ev.BenchStarted | None = None
    model: ModelInfo | None = None
    rows: tuple[Row, ...] = ()
    current: int | None = None
    progress: ev.Progress | None = None
    failure: ev.Failed | None = None
    """What ended the whole sweep, as opposed to one cell."""
    notice: str | None = None
    pace: Pace | None = None
    elapsed_s: float = 0
    left_s: float | None = None
    running: bool = False
    stopped: bool = False


class BenchState:
    def __init__(self) -> None:
        self._now = BenchSnapshot()
        self._rows: list[Row] = []
        self._variants: tuple[Variant, ...] = ()
        self._tally: RowTally | None = None
        self._pid: int | None = None
        self._vram_peaks = VramPeaks()
        self._t = self._cell_t = 0.0
        # What the finished cells really took, and what the pace said of them.
        self._spent_s = self._foreseen_s = 0.0

    def apply(self, event: ev.Event) -> None:
        if isinstance(event, ev.BenchStarted):
            self._now, self._rows, self._t = BenchSnapshot(event, running=True), [], event.t
            self._spent_s = self._foreseen_s = 0.0
            self._vram_peaks = VramPeaks()
        now = self._now
        if not now.running or now.start is None:
            return
        self._t = max(self._t, event.t)
        match event:
            case ev.Progress():
                self._now = replace(now, progress=event)
            case ev.Notice():
                self._now = replace(now, notice=event.text)
            case ev.Loaded() | ev.Described():
                self._now, self._pid = replace(now, model=event.model, progress=None), event.worker_pid
            case ev.Planned() if now.current is None:
                self._now = replace(now, failure=None) if event.variants else now  # Other settings loaded.
                self._rows = [Row(cell) for cell in event.cells]
                self._variants = event.variants if len(event.variants) == len(event.cells) else ()
            case ev.CellStarted() if 0 <= event.index < len(self._rows):
                self._end_cell()
                self._now, self._cell_t = replace(now, current=event.index, progress=None), event.t
                self._vram_peaks = VramPeaks()
            case ev.WarmedUp() if now.current is not None and now.model:
                self._tally = RowTally(self._rows[now.current].cell, now.start.limits, now.model, self._pid)
                self._now = replace(now, progress=None)
            case ev.Sample():
                self._vram_peaks.add(event)
                if self._tally:
                    self._tally.sampled(event)
            case ev.CellEnded() if self._tally:
                self._tally.torch_peak_bytes = event.torch_peak_bytes
                self._tally.waited(event.core_wait)
            case ev.Measured():
                self._now = replace(now, pace=_best_pace(now.pace, event.streams))
                if self._tally and now.current is not None:
                    self._tally.measured(event.streams)
                    self._rows[now.current] = self._tally.row()
            case ev.Failed() if now.current is None or event.in_parent:
                self._now = replace(now, failure=self._vram_peaks.explain(event, now.model))
            case ev.Failed() if now.current is not None:
                message = self._vram_peaks.explain(event, now.model).message
                self._rows[now.current] = Row(self._rows[now.current].cell, error=message)
                self._tally = None
            case ev.BenchEnded():
                self._end_cell()
                self._rows = [
                    row if row.repeats or row.error else Row(row.cell, error=NOT_RUN) for row in self._rows
                ]
                self._now = replace(now, running=False, stopped=event.stopped, current=None, progress=None)

    def _end_cell(self) -> None:
        now, tally = self._now, self._tally
        self._tally = None
        if tally is None or now.current is None or now.start is None:
            return
        row = tally.row()
        if row.repeats and tally.repeats < now.start.repeats:
            cut = f"Stopped after {tally.repeats} of {now.start.repeats} repeats."
            row = replace(row, warnings=(*row.warnings, cut))
        self._rows[now.current] = row
        if now.pace:
            self._spent_s += self._t - self._cell_t
            self._foreseen_s += now.pace.seconds(row.cell, now.start.repeats)

    def snapshot(self) -> BenchSnapshot:
        now, left = self._now, None
        if now.start is None:
            return now
        if now.pace and now.current is not None:
            scale = self._spent_s / self._foreseen_s if self._foreseen_s else 1
            this, *later = (
                scale * now.pace.seconds(row.cell, now.start.repeats) for row in self._rows[now.current :]
            )
            left = max(0.0, this - (self._t - self._cell_t)) + sum(later)
        varied = [replace(row, variant=each) for row, each in zip(self._rows, self._variants, strict=False)]
        return replace(now, rows=tuple(varied or self._rows), elapsed_s=self._t - now.start.t, left_s=left)


def _best_pace(known: Pace | None, streams: tuple[Stream, ...]) -> Pace | None:
    good = [stream for stream in streams if stream.arrivals and not stream.error]
    if not good:
        return known
    # Without a count, a short prompt's length is assumed; the pace only ever feeds estimates.
    tokens = sum(stream.prefilled or 32 for stream in good)
    prompt_token_s = max(stream.ttft_s for stream in good) / tokens
    step_s = min(1 / stream.tok_s if stream.tok_s else stream.ttft_s for stream in good)
    if known:
        return Pace(min(known.prompt_token_s, prompt_token_s), min(known.step_s, step_s))
    return Pace(prompt_token_s, step_s)


def _is_trustworthy(row: Row) -> bool:
    """A busy card sits at its power cap by design; any other throttling passes."""
    throttled = set(row.decode.phase.conditions.throttle) - {"power cap"}
    return not row.disturbed and not throttled and (row.decode.total.spread or 0) <= _NOISY


def measurements(bench: BenchSnapshot) -> list[Measurement]:
    """The cells that can calibrate a prediction: one stream, one local device, undisturbed and steady."""
    model = bench.model
    if model is None or model.server or model.shape is None or len(model.placements) != 1:
        return []
    load = bench.start.load if bench.start else None
    # A prediction is for the usual settings.
    is_tuned = load and (load.chunk or load.prefill_threads or load.flash_attn == "off")
    if is_tuned or any(row.variant for row in bench.rows):
        return []
    found = []
    for row in bench.rows:
        prefill, decode = row.prefill.phase, row.decode.phase
        if row.cell.batch == 1 and _is_trustworthy(row) and decode.demand and decode.tok_s and prefill.demand:
            measurement = Measurement(
                device=model.placements[0].name,
                engine=model.engine,
                threads=None if model.gpus else model.threads,
                model=f"{model.name} {model.format}",
                layers=len(model.shape.layers),
                bits=model.shape.bits_per_weight or 16,
                step=decode.demand.work.times(1 / decode.tokens),
                decode_tok_s=decode.tok_s,
                prompt=prefill.demand.work,
                prompt_tokens=prefill.tokens,
                structure=Structure.of(model.shape),
                chunk=model.prefill_chunk,
                prefill_tok_s=prefill.tok_s if (row.prefill.total.spread or 0) <= _NOISY else None,
                repeats=row.repeats,
            )
            found.append(measurement)
    return found
