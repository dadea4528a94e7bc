"""What the sensors saw on the model's devices during one phase."""

from collections import Counter, defaultdict
from typing import Literal

from msgspec import Struct

from gputop_llm.core.events import Sample
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.readings import Gpu, mean_of_known, sum_of_all
from gputop_llm.core.roofline.verdict import Verdict, from_counters
from gputop_llm.core.units import counted, percent

# The energy counter moves about every 100 ms, so a shorter window is mostly rounding.
ENERGY_WINDOW_S = 1.0


class Conditions(Struct, frozen=True):
    power_w: float | None = None
    power_source: Literal["energy counter", "power samples"] | None = None
    busy_pct: float | None = None
    """Summed over a layer split, whose GPUs take turns."""
    worker_cpu_pct: float | None = None
    other_cpu_cores: float | None = None
    counters: Verdict = Verdict()
    throttle: tuple[str, ...] = ()
    """Reasons seen in at least half of the samples."""
    clock_fraction: float | None = None
    other_processes: int = 0


def other_work(model: ModelInfo, seen: Conditions) -> str | None:
    """How other work slowed the model, if it did. It is a sentence because `Row.warnings` holds it."""
    if seen.other_processes:
        others = counted(seen.other_processes, "other process")
        return f"The GPU is shared with {others}: any work there slows this run."
    if model.gpus or seen.worker_cpu_pct is None or seen.other_cpu_cores is None:
        return None
    had = seen.worker_cpu_pct / 100 / (model.threads or 1)
    if had >= 0.8 or seen.other_cpu_cores < 0.5:
        return None
    return f"Other work left the model {percent(round(had, 1))} of its CPU time: stopping it would help."


def model_gpus(model: ModelInfo | None, sample: Sample) -> list[Gpu]:
    """The readings of the model's GPUs; empty unless every one of them was read."""
    wanted = model.gpus if model else ()
    gpus = [gpu for gpu in sample.gpus if gpu.uuid in wanted]
    return gpus if len(gpus) == len(wanted) else []


class ConditionsTally:
    def __init__(self, model: ModelInfo, worker_pid: int | None) -> None:
        self._model = model
        self._worker_pid = worker_pid
        self._samples = 0
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self._throttle: Counter[str] = Counter()
        self._other_processes = 0
        self._energy_j = self._energy_s = 0.0

    def add(self, previous: Sample, sample: Sample) -> None:
        """Count the interval between two samples. Both lie inside the phase, so no idle time leaks in."""
        if self._model.elsewhere:
            return
        gpus, host = model_gpus(self._model, sample), sample.host
        across = mean_of_known if self._model.tensor_parallel else sum_of_all
        other_cores = None
        if host.cpu_pct is not None and host.worker_cpu_pct is not None:
            other_cores = (host.cpu_pct * host.cores - host.worker_cpu_pct) / 100
        clocks = [g.sm_clock_mhz / g.sm_clock_max_mhz for g in gpus if g.sm_clock_mhz and g.sm_clock_max_mhz]
        readings = {
            "power": sum_of_all(gpu.power_w for gpu in gpus) if self._model.gpus else host.power_w,
            "busy": across(gpu.busy_pct for gpu in gpus),
            "dram": across(gpu.dram_pct for gpu in gpus),
            "math": across(gpu.math_pct for gpu in gpus),
            "clock": min(clocks, default=None),
            "worker_cpu": host.worker_cpu_pct,
            "other_cores": other_cores,
        }
        for name, value in readings.items():
            if value is not None:
                self._sums[name] += value
                self._counts[name] += 1
        self._samples += 1
        self._throttle.update({reason for gpu in gpus for reason in gpu.throttle or ()})
        others = {
            p.pid for gpu in gpus for p in gpu.split_processes(self._worker_pid, self._model.server_pids)[1]
        }
        self._other_processes = max(self._other_processes, len(others))

        before = sum_of_all(gpu.energy_j for gpu in model_gpus(self._model, previous))
        after = sum_of_all(gpu.energy_j for gpu in gpus)
        if before is not None and after is not None and after >= before:
            self._energy_j += after - before
            self._energy_s += sample.t - previous.t

    def _mean(self, name: str) -> float | None:
        return self._sums[name] / self._counts[name] if self._counts[name] else None

    def conditions(self) -> Conditions:
        by_counter = self._energy_s >= ENERGY_WINDOW_S and self._energy_j > 0
        power = self._energy_j / self._energy_s if by_counter else self._mean("power")
        return Conditions(
            power_w=power,
            power_source=None if power is None else "energy counter" if by_counter else "power samples",
            busy_pct=self._mean("busy"),
            worker_cpu_pct=self._mean("worker_cpu"),
            other_cpu_cores=self._mean("other_cores"),
            counters=from_counters(self._mean("dram"), self._mean("math")),
            throttle=tuple(sorted(name for name, n in self._throttle.items() if 2 * n >= self._samples)),
            clock_fraction=self._mean("clock"),
            other_processes=self._other_processes,
        )
