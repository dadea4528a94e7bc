"""The main screen's panels about the model, and what each is redrawn for."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace
from textual.app import ComposeResult
from textual.containers import Container

from gputop_llm.core.folds.state import Snapshot
from gputop_llm.tui.monitor.view import charted_gpu, shown_gpus
from gputop_llm.tui.monitor.widget import Monitor
from gputop_llm.tui.panels import (
    draw_analysis,
    draw_charts,
    draw_devices,
    draw_runs,
    draw_traffic,
    draw_verdict,
)
from gputop_llm.tui.screens.live import LiveScreen
from gputop_llm.tui.widgets.panel import Drawing, Panel
from gputop_llm.tui.widgets.transcript import Transcript

# The lowest charts, the output's title and three lines of it.
_ROWS_FOR_BOTH = 8


def sampled(snapshot: Snapshot) -> object:
    return snapshot.sample and snapshot.sample.t, snapshot.status


def _verdicts(snapshot: Snapshot) -> object:
    """The figures move with the samples, not with every token: steadier to read, and less to send."""
    run = snapshot.run
    stage = run and (run.number, run.prefilled_tokens, min(run.generated_tokens, 2))
    return sampled(snapshot), snapshot.progress, stage, len(snapshot.turns)


class _ChartsAndOutput(Container):
    """The charts give way when advice, a message or a long prompt leaves too few rows for both."""

    def on_resize(self) -> None:
        self.set_class(self.size.height < _ROWS_FOR_BOTH, "cramped")


class ModelPanels:
    def __init__(self, screen: LiveScreen, monitor: Monitor) -> None:
        """The monitor holds the choice of GPUs."""
        self._screen, self._monitor = screen, monitor

    def compose(self, transcript: Transcript) -> ComposeResult:
        yield Panel(draw_verdict.header, "header", _verdicts)
        yield Panel(draw_traffic.traffic, "traffic", lambda s: (s.traffic, s.model, s.run is None))
        with Container(id="verdicts"):
            yield Panel(draw_verdict.decode, "decode", _verdicts)
            yield Panel(draw_verdict.prefill, "prefill", _verdicts)
        with _ChartsAndOutput(id="middle"):
            with Container(id="charts"):
                yield Panel(
                    partial(draw_charts.speed, blocks=self._monitor.view.blocks), "chart-speed", sampled
                )
                for chart in (draw_charts.use, draw_charts.memory, draw_charts.power):
                    yield Panel(partial(self._draw_chart, chart), f"chart-{chart.__name__}", self._chart_news)
            yield transcript
            with Container(id="analysis"):
                yield Panel(draw_analysis.roofline, "roofline", _verdicts)
                yield Panel(draw_analysis.timeline, "timeline", _verdicts)
                yield Panel(draw_devices.memory, "memory", sampled)
        yield Panel(partial(draw_runs.runs, most=3), "runs", lambda snapshot: snapshot.runs[-1:])
        yield Panel(self._draw_devices, "devices", lambda snapshot: (sampled(snapshot), snapshot.failure))

    def _chart_news(self, snapshot: Snapshot) -> object:
        return sampled(snapshot), self._monitor.view.gpu

    def _draw_chart(
        self,
        chart: Callable[[Snapshot, int, int, bool], Drawing],
        snapshot: Snapshot,
        width: int,
        height: int,
    ) -> Drawing:
        view = self._monitor.view
        gpu = charted_gpu(snapshot, view)
        return chart(draw_charts.on_card(snapshot, gpu) if gpu else snapshot, width, height, view.blocks)

    def chosen_gpus(self, snapshot: Snapshot) -> Snapshot:
        """Without the GPUs that `--only` leaves out."""
        gpus = shown_gpus(snapshot, self._monitor.view)
        return (
            replace(snapshot, sample=replace(snapshot.sample, gpus=gpus))
            if snapshot.sample and gpus
            else snapshot
        )

    def _draw_devices(self, snapshot: Snapshot, width: int, _: int) -> Drawing:
        height = self._screen.app.size.height
        model, tiny, short = snapshot.model, height < 22, self._screen.size_flags()["short"]
        if snapshot.status == "empty":
            rows = height - (5 if short else 11) - (3 if snapshot.failure else 0)
        elif model and model.server and not snapshot.turns:
            rows = height - (10 if short else 13 if tiny else 17)
        else:
            rows = (height - 15) // 3
        rows = max(1 if height < 16 else 2, rows)
        return draw_devices.devices(self.chosen_gpus(snapshot), width, rows)


def page_news(snapshot: Snapshot) -> object:
    """For the pages that the keys open: all but the tokens between two samples."""
    return (
        _verdicts(snapshot),
        snapshot.model,
        snapshot.runs[-1:],
        snapshot.probe,
        snapshot.failure,
        snapshot.traffic,
    )
