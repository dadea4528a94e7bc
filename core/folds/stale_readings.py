"""Noticing a sensor that gave readings and has stopped, which a dash alone would not tell."""

from collections.abc import Iterable

from gputop_llm.core.readings import Gpu

_READINGS = {
    "memory_used_bytes": "memory", "busy_pct": "busy time", "sm_pct": "SM activity", "power_w": "power",
    "temperature_c": "temperature",
}  # fmt: skip
_MISSES_TO_SAY = 3


class StaleReadings:
    def __init__(self) -> None:
        self._misses: dict[tuple[str, str], int] = {}
        self.note: str | None = None

    def add(self, gpus: Iterable[Gpu]) -> None:
        silent = []
        for gpu in gpus:
            label = gpu.label
            for field, name in () if gpu.fault else _READINGS.items():
                if getattr(gpu, field) is not None:
                    self._misses[label, field] = 0
                elif (label, field) in self._misses:
                    self._misses[label, field] += 1
                    if self._misses[label, field] >= _MISSES_TO_SAY:
                        silent.append(f"GPU {label}'s {name}")
        more = f" and {len(silent) - 3} more" if len(silent) > 3 else ""
        self.note = f"The driver has stopped reporting {', '.join(silent[:3])}{more}." if silent else None
