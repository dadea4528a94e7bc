"""The targets for generating, verdicts, races and predictions."""

import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing

from benchmarks.contenders import (
    MODEL,
    PROGRAM,
    PROMPT,
    BareLoop,
    Dashboard,
    flags,
    model_file,
    run_json,
    run_plain,
)
from benchmarks.race_speed import demo_ratio, scoring_ratios
from benchmarks.ratios import Result, against, median_ratio
from gputop_llm.models.formats.gguf_header import read_gguf
from gputop_llm.models.formats.gguf_shape import gguf_shape

TOKENS = 24
VERDICT_TURNS = 8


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
            result = median_ratio("dashboard / bare loop", against(bare.rate, dashboard.rate, turns), 0.95)
        yield result._replace(
            measured=f"{result.measured}, using {statistics.median(dashboard.cpu_shares):.0%} of a core"
        )


def verdicts(threads: int, _: int) -> Iterator[Result]:
    """A roof is the best that was seen, so these compare it with each model's best turn."""
    files, short = (
        {quant: model_file(MODEL, quant) for quant in ("F16", "Q8_0")},
        ["-p", PROMPT, *flags(threads, TOKENS)],
    )
    turns = [
        {
            quant: run_json(file, *short, "--measure-roofs", "always")["decode"]
            for quant, file in files.items()
        }
        for _ in range(VERDICT_TURNS)
    ]
    roof = max(decode["bandwidth_roof_bytes_s"] for turn in turns for decode in turn.values())
    f16, q8 = (max((turn[quant] for turn in turns), key=lambda decode: decode["bytes_s"]) for quant in files)
    share = f16["bytes_s"] / roof
    measured = f"{f16['bound']}-bound at {share:.0%} of {roof / 1e9:.1f} GB/s"
    yield Result(
        "F16 decode", measured, "memory, 60 to 115%", f16["bound"] == "memory" and 0.6 <= share <= 1.15
    )
    ratio = q8["bytes_s"] / f16["bytes_s"]
    measured = f"{ratio:.2f} ({q8['bytes_s'] / 1e9:.1f} against {f16['bytes_s'] / 1e9:.1f} GB/s)"
    yield Result("Q8_0 / F16 bytes per second", measured, "0.8 to 1.2", 0.8 <= ratio <= 1.2)

    prefill = run_json(files["F16"], "-p", " the" * 512, *flags(threads, 1))["prefill"]
    measured = f"{prefill['bound']}-bound at {prefill['ceiling_fraction']:.0%}"
    yield Result(f"prefill of {prefill['tokens']} tokens", measured, "compute", prefill["bound"] == "compute")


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
