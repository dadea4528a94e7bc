"""`gputop_llm.gpus`."""

import os
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from gputop_llm.reports.gpus import sample_json, sample_text
from gputop_llm.requests.access import fleet_sources
from gputop_llm.requests.defaults import checked, stored_defaults
from gputop_llm.requests.values import file_name
from gputop_llm.results.gpus import GpusResult
from gputop_llm.sensors.sampler import sample_once

if TYPE_CHECKING:
    from gputop_llm.sensors.fleets.polling import Sources


def read_fleet(sources: "Sources") -> GpusResult:
    from gputop_llm.calls.outcome import off_loop
    from gputop_llm.core.fleet import Fleet, FleetState
    from gputop_llm.reports.fleet import fleet_json, fleet_text
    from gputop_llm.sensors.fleets.polling import poll_fleet

    state, stop_after_one_read = FleetState(), threading.Event()
    stop_after_one_read.set()
    off_loop(
        lambda: poll_fleet(
            sources, lambda read: state.read(read.t, read.source, read.gpus, read.error), stop_after_one_read
        )
    )
    fleet, now = state.view() or Fleet(), time.monotonic()
    fields = {"host": None, "no_gpu_reason": None} | fleet_json(fleet, now)
    return GpusResult(fields, lambda width: fleet_text(fleet, now))


def gpus(
    *, dcgm: Sequence[str] = (), prometheus: Sequence[str] = (), ca_file: str | os.PathLike[str] | None = None
) -> GpusResult:
    """One reading of this machine's GPUs, or of those that dcgm-exporters or Prometheus servers report.

    A source that does not answer is named in `error`.
    """
    if dcgm or prometheus:
        ca_file = ca_file or stored_defaults({"ca_file": file_name}).get("ca_file")
        sources = fleet_sources(dcgm, prometheus, checked("ca_file", file_name, ca_file) if ca_file else None)
        assert sources
        return read_fleet(sources)
    sample = sample_once()
    return GpusResult(sample_json(sample), partial(sample_text, sample))
