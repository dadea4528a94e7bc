"""What the screens need from whoever runs them. No call may block, unless it says so."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from gputop_llm.core.folds.bench import BenchSnapshot
    from gputop_llm.core.folds.race import RaceSnapshot
    from gputop_llm.core.folds.state import Snapshot
    from gputop_llm.core.folds.tune import TuneSnapshot
    from gputop_llm.core.playback import Playback
    from gputop_llm.core.prompt_count import PromptCount
    from gputop_llm.core.ram_layout import RamLayout
    from gputop_llm.core.readings import GpuProcess
    from gputop_llm.core.reruns import Pair
    from gputop_llm.reports.words.fit import FitReport


class JobController(Protocol):
    def stop(self) -> None: ...
    def close(self) -> None: ...
    def save(self, svg: str) -> str:
        """Says what was saved, or raises Problem."""


class RaceController(JobController, Protocol):
    def snapshot(self) -> RaceSnapshot: ...
    def race(self, prompt: str) -> None: ...


class BenchController(JobController, Protocol):
    def snapshot(self) -> BenchSnapshot: ...
    def start(self) -> None: ...


class Controller(Protocol):
    def snapshot(self) -> Snapshot: ...
    def on_next_change(self, wake: Callable[[], object]) -> None:
        """Has `wake` called once, on any thread, as soon as there is more than the last snapshot held."""

    def ready_made(self, model: str) -> dict[str, str]:
        """A few words on each quantization that the hub lists, by name. It waits, and may raise Problem."""

    def cached_models(self) -> list[str]: ...
    def local_servers(self) -> dict[str, str]:
        """A few words on each, by address."""

    def load(self, model: str) -> None: ...
    def load_unchecked(self, context: int | None, layout: RamLayout | None = None) -> None: ...
    def predict(self, fields: dict[str, str]) -> FitReport:
        """It may wait, and so is called on a thread."""

    def check_model(self, model: str) -> None:
        """Raises Problem. It waits too."""

    def send(self, typed: str) -> None:
        """Raises Problem if a file in the prompt cannot be read."""

    def take_unsent(self) -> list[str]:
        """The prompts that `send` took, and that a stop, a reload or a failure then dropped."""

    def count(self, typed: str) -> PromptCount | None:
        """None until the next change, if the worker is counting."""

    def history(self) -> list[str]: ...
    def settings(self) -> dict[str, str]: ...
    def adjust(self, **changes: object) -> bool:
        """Returns whether the model reloads, or raises Problem."""

    def side_by_side(self) -> Pair | None: ...
    def save_text(self, kind: str, text: str) -> str: ...
    def rerun(self) -> None: ...
    def clear(self) -> None: ...
    def probe(self) -> None: ...
    def break_down(self) -> None: ...
    def signal_process(self, process: GpuProcess, number: int) -> None:
        """Raises Problem if the signal was not sent."""

    def open_race(self, arguments: str) -> RaceController: ...
    def open_bench(self, arguments: str) -> BenchController: ...
    def stop(self) -> None: ...
    def save(self) -> str: ...


class Player(Protocol):
    def playback(self) -> Playback: ...
    def snapshot(self) -> Snapshot: ...
    def race(self) -> RaceSnapshot: ...
    def bench(self) -> BenchSnapshot: ...
    def tune(self) -> TuneSnapshot: ...
    def toggle(self) -> None: ...
    def faster(self, factor: float) -> None: ...
    def seek(self, position: float) -> None: ...


def view_only(snapshot: Callable[[], object]) -> Any:
    """The controller of a screen whose commanding keys are off."""
    return SimpleNamespace(snapshot=snapshot)
