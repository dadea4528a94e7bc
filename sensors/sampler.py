"""Sampling on a thread with its own clock, so that a stalled terminal changes no reading."""

import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from gputop_llm.core.readings import Gpu
from gputop_llm.core.sample import Sample
from gputop_llm.sensors.head_start import take_start
from gputop_llm.sensors.host import HostSensor
from gputop_llm.sensors.machine_gpus import MachineGpus

# After this, the host is shown without the GPUs until the driver answers.
_FIRST_ANSWER_S = 1.0
# For CPU time and bus traffic, in a single report.
_SHORTEST_WINDOW_S = 0.04
# For bus traffic alone, which is counted in bytes and not in ticks.
_TRAFFIC_WINDOW_S = 0.02


def _sample(gpus: MachineGpus, host: HostSensor, worker_pid: int | None) -> Sample:
    t = time.monotonic()
    machine = replace(
        host.read(worker_pid),
        driver_version=gpus.driver_version(),
        cuda_version=gpus.cuda_version(),
        driver_fault=gpus.driver_fault,
    )
    return Sample(t, gpus.read(), machine, gpus.no_gpu_reason)


def _sleep_until(t: float) -> None:
    time.sleep(max(0, t - time.monotonic()))


def _awaits_activity(gpu: Gpu) -> bool:
    """MIG slices are found by the first reading, and profilers are started by it."""
    return gpu.mig_enabled or (gpu.sm_pct is None and gpu.sm_missing is None)


def sample_once(no_gpu: bool = False, profilers: bool = True) -> Sample:
    """Activity and traffic are differences: a report takes two readings, or one after `start_counters`."""
    start = take_start()
    host = HostSensor(primed=start is not None)
    with MachineGpus(no_gpu=no_gpu) as gpus:
        if profilers:
            gpus.use_profilers()
        counting_t = gpus.counting_since_t() if start and not host.reads_power else None
        if start and counting_t is not None:
            _sleep_until(max(start.t + _SHORTEST_WINDOW_S, counting_t + _TRAFFIC_WINDOW_S, gpus.due_t))
        first = _sample(gpus, host, None)
        if start and counting_t is not None and not any(map(_awaits_activity, first.gpus)):
            cpu_pct = first.host.cpu_pct and start.without_our_share(first.host.cpu_pct)
            return replace(first, host=replace(first.host, cpu_pct=cpu_pct))
        _sleep_until(max(first.t + _SHORTEST_WINDOW_S, gpus.due_t))
        while gpus.profilers_are_starting():
            time.sleep(_SHORTEST_WINDOW_S)
        return _sample(gpus, host, None)


class Sampler:
    def __init__(
        self,
        publish: Callable[[Sample], None],
        worker_pid: Callable[[], int | None],
        interval: float,
        on_error: Callable[[Exception], None] | None = None,
    ) -> None:
        self._publish, self._worker_pid, self._interval = publish, worker_pid, interval
        self._on_error = on_error
        self.reads_at_stop = False
        """Whether stopping takes one last reading."""
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sensors", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(timeout=1)  # A hanging driver must not hold up the exit.

    def _run(self) -> None:
        try:
            self._read_until_stopped()
        except Exception as error:
            if self._on_error is None:
                raise
            self._on_error(error)

    def _read_until_stopped(self) -> None:
        host = HostSensor()
        with MachineGpus(_FIRST_ANSWER_S) as gpus:
            gpus.use_profilers()
            while True:
                sample = _sample(gpus, host, self._worker_pid())
                self._publish(sample)
                rest = self._interval - (time.monotonic() - sample.t)
                if self._stopping.wait(max(rest, self._interval / 2)):
                    break
            if self.reads_at_stop:
                self._publish(_sample(gpus, host, self._worker_pid()))
