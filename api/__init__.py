"""gputop-llm as a library: a function for each command. docs/library.md is the manual.

The interface is `__all__`, the command line and the stored formats. Every other name is internal.
"""

import importlib

from gputop_llm.old_imports import hook

TYPE_CHECKING = False  # Importing `typing` for it would slow every command's start.
if TYPE_CHECKING:
    from gputop_llm.calls.bench import bench
    from gputop_llm.calls.compare import compare
    from gputop_llm.calls.demo import demo
    from gputop_llm.calls.fit import fit
    from gputop_llm.calls.gpus import gpus
    from gputop_llm.calls.race import race
    from gputop_llm.calls.replay import replay
    from gputop_llm.calls.run import run
    from gputop_llm.calls.traffic import traffic
    from gputop_llm.calls.tune import tune
    from gputop_llm.calls.watch import watch
    from gputop_llm.core.errors import BadInput, Interrupted, Problem
    from gputop_llm.results.base import Result
    from gputop_llm.results.bench import BenchResult, CompareResult
    from gputop_llm.results.demo import DemoResult
    from gputop_llm.results.fit import FitResult
    from gputop_llm.results.gpus import GpusResult, WatchResult
    from gputop_llm.results.run import DashboardResult, RaceResult, RunResult
    from gputop_llm.results.traffic import TrafficResult
    from gputop_llm.results.tune import TuneResult

__all__ = [
    "BadInput",
    "BenchResult",
    "CompareResult",
    "DashboardResult",
    "DemoResult",
    "FitResult",
    "GpusResult",
    "Interrupted",
    "Problem",
    "RaceResult",
    "Result",
    "RunResult",
    "TrafficResult",
    "TuneResult",
    "WatchResult",
    "bench",
    "compare",
    "demo",
    "fit",
    "gpus",
    "race",
    "replay",
    "run",
    "traffic",
    "tune",
    "watch",
]  # fmt: skip

# A function lives in the module of `calls` that has its name.
_CLASSES = {
    "core.errors": ("BadInput", "Interrupted", "Problem"),
    "results.base": ("Result",),
    "results.bench": ("BenchResult", "CompareResult"),
    "results.demo": ("DemoResult",),
    "results.fit": ("FitResult",),
    "results.gpus": ("GpusResult", "WatchResult"),
    "results.run": ("DashboardResult", "RaceResult", "RunResult"),
    "results.tune": ("TuneResult",),
    "results.traffic": ("TrafficResult",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import each name when it is first used, so that a command pays only for its own libraries."""
        if name not in __all__:
            raise AttributeError(f"module 'gputop_llm' has no attribute '{name}'")
        home = next((module for module, names in _CLASSES.items() if name in names), f"calls.{name}")
        return getattr(importlib.import_module(f"gputop_llm.{home}"), name)


def __dir__() -> list[str]:
    return __all__


hook.install()
