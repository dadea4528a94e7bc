"""Made-up event streams, for testing the fold and the screens. No figure here is a measurement."""

from typing import ClassVar

from msgspec.structs import replace

from benchmarks.published import on_card, shape_of
from gputop_llm.cli.dashboard_controller import DashboardController
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load, Settings
from gputop_llm.core.errors import BadInput
from gputop_llm.core.fit.cards import Card
from gputop_llm.core.folds.bench import BenchState
from gputop_llm.core.folds.race import RaceState
from gputop_llm.core.folds.state import State
from gputop_llm.core.prompt_count import PromptCount
from gputop_llm.core.quality import Quality, TokenDiff
from gputop_llm.core.readings import Gpu, GpuProcess, Host
from gputop_llm.core.reruns import Attempt, latest_pair
from gputop_llm.core.sweep import Cell, Limits
from gputop_llm.core.trial import Stream
from gputop_llm.models.outline import read_outline

GIB = 2**30
PID = 4242
LLAMA_8B = shape_of("Llama 3 8B", "Q4_K_M")
HOST = Host("Test CPU", 16, 9.0, 20 * GIB, 128 * GIB, None, 100.0, 2 * GIB)
WORDS = [
    "The",
    " roofline",
    " model",
    " compares",
    " the",
    " work",
    " done",
    " with",
    " the",
    " bytes",
    " moved",
    ".",
]


def model(card="RTX 4090", shape=LLAMA_8B, **changes):
    info = on_card(shape, card)
    place = replace(info.placements[0], device="GPU-0")
    fixed = {
        "name": "Llama-3-8B",
        "format": "Q4_K_M",
        "placements": (place,),
        "engine_reason": "it runs GGUF models",
    }
    return replace(info, **fixed | changes)


def gpu(index=0, **changes):
    usual = Gpu(
        index,
        f"GPU-{index}",
        "NVIDIA GeForce RTX 4090",
        memory_used_bytes=7 * GIB,
        memory_total_bytes=24 * GIB,
        busy_pct=97,
        power_w=300.0,
        power_limit_w=450.0,
        temperature_c=61,
        sm_clock_mhz=1500,
        sm_clock_max_mhz=2000,
        throttle=(),
        processes=(GpuProcess(PID, "python", "user", 6 * GIB),),
    )
    return replace(usual, **changes)


class Scene:
    """A State with a clock, which also stands in for the dashboard's controller."""

    def __init__(self, info=None, gpus=None):
        self.state, self.t, self.calls = State(), 0.0, []
        self.gpus = (gpu(),) if gpus is None else tuple(gpus)
        self.host, self._sampled = HOST, 0.0
        self.sample()
        if info:
            self.emit(ev.LoadStarted, info.name)
            self.emit(ev.Loaded, info, PID)

    def emit(self, kind, *fields, **named):
        self.state.apply(kind(self.t, *fields, **named))

    def sample(self):
        self._sampled = self.t
        self.emit(ev.Sample, self.gpus, self.host, None if self.gpus else "no NVIDIA driver is installed")

    def wait(self, seconds):
        end = self.t + seconds
        while self._sampled + 0.5 <= end:
            self.t = self._sampled + 0.5
            self.sample()
        self.t = end

    def start(self, prompt="Explain the roofline model", tokens=1024, seconds=0.12, cached=0):
        self.emit(ev.Asked, prompt)
        self.emit(ev.RunStarted, tokens)
        self.wait(seconds)
        self.emit(ev.Prefilled, tokens - cached, cached, seconds)
        self.emit(ev.Token, "")

    def decode(self, count, tok_s):
        for position in range(count):
            self.wait(1 / tok_s)
            self.emit(
                ev.Token, WORDS[position % len(WORDS)] + " " * (position % len(WORDS) == len(WORDS) - 1)
            )

    def run(self, count=400, tok_s=128.0, **start):
        self.start(**start)
        self.decode(count, tok_s)
        self.emit(ev.RunEnded, "length")
        return self.snapshot().run

    def snapshot(self):
        return self.state.snapshot()

    def open_race(self, arguments):
        if "--" not in arguments:
            raise BadInput("too few lanes")
        self.calls.append(("open_race", arguments))
        return RaceScene()

    def open_bench(self, arguments):
        self.calls.append(("open_bench", arguments))
        return BenchScene([Cell()]).finish()

    def local_servers(self):
        return {"localhost:8000": "vLLM of user, running"} if self.gpus[1:] else {}

    def predict(self, fields):
        return DashboardController.predict(self, fields)

    _own_cards: ClassVar = {
        "Test CPU": Card("CPU", 128 * GIB, None, vendor="", memory="RAM", reported_bytes=128 * GIB)
    }
    _own_cards_t = float("inf")
    _outline = staticmethod(read_outline)

    def send(self, typed):
        self.calls.append(("ask", typed))

    def count(self, typed):
        return PromptCount(len(typed), True, 8192)

    def take_unsent(self):
        return []

    def history(self):
        return []

    def check_model(self, name):
        if "typo" in name:
            raise BadInput(f"No model at '{name}'.")

    def side_by_side(self):
        return latest_pair([Attempt(run, Load("model"), Settings(), 0.005) for run in self.snapshot().runs])

    def ready_made(self, model):
        return {f"{model}-GGUF:Q4_K_M": "GGUF, 1,200 downloads", f"{model}-exl2@4.0bpw": "EXL2, 30 downloads"}

    def cached_models(self):
        return ["acme/small-model", "acme/large-model@4.0bpw"]

    def __getattr__(self, command):
        assert command in (
            "load",
            "load_unchecked",
            "save_text",
            "rerun",
            "clear",
            "probe",
            "break_down",
            "stop",
            "race",
            "close",
            "save",
            "signal_process",
        )
        return lambda *arguments: self.calls.append((command, *arguments))


def quality(kl, agreement):
    return Quality(765, kl, kl / 20, 6 * kl, kl, agreement, 0.008 * (kl > 0), 9.3 * (1 + kl), 0.9)


class RaceScene(Scene):
    """Lanes are added one by one; `end` finishes the race."""

    def __init__(self, labels=("F16", "Q4_K_M")):
        super().__init__()
        self.state, self._next = RaceState(), 0
        self.emit(ev.RaceStarted, "Explain the roofline model", tuple(labels), 100)

    def begin_lane(self, quant="Q4_K_M"):
        self.emit(ev.LaneStarted, self._next)
        self._next += 1
        self.emit(ev.LoadStarted, quant)
        self.emit(ev.Loaded, model(shape=shape_of("Llama 3 8B", quant), format=quant), PID)

    def lane(self, quant, tok_s, scored=None, departs=None, jitter=0.0, missing=None):
        self.begin_lane(quant)
        self.start(tokens=20, seconds=0.02)
        for position in range(99):
            self.wait((1 + jitter * (-1) ** (position // 12)) / tok_s)
            self.emit(
                ev.Token,
                " instead" if position + 1 == departs else " " + WORDS[position % len(WORDS)].strip(),
            )
        self.emit(ev.RunEnded, "length")
        self.sample()
        self.emit(ev.ScoringStarted)
        self.emit(ev.Scored, scored, missing)
        if scored and scored.kl_mean:
            ours, theirs = ((" model", 0.6), ("\n", 0.3)), ((" instead", 0.5), (" model", 0.4))
            diffs = (
                TokenDiff(0.9 if n == departs else n % 7 / 50, n != departs, ours, theirs) for n in range(100)
            )
            self.emit(ev.Compared, tuple(diffs))
        return self

    def end(self):
        self.emit(ev.RaceEnded, False)
        return self


class BenchScene(Scene):
    """A step takes 8 ms until arithmetic, at 0.2 ms a stream, takes longer."""

    def __init__(self, cells, limits=None, repeats=3, info=None):
        super().__init__()
        self.state, self.cells, self.repeats, self._next = BenchState(), cells, repeats, 0
        self.emit(
            ev.BenchStarted, Load("model"), repeats, limits or Limits(), "0.1.0", "2026-01-01T00:00:00Z"
        )
        self.emit(ev.Loaded, info or model(), PID)
        self.emit(ev.Planned, tuple(cells))

    def begin_cell(self):
        self.emit(ev.CellStarted, self._next)
        self.emit(ev.WarmedUp)
        self._next += 1
        return self.cells[self._next - 1]

    def cell(self, slowdowns=(1, 1.02, 0.98)):
        cell = self.begin_cell()
        for slowdown in slowdowns:
            sent, step = self.t, slowdown * max(0.008 + cell.depth * 2e-7, cell.batch * 0.0002)
            first = sent + cell.batch * cell.prompt_tokens / 8000
            arrivals = tuple(first + step * n for n in range(cell.gen_tokens))
            self.wait(arrivals[-1] - sent)
            self.emit(
                ev.Measured,
                (Stream(sent, cell.prompt_tokens, cell.depth, cell.gen_tokens, arrivals),) * cell.batch,
            )
        return self

    def finish(self):
        while self._next < len(self.cells):
            self.cell()
        self.emit(ev.BenchEnded, False)
        return self
