"""dcgm-exporter's series as GPU readings."""

from collections.abc import Iterable
from typing import Any

from gputop_llm.core.fleet import FleetGpu
from gputop_llm.core.readings import Gpu
from gputop_llm.sensors.metrics_text import Series

_MIB = 2**20
# Each series: its reading, the factor to that unit, and the most it can be. DCGM writes "no value" as a huge
# one.
FIELDS = {
    "DCGM_FI_DEV_GPU_UTIL": ("busy_pct", 1, 100),
    "DCGM_FI_DEV_FB_USED": ("memory_used_bytes", _MIB, 1e8),
    "DCGM_FI_DEV_FB_FREE": ("free", _MIB, 1e8),
    "DCGM_FI_DEV_FB_RESERVED": ("reserved", _MIB, 1e8),
    "DCGM_FI_DEV_FB_TOTAL": ("memory_total_bytes", _MIB, 1e8),
    "DCGM_FI_DEV_POWER_USAGE": ("power_w", 1, 1e4),
    "DCGM_FI_DEV_POWER_MGMT_LIMIT": ("power_limit_w", 1, 1e4),
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": ("energy_j", 1e-3, 1e18),
    "DCGM_FI_DEV_GPU_TEMP": ("temperature_c", 1, 1e3),
    "DCGM_FI_DEV_SM_CLOCK": ("sm_clock_mhz", 1, 1e5),
    "DCGM_FI_DEV_XID_ERRORS": ("xid", 1, 1e4),
    "DCGM_FI_PROF_SM_ACTIVE": ("sm_pct", 100, 1.5),
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": ("tensor_pct", 100, 1.5),
    "DCGM_FI_PROF_PIPE_FP16_ACTIVE": ("fp_pct", 100, 1.5),
    "DCGM_FI_PROF_PIPE_FP32_ACTIVE": ("fp_pct", 100, 1.5),
    "DCGM_FI_PROF_DRAM_ACTIVE": ("dram_pct", 100, 1.5),
}
_WHOLE = ("memory_used_bytes", "memory_total_bytes", "sm_clock_mhz")

Place = tuple[str, int, int | None]


def place_of(labels: dict[str, str], default_host: str) -> Place | None:
    """The host, the GPU's index and its MIG instance. Other labels, such as a pod's, only repeat a series."""
    index, instance = labels.get("gpu", ""), labels.get("GPU_I_ID", "")
    if not index.isdecimal() or len(index + instance) > 9:
        return None
    host = labels.get("Hostname") or labels.get("hostname") or labels.get("instance") or default_host
    return host, int(index), int(instance) if instance.isdecimal() else None


def _gpu(place: Place, labels: dict[str, str], values: dict[str, Any]) -> Gpu:
    free, reserved, xid = (values.pop(name, None) for name in ("free", "reserved", "xid"))
    if free is not None and "memory_used_bytes" in values:
        values.setdefault("memory_total_bytes", values["memory_used_bytes"] + free + (reserved or 0))
    values |= {name: round(values[name]) for name in _WHOLE if name in values}
    profile = labels.get("GPU_I_PROFILE")
    name = f"{labels.get('modelName', '')} MIG {profile}" if profile else labels.get("modelName")
    fault = f"last XID {xid:.0f}" if xid else None
    return Gpu(place[1], labels.get("UUID"), name, mig_slice=place[2], fault=fault, **values)


def fleet_gpus(
    series: Iterable[Series], default_host: str, read_t: float | dict[Place, float]
) -> tuple[FleetGpu, ...]:
    found: dict[Place, tuple[dict[str, str], dict[str, float]]] = {}
    for name, labels, value in series:
        if name in FIELDS and (place := place_of(labels, default_host)):
            (field, factor, most), values = FIELDS[name], found.setdefault(place, (labels, {}))[1]
            if 0 <= value <= most:
                values[field] = max(values.get(field, 0), value * factor)
    return tuple(
        FleetGpu(place[0], _gpu(place, *parts), read_t.get(place) if isinstance(read_t, dict) else read_t)
        for place, parts in found.items()
    )
