"""The targets for generating, races and predictions."""

import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing

from benchmarks.contenders import (
    MODEL,
    PROGRAM,
    BareLoop,
    Dashboard,
    model_file,
    run_plain,
)
from benchmarks.race_speed import demo_ratio, scoring_ratios
from benchmarks.ratios import Result, against, median_ratio
from gputop_llm.models.formats.gguf_header import read_gguf
from gputop_llm.models.formats.gguf_shape import gguf_shape

TOKENS = 24


def overhead(threads: int, turns: int) -> Iterator[Result]:
    model, stopwatch = model_file(MODEL, "F16"), []

    def run() -> float:
        reported, seen = run_plain(model, threads, TOKENS)
        stopwatch.append(reported / seen)
        return reported

    with closing(BareLoop(model, threads, TOKENS)) as bare:
        bare.rate()
        yield median_ratio("run / bare loop", against(bare.rate, run, turns), 0.98)
        yield median_ratio("reported / stopwatch", stopwatch, 0.98, 1.02)
        with closing(Dashboard(model, threads, TOKENS)) as dashboard:
            result = median_ratio("dashboard / bare loop", against(bare.rate, dashboard.rate, turns), 0.99)
        yield result._replace(
            measured=f"{result.measured}, using {statistics.median(dashboard.cpu_shares):.0%} of a core"
        )


def race(threads: int, _: int) -> Iterator[Result]:
    # The fastest format leaves the scoring arithmetic the largest share.
    ratios = list(scoring_ratios(model_file(MODEL, "Q4_0"), threads, 10))
    yield median_ratio("scoring / bare passes", ratios, 0, 1.3)
    # The first turn is the first demo, which may install, convert and measure the roofs.
    ratios = [demo_ratio(model_file(MODEL, "F16"), threads) for _ in range(8)][1:]
    yield median_ratio("second demo's first token / bare load", ratios, 0, 5)


def headers(*_: int) -> Iterator[Result]:
    file, started = model_file(MODEL, "F16"), time.perf_counter()
    gguf_shape(read_gguf(file))
    seconds = time.perf_counter() - started
    yield Result("shape from a GGUF header", f"{seconds:.3f} s", "under 0.3 s", seconds < 0.3)


def fit(*_: int) -> Iterator[Result]:
    def seconds(*arguments: str) -> float:
        started = time.perf_counter()
        subprocess.run([*PROGRAM, *arguments], stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - started

    ratios = against(lambda: seconds("--version"), lambda: seconds("fit", "llama-3-70b"), 30)
    yield median_ratio("fit over the whole catalogue / --version", ratios, 0, 3)
