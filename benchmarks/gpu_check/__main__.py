"""Runs the steps, and exits with 1 if a check failed."""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check import answers, dashboard, models, race, recovery, sensors, sm_routes, speed
from benchmarks.gpu_check.bench import FORMATS, Bench, isolated
from benchmarks.gpu_check.breakdown import check as check_breakdown
from benchmarks.gpu_check.report import Report
from gputop_llm.engines.process.lifetime import kill_descendants

# This leaves time to write the archive within 9 minutes.
LIMIT_S = 520


class Step(NamedTuple):
    check: Callable[[Bench], None]
    minutes: float
    """An estimate for 16 cores, at 20 s to start a process and 20 ms a decode step."""


class CutOff(BaseException):
    """Not an Exception, so that no step catches it."""


def build(bench: Bench) -> None:
    for name, value in isolated("with_torch.build").items():
        bench.report.note(name, value)


STEPS = {
    "build": Step(build, 2),
    "sensors": Step(sensors.check, 0.3),
    "sm": Step(sm_routes.check, 0.6),
    "answers": Step(answers.check, 1.4),
    "models": Step(models.check, 2.2),
    "sweep": Step(speed.sweep, 0.9),
    "breakdown": Step(check_breakdown, 0.7),
    "speed": Step(speed.check, 5.5),
    "dashboard": Step(dashboard.check, 1.7),
    "race": Step(race.check, 2),
    "recovery": Step(recovery.check, 1.5),
}
COMMANDS = {
    "correctness": ("build", "sensors", "sm", "answers", "models", "sweep", "breakdown"),
    "speed": ("speed",),
    "usage": ("dashboard", "race", "recovery"),
}


def fetch_tokenizer() -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["tokenizer*.json"]))


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-check", description="Proves the GPU path on a real card.")
    add = parser.add_argument
    names = f"the commands {', '.join(COMMANDS)}, or their steps {', '.join(STEPS)}"
    add("names", nargs="*", metavar="NAME", help=f"any of {names} (default: every command)")
    add("--out", type=Path, default=Path("gpu-report"), help="the folder for the report")
    add("--archive", type=Path, help="that folder as one file (default: gpu-check.tar.gz inside it)")
    add(
        "--work",
        type=Path,
        default=Path(tempfile.gettempdir()) / "gputop-llm-check",
        help="the folder for 25 GB of models",
    )
    add("--limit", type=int, default=LIMIT_S, metavar="S", help=f"seconds for each NAME (default: {LIMIT_S})")
    add(
        "--format", action="append", choices=FORMATS, help="only this one in `models` and `speed`; repeatable"
    )
    add("--tokenizer", type=Path, help="a folder with tokenizer.json (default: download one)")
    add("--toy", action="store_true", help="tiny models; speeds are shown but not judged")
    args = parser.parse_args()
    if unknown := set(args.names) - {*COMMANDS, *STEPS}:
        parser.error(f"there is no {min(unknown)}; choose from {names}")
    if args.limit < 1:
        parser.error("--limit must be at least 1")
    return args


def cut_off(number: int, _frame: object) -> None:
    # First, so that nothing waits for a process while the step unwinds.
    kill_descendants(os.getpid())
    raise CutOff(number)


def run_step(name: str, bench: Bench) -> None:
    started = time.monotonic()
    try:
        STEPS[name].check(bench)
    except Exception as error:
        traceback.print_exc()
        bench.report.check("the step ran to its end", False, f"{type(error).__name__}: {error}")
    bench.report.note("time", f"{time.monotonic() - started:.0f} s")


def run_command(steps: tuple[str, ...], bench: Bench, limit: int, archive: Path) -> bool:
    """False if a signal from outside ended it, so that nothing more should run."""
    left = list(steps)
    signal.alarm(limit)
    try:
        while left:
            bench.report.begin(left[0])
            run_step(left[0], bench)
            bench.report.archive(archive)
            left.pop(0)
    except CutOff as cut:
        timed_out = cut.args[0] == signal.SIGALRM
        why = f"cut off by --limit after {limit} s" if timed_out else "stopped by a signal"
        bench.report.check("the step ran to its end", False, f"{why}; still to run: {' '.join(left)}")
        return timed_out
    finally:
        signal.alarm(0)
        bench.report.archive(archive)
    return True


def main() -> int:
    args = arguments()
    report, archive = Report(args.out, args.toy), args.archive or args.out / "gpu-check.tar.gz"
    formats = tuple(dict.fromkeys(args.format or FORMATS))
    bench = Bench(report, args.work, args.tokenizer or fetch_tokenizer(), args.toy, formats)
    commands = [COMMANDS.get(name, (name,)) for name in args.names or COMMANDS]
    if not args.toy:
        minutes = sum(STEPS[step].minutes for steps in commands for step in steps)
        print(f"This is estimated to take {minutes:.1f} minutes.")
    for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, cut_off)
    for steps in commands:
        if not run_command(steps, bench, args.limit, archive):
            break
    print(f"{report.failures} failed. The report is {args.out / 'report.md'}, and all of it is in {archive}")
    return int(report.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
