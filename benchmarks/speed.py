"""`make bench`: every speed target, as a ratio taken within one run. Exits with 1 if one is missed."""

import argparse
import compileall
import sys

import gputop_llm
from benchmarks.breakdown_speed import breakdown
from benchmarks.contenders import MODEL
from benchmarks.draft_speed import drafting
from benchmarks.engine_speed import fit, headers, overhead, race
from benchmarks.lightness import aging, monitoring, starting, streaming
from benchmarks.load_speed import load
from benchmarks.sweep_speed import recording, replay, sweep
from benchmarks.tune_speed import tune
from benchmarks.verdict_speed import gains, verdicts
from gputop_llm.sensors.host import cpu_name, default_threads

GROUPS = (
    overhead,
    verdicts,
    gains,
    drafting,
    breakdown,
    race,
    headers,
    sweep,
    tune,
    recording,
    replay,
    load,
    fit,
    monitoring,
    starting,
    streaming,
    aging,
)


def main() -> int:
    groups = {group.__name__: group for group in GROUPS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=groups, action="append")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--turns", type=int, default=150)
    args = parser.parse_args()
    print(f"{MODEL} on {cpu_name()}, {args.threads} threads", flush=True)
    # As in any installed program, ours and its rivals alike.
    compileall.compile_dir(next(iter(gputop_llm.__path__)), quiet=1)
    missed = False
    for name in args.only or groups:
        for result in groups[name](args.threads, args.turns):
            print(
                f"{'met   ' if result.met else 'MISSED'}  {result.name}: {result.measured}; target "
                f"{result.target}",
                flush=True,
            )
            missed |= not result.met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
