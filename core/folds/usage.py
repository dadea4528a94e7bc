"""The fold behind `watch`: what each GPU used between the first reading and the last."""

from typing import Literal

from msgspec import Struct

from gputop_llm.core import events as ev
from gputop_llm.core.folds.conditions import ENERGY_WINDOW_S
from gputop_llm.core.readings import Gpu


class GpuUsage(Struct, frozen=True):
    """A figure that the driver did not give is None."""

    index: int
    mig_slice: int | None
    uuid: str | None
    name: str | None
    energy_j: float | None
    power_source: Literal["energy counter", "power samples"] | None
    mean_power_w: float | None
    peak_power_w: float | None
    peak_memory_bytes: int | None
    mean_sm_pct: float | None
    mean_busy_pct: float | None


class Usage(Struct, frozen=True):
    seconds: float = 0
    gpus: tuple[GpuUsage, ...] = ()
    no_gpu_reason: str | None = None


class _TimeAverage:
    """A mean weighted by time, over the intervals that had a value."""

    def __init__(self) -> None:
        self.seconds = self._integral = 0.0

    def add(self, value: float | None, seconds: float) -> None:
        if value is not None:
            self._integral += value * seconds
            self.seconds += seconds

    @property
    def mean(self) -> float | None:
        return self._integral / self.seconds if self.seconds else None


class _GpuTally:
    def __init__(self, gpu: Gpu, t: float) -> None:
        self._first = self._last = gpu
        self._first_t = self._last_t = t
        self._counted_power, self._sampled_power = _TimeAverage(), _TimeAverage()
        self._sm, self._busy = _TimeAverage(), _TimeAverage()
        self._peak_power, self._peak_memory = gpu.power_w, gpu.memory_used_bytes

    def add(self, gpu: Gpu, t: float) -> None:
        before, seconds = self._last, t - self._last_t
        if seconds <= 0:
            return
        # The counter starts again when the driver is reloaded.
        if before.energy_j is not None and gpu.energy_j is not None and gpu.energy_j >= before.energy_j:
            self._counted_power.add((gpu.energy_j - before.energy_j) / seconds, seconds)
        self._sampled_power.add(gpu.power_w, seconds)
        self._sm.add(gpu.sm_pct, seconds)
        self._busy.add(gpu.busy_pct, seconds)
        if gpu.power_w is not None:
            self._peak_power = max(self._peak_power or 0, gpu.power_w)
        if gpu.memory_used_bytes is not None:
            self._peak_memory = max(self._peak_memory or 0, gpu.memory_used_bytes)
        self._last, self._last_t = gpu, t

    def usage(self) -> GpuUsage:
        counted = self._counted_power.seconds >= ENERGY_WINDOW_S and bool(self._counted_power.mean)
        power = (self._counted_power if counted else self._sampled_power).mean
        source: Literal["energy counter", "power samples"] = "energy counter" if counted else "power samples"
        return GpuUsage(
            index=self._first.index,
            mig_slice=self._first.mig_slice,
            uuid=self._first.uuid,
            name=self._first.name,
            energy_j=None if power is None else power * (self._last_t - self._first_t),
            power_source=None if power is None else source,
            mean_power_w=power,
            peak_power_w=self._peak_power,
            peak_memory_bytes=self._peak_memory,
            mean_sm_pct=self._sm.mean,
            mean_busy_pct=self._busy.mean,
        )


class UsageState:
    def __init__(self) -> None:
        self._tallies: dict[str, _GpuTally] = {}
        self._first: ev.Sample | None = None
        self._last: ev.Sample | None = None

    def apply(self, event: ev.Event) -> None:
        if not isinstance(event, ev.Sample):
            return
        self._first, self._last = self._first or event, event
        for gpu in event.gpus:
            if gpu.label in self._tallies:
                self._tallies[gpu.label].add(gpu, event.t)
            else:
                self._tallies[gpu.label] = _GpuTally(gpu, event.t)

    def snapshot(self) -> Usage:
        if self._first is None or self._last is None:
            return Usage(no_gpu_reason="the driver has not answered yet")
        gpus = tuple(tally.usage() for tally in self._tallies.values())
        return Usage(self._last.t - self._first.t, gpus, self._last.no_gpu_reason)
