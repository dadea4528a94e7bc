"""Runs the steps, and exits with 1 if a check failed."""

import argparse
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.gpu_check import models, race, recovery, sensors, speed
from benchmarks.gpu_check.bench import Bench, isolated
from benchmarks.gpu_check.report import Report


def build(bench: Bench) -> None:
    for name, value in isolated("build").items():
        bench.report.note(name, value)


STEPS = {
    "build": build,
    "sensors": sensors.check,
    "models": models.check,
    "speed": speed.check,
    "race": race.check,
    "recovery": recovery.check,
}


def fetch_tokenizer() -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["tokenizer*.json"]))


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description="Proves the GPU path on a real card.")
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(STEPS)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the folder for the report")
    parser.add_argument(
        "--work",
        type=Path,
        default=Path(tempfile.gettempdir()) / "gputop-llm-check",
        help="the folder for 25 GB of models",
    )
    parser.add_argument("--tokenizer", type=Path, help="a folder with tokenizer.json (default: download one)")
    parser.add_argument("--toy", action="store_true", help="tiny models; speeds are shown but not judged")
    args = parser.parse_args()
    if unknown := set(args.steps) - set(STEPS):
        parser.error(f"there is no step {min(unknown)}; choose from {', '.join(STEPS)}")
    report = Report(args.out, args.toy)
    bench = Bench(report, args.work, args.tokenizer or fetch_tokenizer(), args.toy)
    for name in args.steps or STEPS:
        report.begin(name)
        started = time.monotonic()
        try:
            STEPS[name](bench)
        except Exception as error:
            traceback.print_exc()
            report.check("the step ran to its end", False, f"{type(error).__name__}: {error}")
        seconds = time.monotonic() - started
        report.check("the step took under 10 minutes", seconds < 600, f"{seconds:.0f} s")
    print(f"{report.failures} failed. The report is {args.out / 'report.md'}")
    return int(report.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
