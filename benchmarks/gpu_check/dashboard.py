"""The whole dashboard on a terminal of 160x50, against a bare loop in another process."""

import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.contenders import close_comparison
from benchmarks.gpu_check.bench import PATIENCE_S, PROMPT, Bench, torch_process
from benchmarks.gpu_check.speed import judge_pairs
from benchmarks.terminal import Terminal
from gputop_llm.core import events as ev
from gputop_llm.core.recording import decode_event

_TARGET = 0.99
_RERUN_KEY = b"\x12"  # Ctrl+R


def _recorded(recording: Path) -> list[ev.Event]:
    """Without the header, and without a last line that is still being written."""
    lines = recording.read_bytes().split(b"\n")[1:-1] if recording.exists() else []
    return [decode_event(line) for line in lines]


def _wait_for_run(terminal: Terminal, recording: Path, number: int) -> float:
    """The decode rate of that run, counted from 1, by the stamps that the dashboard's own figure uses."""
    deadline = time.monotonic() + PATIENCE_S
    while terminal.process.poll() is None and time.monotonic() < deadline:
        terminal.drain(0.5)
        stamps: list[float] = []
        ended = 0
        for event in _recorded(recording):
            if isinstance(event, ev.Failed):
                raise RuntimeError(event.message)
            if isinstance(event, ev.Token) and ended == number - 1:
                stamps.append(event.t)
            ended += isinstance(event, ev.RunEnded)
        if ended >= number:
            return (len(stamps) - 1) / (stamps[-1] - stamps[0])
    raise RuntimeError(f"the dashboard did not finish run {number}: {bytes(terminal.output[-300:])!r}")


def check(bench: Bench) -> None:
    # The fastest format leaves the dashboard's cost the largest share, and two copies of it fit any card.
    model = bench.model("exl2-4bit")
    tokens, count = (8, 2) if bench.toy else (256, 5)
    command = [sys.executable, "-m", "gputop_llm.cli", str(model), "-p", PROMPT, "--engine", "exllamav2"]
    command += [
        "--raw",
        "--greedy",
        "--ignore-eos",
        "--max-tokens",
        str(tokens),
        "--context",
        str(bench.context),
    ]
    with tempfile.TemporaryDirectory() as scratch, torch_process() as call:
        recording = Path(scratch) / "dashboard.jsonl"
        with Terminal([*command, "--record", str(recording)], 160, 50) as terminal:
            _wait_for_run(terminal, recording, 1)
            # Frozen between its turns, so that it never slows the baseline.
            dashboard = psutil.Process(terminal.process.pid)
            dashboard.suspend()
            call("bare_rates.load", model, bench.context)
            pairs, drawn_before = [], len(terminal.output)
            for number in range(2, count + 2):
                bare = call("bare_rates.stream_rate", PROMPT, tokens)
                dashboard.resume()
                terminal.type(_RERUN_KEY)
                pairs.append((_wait_for_run(terminal, recording, number), bare))
                close_comparison(terminal)
                dashboard.suspend()
            drawn = len(terminal.output) - drawn_before
        bench.report.record("dashboard", "dashboard", _recorded(recording))
    bench.report.check("the dashboard drew while it was timed", drawn > 0, f"{drawn:,} bytes")
    judge_pairs(bench.report, "the dashboard's decode", pairs, _TARGET)
