"""`gputop_llm.gpus`."""

import os
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.gpu_choice import freest_first, only_gpus
from gputop_llm.core.readings import cuda_gpus
from gputop_llm.core.sample import Sample
from gputop_llm.core.units import binary, counted
from gputop_llm.reports.gpus import sample_json, sample_table, sample_text
from gputop_llm.requests.access import fleet_sources
from gputop_llm.requests.defaults import checked, stored_defaults
from gputop_llm.requests.gpus import check_present, gpu_count, gpu_numbers, memory_size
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


def _pick(sample: Sample, count: int, min_free_bytes: int) -> list[str]:
    """The UUIDs of the freest GPUs. They are all NVIDIA's or all AMD's, since one variable takes them."""
    if not sample.gpus:
        raise Problem(f"There is no GPU to pick: {sample.no_gpu_reason}.")
    named = [gpu for gpu in sample.gpus if (gpu.uuid or "").startswith(("GPU-", "MIG-"))]
    if not named:
        raise Problem("No GPU here has a UUID that CUDA or ROCm would take. Choose one by its number.")
    ranked = freest_first(cuda_gpus(named) or named)
    qualifying = [gpu.uuid for gpu in ranked if gpu.uuid and (gpu.free_bytes or 0) >= min_free_bytes]
    if len(qualifying) < count:
        needed = counted(count, "GPU") + (f" with {binary(min_free_bytes)} free" if min_free_bytes else "")
        free = ", ".join(f"{binary(gpu.free_bytes)} on GPU {gpu.label}" for gpu in ranked) or "unknown"
        raise Problem(f"Asked for {needed}, and found {len(qualifying)}. Free now: {free}.")
    return qualifying[:count]


def gpus(
    *,
    dcgm: Sequence[str] = (),
    prometheus: Sequence[str] = (),
    ca_file: str | os.PathLike[str] | None = None,
    auth_file: str | os.PathLike[str] | None = None,
    only: Sequence[int] | int | str | None = None,
    pick: int | None = None,
    min_free: int | str | None = None,
    no_gpu: bool = False,
    full: bool = True,
) -> GpusResult:
    """One reading of this machine's GPUs, or of those that dcgm-exporters or Prometheus servers report.

    A source that does not answer is named in `error`. With `pick`, `picked` holds the UUIDs of that many
    of the freest GPUs, and Problem is raised if fewer have `min_free` (bytes, or "20GiB") free. Without
    `full`, the result's text is a table.
    """
    if min_free is not None and pick is None:
        raise BadInput("--min-free only works with --pick. Add --pick 1.")
    if dcgm or prometheus:
        if only is not None or pick is not None:
            raise BadInput("--only and --pick choose among this machine's GPUs, not a fleet's. Drop them.")
        given = {"ca_file": ca_file, "auth_file": auth_file}
        files = stored_defaults({name: file_name for name, file in given.items() if not file})
        files |= {name: checked(name, file_name, file) for name, file in given.items() if file}
        sources = fleet_sources(dcgm, prometheus, files.get("ca_file"), files.get("auth_file"))
        assert sources
        return read_fleet(sources)

    indices = () if only is None else checked("only", gpu_numbers, only)
    count = None if pick is None else checked("pick", gpu_count, pick)
    min_free_bytes = 0 if min_free is None else checked("min_free", memory_size, min_free)
    sample = sample_once(no_gpu, profilers=count is None)
    check_present(indices, sample.gpus)
    sample = replace(sample, gpus=only_gpus(sample.gpus, indices))
    fields = sample_json(sample, commands=True)
    if count is None:
        return GpusResult(fields, partial(sample_text if full else sample_table, sample))
    picked = _pick(sample, count, min_free_bytes)
    return GpusResult(fields | {"picked": picked}, ",".join(picked))
