"""One report of the GPUs of other machines."""

import sys
import threading
import time
from typing import TYPE_CHECKING

from gputop_llm.cli.gpu_report import gpu_json
from gputop_llm.cli.output import EXIT_FAILED, aligned, print_json, say
from gputop_llm.core.fleet import Fleet, FleetState
from gputop_llm.reports.words.fleet import COLUMNS, age_text, lacking, summary

if TYPE_CHECKING:
    from gputop_llm.sensors.fleets.polling import Sources


def fleet_json(fleet: Fleet, now: float) -> dict[str, object]:
    return {
        "gpus": [gpu_json(row.gpu) | {"host": row.host, "age_s": row.age_s(now)} for row in fleet.gpus],
        "error": " ".join(fleet.errors) or None,
    }


def report_fleet(sources: "Sources", as_json: bool) -> int:
    from gputop_llm.sensors.fleets.polling import poll_fleet

    state, once = FleetState(), threading.Event()
    once.set()
    poll_fleet(sources, lambda read: state.read(read.t, read.source, read.gpus, read.error), once)
    fleet, now = state.view() or Fleet(), time.monotonic()
    if as_json:
        print_json({"host": None, "no_gpu_reason": None} | fleet_json(fleet, now))
    elif fleet.gpus:
        rows = [
            [*(text(row) for text in COLUMNS.values()), age_text(row.age_s(now)), row.gpu.fault or ""]
            for row in fleet.gpus
        ]
        lines = aligned([[*COLUMNS, "age", ""], *rows], 3)
        say("\n".join([*lines, f"{summary(fleet)}. {lacking(fleet) or ''}".rstrip()]), sys.stdout)
    for error in fleet.errors:
        say(f"gputop-llm: {error}")
    return EXIT_FAILED if fleet.errors else 0
