"""The targets for being light: beside nvitop over 8 stand-in GPUs, under a fast stream, and after a day."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import made_up_recording
from benchmarks.contenders import PROGRAM
from benchmarks.load_speed import paced_server
from benchmarks.ratios import Result, at_most
from benchmarks.rivals import rival
from benchmarks.terminal import Terminal

SIZE = (160, 50)
_DRIVER = Path(__file__).parents[1] / "tests/standins/nvml/libnvidia-ml.c"
# Both programs show it for every GPU, whereas nvitop may leave the names out.
_POWER_LIMIT = "700"
# The charts cost the most once they are full.
_FILLING_S, _MEASURED_S = 120, 40
_START_TURNS = 45
_HOUR, _DAY = 3600, 24 * 3600


class Cost(NamedTuple):
    cpu: float
    """As a share of one core."""
    bytes_s: float
    mib: float


@contextmanager
def eight_gpus(processes: dict[str, str] | None = None) -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", "-o", f"{folder}/libnvidia-ml.so.1", _DRIVER], check=True
        )
        gpus = {"STANDIN_GPUS": ",".join(["h100"] * 8), "STANDIN_VARY": "1"}
        gpus |= processes or {"STANDIN_OTHER_PID": str(os.getpid())}
        yield os.environ | gpus | {"LD_LIBRARY_PATH": folder, "LANG": "C.UTF-8"}


@contextmanager
def forty_processes() -> Iterator[dict[str, str]]:
    """Real, sleeping processes with a trainer's command line, for the stand-in to deal round its GPUs."""
    with ExitStack() as stack:
        pids = []
        for rank in range(40):
            name = f"python train.py --config configs/llama-3-8b.yaml --rank {rank} --steps"
            process = stack.enter_context(subprocess.Popen([name, "600"], executable="sleep"))
            stack.callback(process.kill)
            pids.append(str(process.pid))
        yield {"STANDIN_PIDS": ",".join(pids)}


def _cpu_s(process: psutil.Process) -> float:
    """To the nanosecond: the usual counters tick in hundredths of a second."""
    return (
        sum(
            int(file.read_text().split()[0]) for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat")
        )
        / 1e9
    )


def costs(terminals: list[Terminal], seconds: float) -> list[Cost]:
    """Of each program's own process, over the same stretch of time."""
    processes = [psutil.Process(terminal.process.pid) for terminal in terminals]
    before = [
        (_cpu_s(process), len(terminal.output))
        for process, terminal in zip(processes, terminals, strict=True)
    ]
    started = time.monotonic()
    while (elapsed := time.monotonic() - started) < seconds:
        for terminal in terminals:
            terminal.drain(0.1 / len(terminals))
    return [
        Cost(
            (_cpu_s(process) - cpu) / elapsed,
            (len(terminal.output) - sent) / elapsed,
            process.memory_info().rss / 2**20,
        )
        for process, terminal, (cpu, sent) in zip(processes, terminals, before, strict=True)
    ]


def monitoring(*_: int) -> Iterator[Result]:
    with (
        forty_processes() as pids,
        eight_gpus(pids) as env,
        Terminal([*PROGRAM, "--interval", "1"], *SIZE, env) as ours,
        Terminal([rival("nvitop"), "--interval", "1"], *SIZE, env) as theirs,
    ):
        for terminal in (ours, theirs):
            terminal.wait_for(lambda text: text.count(_POWER_LIMIT) >= 8 and "--rank" in text)
        assert "of 40" in ours.text, ours.text
        costs([ours, theirs], _FILLING_S)
        we, they = costs([ours, theirs], _MEASURED_S)
    yield at_most(
        "monitoring CPU / nvitop's",
        we.cpu / they.cpu,
        0.6,
        "x",
        f"{we.cpu:.2%} against {they.cpu:.2%} of a core",
    )
    detail = f"{we.bytes_s:,.0f} against {they.bytes_s:,.0f} B/s"
    yield at_most("monitoring terminal bytes / nvitop's", we.bytes_s / they.bytes_s, 2, "x", detail)
    yield at_most("monitoring memory", we.mib, 50, " MiB", f"nvitop: {they.mib:.0f} MiB")


def _seconds_until(command: list[str], env: dict[str, str], words: bytes | None) -> float:
    started = time.perf_counter()
    with Terminal(command, *SIZE, env) as terminal:
        while terminal.process.poll() is None and not (words and words in terminal.output):
            terminal.drain(0.002)
            assert time.perf_counter() - started < 60, terminal.text
        assert words in terminal.output if words else terminal.process.returncode == 0, terminal.text
        return time.perf_counter() - started


def _paired_starts(
    env: dict[str, str], ours: list[str], theirs: list[str], words: bytes | None = None
) -> list[tuple[float, float]]:
    """Our seconds and nvitop's, turn by turn."""
    return [
        (
            _seconds_until([*PROGRAM, *ours], env, words),
            _seconds_until([rival("nvitop"), *theirs], env, words),
        )
        for _ in range(_START_TURNS)
    ]


def _medians(turns: list[tuple[float, float]]) -> str:
    we, they = map(statistics.median, zip(*turns, strict=True))
    return f"{we:.2f} against {they:.2f} s"


def starting(*_: int) -> Iterator[Result]:
    with eight_gpus() as env:
        turns = _paired_starts(env | {"STANDIN_GPUS": ",".join(["a100"] * 8)}, ["gpus"], ["-1"])
        ratio = statistics.median(we / they for we, they in turns)
        yield at_most("`gpus` / `nvitop -1`, on cards with no SM counter", ratio, 0.8, "x", _medians(turns))
        turns = _paired_starts(env, ["gpus"], ["-1"])
        more_ms = 1000 * statistics.median(we - they for we, they in turns)
        yield at_most("`gpus` less `nvitop -1`, with the counter", more_ms, 110, " ms", _medians(turns))
        turns = _paired_starts(env, [], [], _POWER_LIMIT.encode())
        ratio = statistics.median(we / they for we, they in turns)
        yield at_most("first frame with readings / nvitop's", ratio, 2, "x", _medians(turns))
        first = _seconds_until(PROGRAM, env | {"STANDIN_INIT_DELAY_S": "5"}, b"quit")
        yield at_most("first frame / a driver that takes 5 s", first / 5, 0.99, "x")


def _key_delay(terminal: Terminal, key: bytes) -> float:
    seen, started = len(terminal.output), time.perf_counter()
    terminal.type(key)
    while key not in terminal.output[seen:]:
        terminal.drain(0.002)
    return time.perf_counter() - started


def streaming(*_: int) -> Iterator[Result]:
    with eight_gpus() as env, paced_server(1000) as url:
        command = [
            *PROGRAM,
            url,
            "-p",
            "Go",
            "--max-tokens",
            "100000",
            "--shape",
            "llama-3-8b:Q4_0",
            "--bandwidth",
            "9000",
            "--tflops",
            "900",
        ]
        for flags, limit in (([], 30), (["--low-bandwidth"], 5)):
            with Terminal([*command, *flags], *SIZE, env) as terminal:
                terminal.wait_for("MEMORY-BOUND")
                terminal.drain(5)
                (worker,) = psutil.Process(terminal.process.pid).children()
                before = _cpu_s(worker)
                (cost,) = costs([terminal], 20)
                engine = (_cpu_s(worker) - before) / 20
                delays = [
                    _key_delay(terminal, key.encode())
                    for key in "àáâãäåæçèéêëìíîïðñòó"
                    if not terminal.drain(0.13)
                ]
            yield at_most(
                f"1,000 tok/s {' '.join(flags)}: terminal output".replace(" :", ":"),
                cost.bytes_s / 1000,
                limit,
                " kB/s",
            )
            if not flags:
                yield at_most("1,000 tok/s: the dashboard's CPU", 100 * cost.cpu, 5, "% of a core")
                together, detail = 100 * (cost.cpu + engine), f"the worker uses {engine:.1%}"
                yield at_most("1,000 tok/s: dashboard and worker", together, 8, "% of a core", detail)
                yield at_most("1,000 tok/s: slowest of 20 keys", 1000 * max(delays), 100, " ms")


def aging(*_: int) -> Iterator[Result]:
    """Two replays of one day, side by side: one after its first hour, and one near its end."""
    per_run, runs = 500, 2000
    with tempfile.TemporaryDirectory() as folder:
        events = made_up_recording.events(per_run * runs, per_run, per_run * runs / _DAY, gpus=8)
        command = [
            *PROGRAM,
            "replay",
            str(made_up_recording.write(Path(folder, "day.jsonl"), events)),
            "--from",
        ]
        with (
            Terminal([*command, str(_HOUR)], *SIZE) as young,
            Terminal([*command, str(_DAY - 432)], *SIZE) as old,
        ):
            for terminal in (young, old):
                terminal.wait_for(lambda text: "-BOUND" in text and " 1x " in text, 180)
            costs([young, old], 5)
            first, last = costs([young, old], 43.2)  # One whole run.
    yield at_most(
        "after 24 h / after 1 h: memory",
        last.mib / first.mib,
        1.1,
        "x",
        f"{last.mib:.0f} against {first.mib:.0f} MiB",
    )
    yield at_most(
        "the same: CPU to draw",
        last.cpu / first.cpu,
        1.1,
        "x",
        f"{last.cpu:.2%} against {first.cpu:.2%} of a core",
    )
