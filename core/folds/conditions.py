"""What the sensors saw on the model's devices during one phase."""

from collections import Counter, defaultdict
from typing import Literal

from msgspec import Struct

from gputop_llm.core.events import Sample
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.readings import Gpu, hinted_bound, mean_of_known, sum_of_all
from gputop_llm.core.roofline.verdict import STARVED, Bound, Verdict, from_counters
from gputop_llm.core.units import counted, percent

# The energy counter moves about every 100 ms, so a shorter window is mostly rounding.
ENERGY_WINDOW_S = 1.0
# More than our own interface and the sensors use.
_OTHER_WORK_CORES = 0.5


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
    core_wait: float | None = None
    """By the worker's own count, the share of the time in which a thread was ready but had no core."""
    host_cores: int | None = None
    memory_load_pct: float | None = None
    """The memory controller's load. It is no counter of DRAM activity, and gives only a hint."""

    @property
    def hint(self) -> Bound:
        return hinted_bound(self.memory_load_pct)


def _cores(model: ModelInfo, seen: Conditions) -> int | None:
    return model.cores or seen.host_cores


def _cpu_time_had(model: ModelInfo, seen: Conditions) -> float | None:
    """The share of its CPU time that a model on the CPU got, if that was too little."""
    if model.gpus:
        return None
    if seen.core_wait is not None:
        return 1 - seen.core_wait if seen.core_wait >= STARVED else None
    if seen.worker_cpu_pct is None or (seen.other_cpu_cores or 0) < _OTHER_WORK_CORES:
        return None
    threads = model.threads or 1
    had = seen.worker_cpu_pct / 100 / min(threads, _cores(model, seen) or threads)
    return had if had < 0.8 else None


def too_many_threads(model: ModelInfo, seen: Conditions) -> str | None:
    """How the model's own threads slowed it, if they did."""
    threads, cores = model.threads, _cores(model, seen)
    if model.gpus or model.elsewhere or not threads or not cores:
        return None
    fewer = f"--threads {max(1, cores - 1)} would help"
    if threads > cores:
        return f"{threads} threads share {counted(cores, 'core')} and wait for one another: {fewer}."
    alone = seen.other_cpu_cores is not None and seen.other_cpu_cores < _OTHER_WORK_CORES
    if threads == cores > 1 and alone and _cpu_time_had(model, seen) is not None:
        return f"With a thread on every core, all of them wait whenever anything else runs: {fewer}."
    return None


def other_work(model: ModelInfo, seen: Conditions) -> str | None:
    """How other work slowed the model, if it did. It is a sentence because `Row.warnings` holds it."""
    if seen.other_processes:
        others = counted(seen.other_processes, "other process")
        return f"The GPU is shared with {others}: any work there slows this run."
    had = _cpu_time_had(model, seen)
    if had is None:
        return None
    if not too_many_threads(model, seen):
        return f"Other work left the model {percent(round(had, 1))} of its CPU time: stopping it would help."
    if (seen.other_cpu_cores or 0) < _OTHER_WORK_CORES:
        return None
    return f"Other work kept {seen.other_cpu_cores:.1f} cores busy: stopping it would help."


def is_starved(model: ModelInfo, seen: Conditions) -> bool:
    """Whether a model on the CPU spent part of its time waiting for cores."""
    return _cpu_time_had(model, seen) is not None or too_many_threads(model, seen) is not None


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
        self._host_cores: int | None = None
        self.core_wait: float | None = None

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
            "memory_load": across(gpu.memory_load_pct for gpu in gpus),
            "clock": min(clocks, default=None),
            "worker_cpu": host.worker_cpu_pct,
            "other_cores": other_cores,
        }
        for name, value in readings.items():
            if value is not None:
                self._sums[name] += value
                self._counts[name] += 1
        self._samples += 1
        self._host_cores = host.cores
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
            core_wait=self.core_wait,
            host_cores=self._host_cores,
            memory_load_pct=self._mean("memory_load"),
        )
