"""A stand-in for cupti-python 13.4's collector, with its refusals. Its numbers are made up.

STANDIN_CHIP         AD102, GA100 or TU104. What each can sample in one pass is as CUPTI 13.5 schedules it.
STANDIN_CUPTI_FAULT  denied, taken, overflow (once) or crash
"""

import enum
import os
from typing import NamedTuple

from cuda.bindings import driver

CHIP, FAULT = os.environ.get("STANDIN_CHIP", "AD102"), os.environ.get("STANDIN_CUPTI_FAULT")
EVERYWHERE = {"sm__cycles_active": 62, "dramc__throughput": 57}
SINCE_AMPERE = EVERYWHERE | {"dram__throughput": 58, "sm__pipe_tensor_cycles_active_realtime": 3}
IN_ONE_PASS = {
    "AD102": SINCE_AMPERE,
    "GA100": SINCE_AMPERE | {"sm__pipe_fma_cycles_active": 5},
    "TU104": EVERYWHERE | {"sm__pipe_shared_cycles_active_realtime": 4},
}[CHIP]
TriggerMode = enum.Enum("TriggerMode", "GPU_SYSCLK_INTERVAL GPU_TIME_INTERVAL")


class Sample(NamedTuple):
    start_timestamp: int
    end_timestamp: int
    metric_values: list[float]


class Collector:
    def __init__(self, device_index=0):
        self._index, self._values, self._started, self._overflows = (
            device_index,
            None,
            False,
            FAULT == "overflow",
        )

    def enable(self):
        assert driver.current == [self._index]
        if FAULT == "denied":
            raise PermissionError("no privileges")
        if FAULT == "taken":
            raise RuntimeError("sampling is already enabled")
        if FAULT == "crash":
            os._exit(139)

    def configure(self, *, metrics, hardware_buffer_size, sampling_interval, trigger_mode):
        assert hardware_buffer_size <= 2**25 and sampling_interval >= 10**7
        self._values = None
        names = [metric.removesuffix(".avg.pct_of_peak_sustained_elapsed") for metric in metrics]
        can_trigger = CHIP == "AD102" or trigger_mode is TriggerMode.GPU_SYSCLK_INTERVAL
        if not can_trigger or not IN_ONE_PASS.keys() >= set(names):
            raise ValueError("not supported")
        self._values = [IN_ONE_PASS[name] + self._index for name in names]

    def start(self):
        assert self._values and not self._started
        self._started = True

    def stop(self):
        self._started = False

    def decode(self, max_samples=10000):
        """Only a mean that is weighted by length, and skips NaN, gives the values of IN_ONE_PASS."""
        assert self._started
        if self._overflows:
            self._overflows = False
            raise MemoryError
        spans = [(0, 30, -1), (30, 40, 3), (40, 50, float("nan"))]
        return [
            Sample(start, end, [value + offset for value in self._values]) for start, end, offset in spans
        ]

    def disable(self):
        pass
