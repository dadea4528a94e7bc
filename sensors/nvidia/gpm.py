"""GPM: the only true SM, tensor and DRAM activity in NVML (Hopper and newer)."""

import math
import threading
import time
from typing import Any

import pynvml

from gputop_llm.sensors.no_gpu import gpus_are_off
from gputop_llm.sensors.nvidia.calls import Calls
from gputop_llm.sensors.nvidia.traffic import TRAFFIC_FIELDS, Traffic

# NVML wants more than 100 ms between two samples.
MIN_GAP_S = 0.12
_PRIMING_TIMEOUT_S = 0.1
_MIB = 2**20
# Metric id: the reading it feeds, and the factor to that reading's unit.
_METRICS = {
    2: ("sm_pct", 1), 5: ("tensor_pct", 1), 10: ("dram_pct", 1), 12: ("fp_pct", 1), 13: ("fp_pct", 1),
    20: ("pcie_tx_bytes_s", _MIB), 21: ("pcie_rx_bytes_s", _MIB),
    60: ("nvlink_rx_bytes_s", _MIB), 61: ("nvlink_tx_bytes_s", _MIB),
}  # fmt: skip


class Gpm:
    def __init__(self, call: Calls, card: object, instance: int | None = None) -> None:
        self._call, self._card, self._instance = call, card, instance
        support = call("GpmQueryDeviceSupport", card)
        buffers = [call("GpmSampleAlloc") for _ in range(2)] if support and support.isSupportedDevice else []
        self._buffers = [buffer for buffer in buffers if buffer is not None]
        self._older_t: float | None = None
        self._values: dict[str, float] = {}
        self._query: Any = None

    def read(self) -> dict[str, float]:
        """Activity since the previous reading, by the name of the Gpu field. The first has none."""
        now = time.monotonic()
        if len(self._buffers) < 2 or (self._older_t is not None and now - self._older_t < MIN_GAP_S):
            return self._values
        older, newer = self._buffers
        if self._instance is None:
            taken = self._call("GpmSampleGet", self._card, newer)
        else:
            taken = self._call("GpmMigSampleGet", self._card, self._instance, newer)
        self._values = self._between(older, newer) if taken is not None and self._older_t is not None else {}
        self._older_t = None if taken is None else time.monotonic()
        self._buffers.reverse()
        return self._values

    @property
    def is_supported(self) -> bool:
        """A virtual GPU may claim GPM and then refuse to sample."""
        return len(self._buffers) == 2 and not self._call.unsupported("GpmSampleGet")

    @property
    def due_t(self) -> float:
        """The monotonic time from which a reading gives new values."""
        return 0 if self._older_t is None else self._older_t + MIN_GAP_S

    def _between(self, older: object, newer: object) -> dict[str, float]:
        if self._query is None:
            self._query = pynvml.c_nvmlGpmMetricsGet_t()
            self._query.version = pynvml.NVML_GPM_METRICS_GET_VERSION
            self._query.numMetrics = len(_METRICS)
            for position, metric_id in enumerate(_METRICS):
                self._query.metrics[position].metricId = metric_id
        self._query.sample1, self._query.sample2 = older, newer
        values: dict[str, float] = {}
        if self._call("GpmMetricsGet", self._query) is not None:
            for (name, factor), metric in zip(_METRICS.values(), self._query.metrics, strict=False):
                if metric.nvmlReturn == 0 and math.isfinite(metric.value):
                    values[name] = max(values.get(name, 0.0), metric.value * factor)
        return values

    def close(self) -> None:
        while self._buffers:
            self._call("GpmSampleFree", self._buffers.pop())


primed: dict[int, Gpm] = {}
primed_traffic: dict[int, Traffic] = {}
"""Both by the card's index. Whoever opens a card takes its entries."""


def prime() -> None:
    """Take every card's first sample now, for a single report. A slow driver is not waited for."""

    def sample_all() -> None:
        call = Calls()
        call("Init")
        for index in range(call("DeviceGetCount") or 0):
            card = Calls()("DeviceGetHandleByIndex", index)
            if card is not None:
                gpm, traffic = Gpm(Calls(), card), Traffic()
                gpm.read()
                traffic.rates(Calls().fields(card, list(TRAFFIC_FIELDS)))
                primed[index], primed_traffic[index] = gpm, traffic

    if gpus_are_off():
        return
    thread = threading.Thread(target=sample_all, name="priming", daemon=True)
    thread.start()
    thread.join(_PRIMING_TIMEOUT_S)
