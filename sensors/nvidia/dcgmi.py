"""SM activity from a running DCGM host engine, through `dcgmi dmon`."""

import math
from collections.abc import Sequence

from gputop_llm.sensors.nvidia.feed import Line, Program
from gputop_llm.sensors.nvidia.sm_reasons import DCGM_NOT_ROOT, DCGM_NOT_RUNNING, DCGM_UNSUPPORTED

_UUID_FIELD = 54
# By id, since DCGM has renamed these fields. The last two are the FP32 and FP16 pipes.
_FIELDS = {1002: "sm_pct", 1004: "tensor_pct", 1005: "dram_pct", 1007: "fp_pct", 1008: "fp_pct"}
_PERIOD_MS = 250
_ERRORS = {
    "connect": DCGM_NOT_RUNNING,
    "as root": DCGM_NOT_ROOT,
    "not currently loaded": DCGM_UNSUPPORTED,
    "not supported": DCGM_UNSUPPORTED,
}


def _ratio(text: str) -> float | None:
    try:
        ratio = float(text)
    except ValueError:
        return None  # N/A
    return ratio if math.isfinite(ratio) and 0 <= ratio <= 1 else None


def _parse(text: str) -> Line | None:
    """A row is `GPU 0  GPU-...  0.620  0.030  0.580  N/A  0.050`. DCGM's number need not be NVML's."""
    words = text.split()
    if len(words) != 3 + len(_FIELDS) or words[0] != "GPU":
        return None
    activity: dict[str, float] = {}
    for name, ratio in zip(_FIELDS.values(), map(_ratio, words[3:]), strict=True):
        if ratio is not None:
            activity[name] = max(activity.get(name, 0), round(100 * ratio, 1))
    return Line(words[2], activity)


def _explain(said: str) -> str:
    known = next((reason for sign, reason in _ERRORS.items() if sign in said.lower()), None)
    errors = [line for line in said.splitlines() if "error" in line.lower()]
    return known or (f"dcgmi failed ({errors[0][:160]})" if errors else "dcgmi has ended")


def dcgm_program(dcgmi: str, uuids: Sequence[str]) -> Program:
    fields = ",".join(map(str, (_UUID_FIELD, *_FIELDS)))
    command = (dcgmi, "dmon", "-i", ",".join(uuids), "-e", fields, "-d", str(_PERIOD_MS))
    return Program("DCGM", command, _parse, _explain)
