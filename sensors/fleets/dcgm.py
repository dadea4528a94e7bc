"""dcgm-exporter's series as GPU readings."""

from collections.abc import Iterable
from typing import Any

from gputop_llm.core.fleet import FleetGpu
from gputop_llm.core.readings import Gpu
from gputop_llm.sensors.metrics_text import Series

_MIB = 2**20
# Each series: the reading that it gives, the factor to that unit, and the most that it can be, since
# DCGM writes "no value" as a huge number. Of each pair, the second is the name since dcgm-exporter 4.9.
FIELDS: dict[str, tuple[str, float, float]] = {
    "DCGM_FI_DEV_GPU_UTIL": ("busy_pct", 1, 100),
    "DCGM_FI_DEV_GPU_UTIL_RATIO": ("busy_pct", 100, 1),
    "DCGM_FI_DEV_FB_USED": ("memory_used_bytes", _MIB, 1e8),
    "DCGM_FI_DEV_FB_USED_BYTES": ("memory_used_bytes", 1, 1e14),
    "DCGM_FI_DEV_FB_FREE": ("free", _MIB, 1e8),
    "DCGM_FI_DEV_FB_FREE_BYTES": ("free", 1, 1e14),
    "DCGM_FI_DEV_FB_RESERVED": ("reserved", _MIB, 1e8),
    "DCGM_FI_DEV_FB_RESERVED_BYTES": ("reserved", 1, 1e14),
    "DCGM_FI_DEV_FB_TOTAL": ("memory_total_bytes", _MIB, 1e8),
    "DCGM_FI_DEV_FB_CAPACITY_BYTES": ("memory_total_bytes", 1, 1e14),
    "DCGM_FI_DEV_POWER_USAGE": ("power_w", 1, 1e4),
    "DCGM_FI_DEV_BOARD_POWER_WATTS": ("power_w", 1, 1e4),
    "DCGM_FI_DEV_POWER_MGMT_LIMIT": ("requested_limit_w", 1, 1e4),
    "DCGM_FI_DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS": ("requested_limit_w", 1, 1e4),
    "DCGM_FI_DEV_ENFORCED_POWER_LIMIT": ("power_limit_w", 1, 1e4),
    "DCGM_FI_DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS": ("power_limit_w", 1, 1e4),
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": ("energy_j", 1e-3, 1e18),
    "DCGM_FI_DEV_GPU_ENERGY_JOULES_TOTAL": ("energy_j", 1, 1e14),
    "DCGM_FI_DEV_GPU_TEMP": ("temperature_c", 1, 1e3),
    "DCGM_FI_DEV_GPU_TEMP_CELSIUS": ("temperature_c", 1, 1e3),
    "DCGM_FI_DEV_SM_CLOCK": ("sm_clock_mhz", 1, 1e5),
    "DCGM_FI_DEV_SM_CLOCK_HERTZ": ("sm_clock_mhz", 1e-6, 1e11),
    "DCGM_FI_DEV_XID_ERRORS": ("xid", 1, 1e4),
    "DCGM_FI_DEV_XID_ERROR": ("xid", 1, 1e4),
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE": ("engine_pct", 100, 1.5),
    "DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO": ("engine_pct", 100, 1.5),
    "DCGM_FI_PROF_SM_ACTIVE": ("sm_pct", 100, 1.5),
    "DCGM_FI_PROF_SM_UTIL_RATIO": ("sm_pct", 100, 1.5),
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": ("tensor_pct", 100, 1.5),
    "DCGM_FI_PROF_TENSOR_UTIL_RATIO": ("tensor_pct", 100, 1.5),
    "DCGM_FI_PROF_PIPE_FP16_ACTIVE": ("fp_pct", 100, 1.5),
    "DCGM_FI_PROF_FP16_UTIL_RATIO": ("fp_pct", 100, 1.5),
    "DCGM_FI_PROF_PIPE_FP32_ACTIVE": ("fp_pct", 100, 1.5),
    "DCGM_FI_PROF_FP32_UTIL_RATIO": ("fp_pct", 100, 1.5),
    "DCGM_FI_PROF_DRAM_ACTIVE": ("dram_pct", 100, 1.5),
    "DCGM_FI_PROF_DRAM_UTIL_RATIO": ("dram_pct", 100, 1.5),
}
_WHOLE_NUMBERS = ("memory_used_bytes", "memory_total_bytes", "sm_clock_mhz")
# A reading, and what stands in where it is missing. A MIG slice has no utilization, only engine activity.
_FALLBACKS = {"busy_pct": "engine_pct", "power_limit_w": "requested_limit_w"}

Place = tuple[str, int, int | None]


def place_of(labels: dict[str, str], default_host: str) -> Place | None:
    """The host, the GPU's index and its MIG instance. Other labels, such as a pod's, only repeat a series."""
    index, instance = labels.get("gpu", ""), labels.get("GPU_I_ID", "")
    if not index.isdecimal() or len(index + instance) > 9:
        return None
    host = labels.get("Hostname") or labels.get("hostname") or labels.get("instance") or default_host
    return host, int(index), int(instance) if instance.isdecimal() else None


def _gpu(place: Place, labels: dict[str, str], values: dict[str, Any]) -> Gpu:
    _, index, mig_slice = place
    free, reserved, xid = (values.pop(name, None) for name in ("free", "reserved", "xid"))
    if free is not None and "memory_used_bytes" in values:
        values.setdefault("memory_total_bytes", values["memory_used_bytes"] + free + (reserved or 0))
    for reading, fallback in _FALLBACKS.items():
        values.setdefault(reading, values.pop(fallback, None))
    values |= {name: round(values[name]) for name in _WHOLE_NUMBERS if name in values}
    profile = labels.get("GPU_I_PROFILE")
    name = f"{labels.get('modelName', '')} MIG {profile}" if profile else labels.get("modelName")
    fault = f"last XID {xid:.0f}" if xid else None
    return Gpu(index, labels.get("UUID"), name, mig_slice=mig_slice, fault=fault, **values)


def fleet_gpus(
    series: Iterable[Series], default_host: str, read_t: float | dict[Place, float]
) -> tuple[FleetGpu, ...]:
    """A row for each GPU or MIG slice. `read_t` is when all of them were read, or when each was."""
    found: dict[Place, tuple[dict[str, str], dict[str, float]]] = {}
    for name, labels, value in series:
        place = place_of(labels, default_host) if name in FIELDS else None
        if place is None:
            continue
        _, values = found.setdefault(place, (labels, {}))
        reading, factor, most = FIELDS[name]
        if 0 <= value <= most:
            # Rounded, or a ratio of 0.07 would be 7.000000000000001%.
            values[reading] = max(values.get(reading, 0), round(value * factor, 6))
    times = read_t if isinstance(read_t, dict) else dict.fromkeys(found, read_t)
    return tuple(FleetGpu(place[0], _gpu(place, *found[place]), times.get(place)) for place in found)
