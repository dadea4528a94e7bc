"""A fleet's readings in words, shared by the screen and the plain report."""

from collections.abc import Callable

from gputop_llm.core.fleet import Fleet, FleetGpu
from gputop_llm.core.text import one_line
from gputop_llm.core.units import MISSING, counted, whole
from gputop_llm.reports.words.devices import gpu_name, memory_text


def age_text(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def _bound(row: FleetGpu) -> str:
    bound = row.gpu.counter_verdict.bound
    return MISSING if bound == "unknown" else bound


COLUMNS: dict[str, Callable[[FleetGpu], str]] = {
    "host": lambda row: one_line(row.host),
    "GPU": lambda row: row.gpu.label,
    "name": lambda row: gpu_name(row.gpu),
    "VRAM": lambda row: memory_text(row.gpu.memory_used_bytes, row.gpu.memory_total_bytes),
    "busy": lambda row: whole(row.gpu.busy_pct, "%"),
    "SM": lambda row: whole(row.gpu.sm_pct, "%"),
    "tensor": lambda row: whole(row.gpu.tensor_pct, "%"),
    "DRAM": lambda row: whole(row.gpu.dram_pct, "%"),
    "bound": _bound,
    "power": lambda row: whole(row.gpu.power_w, " W"),
    "temp": lambda row: whole(row.gpu.temperature_c, " C"),
}


def summary(fleet: Fleet) -> str:
    return f"{counted(len(fleet.gpus), 'GPU')} on {counted(len({row.host for row in fleet.gpus}), 'host')}"


def lacking(fleet: Fleet) -> str | None:
    """Advice on a counter that dcgm-exporter leaves out by default, if no GPU reports it."""
    if fleet.gpus and all(row.gpu.sm_pct is None for row in fleet.gpus):
        return "For SM activity, enable DCGM_FI_PROF_SM_UTIL_RATIO (before 4.9: _SM_ACTIVE)."
    return None
