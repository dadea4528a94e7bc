"""The only importer of CUPTI. It prints a line of JSON for each GPU, four times a second."""

import contextlib
import json
import math
import signal
import statistics
import time
from collections.abc import Sequence

from cuda.bindings import driver
from cupti.pm_sampling import Collector, TriggerMode

from gputop_llm.sensors.nvidia.sm_reasons import CUPTI_DENIED, CUPTI_TAKEN

# By the name of the Gpu field, the counters to try. Turing has room for only the second of each pair,
# and an RTX 30 or 40 has none for the FMA pipe.
_COUNTERS = {
    "sm_pct": ("sm__cycles_active",),
    "dram_pct": ("dram__throughput", "dramc__throughput"),
    "tensor_pct": ("sm__pipe_tensor_cycles_active_realtime", "sm__pipe_shared_cycles_active_realtime"),
    "fp_pct": ("sm__pipe_fma_cycles_active",),
}
_AS_PERCENT = ".avg.pct_of_peak_sustained_elapsed"
# CUPTI's defaults are 512 MiB and a sample every 10 microseconds, each of which is slow to evaluate.
_BUFFER_BYTES = 16 * 2**20
_MOST_SAMPLES = 256
# Nanoseconds; or on Turing and the A100, which can only count those, cycles of a clock of 1 to 2 GHz.
_SAMPLING_INTERVAL = 50_000_000
_REPORT_S = 0.25


def _open_context(index: int) -> None:
    """NVIDIA's example makes a context before it samples, so this does too."""
    (status,) = driver.cuInit(0)
    if not status:
        status, device = driver.cuDeviceGet(index)
    if not status:
        status, context = driver.cuDevicePrimaryCtxRetain(device)
    if not status:
        (status,) = driver.cuCtxSetCurrent(context)
    if status:
        raise OSError(f"CUDA error {int(status)}")


class _Card:
    def __init__(self, index: int, cleanup: contextlib.ExitStack) -> None:
        _open_context(index)
        self._collector = Collector(index)
        self._collector.enable()
        cleanup.callback(self._collector.disable)
        self._fields = self._configure()
        self._collector.start()

    def _configure(self) -> list[str]:
        """Take as many counters as this card can collect in one pass, and return their fields."""
        chosen: dict[str, str] = {}
        for field, counters in _COUNTERS.items():
            for counter in counters:
                if self._accepts([*chosen.values(), counter]):
                    chosen[field] = counter
                    break
        # Once more, since the last attempt may have been a refused one.
        if "sm_pct" not in chosen or not self._accepts(list(chosen.values())):
            raise ValueError("this card's SM counter cannot be sampled")
        return list(chosen)

    def _accepts(self, counters: list[str]) -> bool:
        for trigger in (TriggerMode.GPU_TIME_INTERVAL, TriggerMode.GPU_SYSCLK_INTERVAL):
            with contextlib.suppress(ValueError):
                self._collector.configure(
                    metrics=[counter + _AS_PERCENT for counter in counters],
                    hardware_buffer_size=_BUFFER_BYTES,
                    sampling_interval=_SAMPLING_INTERVAL,
                    trigger_mode=trigger,
                )
                return True
        return False

    def read(self) -> dict[str, float]:
        """Each counter's mean since the last reading, weighted by the length of its samples."""
        try:
            samples = list(self._collector.decode(_MOST_SAMPLES))
        except MemoryError:  # The buffer overflowed while this process was held up.
            self._collector.stop()
            self._collector.start()
            return {}
        activity = {}
        for position, field in enumerate(self._fields):
            pairs = [(s.metric_values[position], s.end_timestamp - s.start_timestamp) for s in samples]
            usable = [(value, length) for value, length in pairs if math.isfinite(value) and length > 0]
            if usable:
                weighted = statistics.fmean(value * length for value, length in usable)
                activity[field] = round(weighted / statistics.fmean(length for _, length in usable), 1)
        return activity


def _say(uuid: str, activity: dict[str, float], failure: str | None = None) -> None:
    print(json.dumps([uuid, activity, failure]), flush=True)


def _explain(error: Exception) -> str:
    if isinstance(error, PermissionError) or "INSUFFICIENT_PRIVILEGES" in str(error):
        return CUPTI_DENIED
    if "already enabled" in str(error) or "HARDWARE_BUSY" in str(error):
        return CUPTI_TAKEN
    return f"CUPTI failed ({' '.join(str(error).split())[:160] or type(error).__name__})"


def main(uuids: Sequence[str]) -> None:
    """CUDA must number the GPUs as `uuids` lists them."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cards: dict[str, _Card] = {}
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError), contextlib.ExitStack() as cleanup:
        for index, uuid in enumerate(uuids):
            try:
                cards[uuid] = _Card(index, cleanup)
            except Exception as error:
                _say(uuid, {}, _explain(error))
        while cards:
            time.sleep(_REPORT_S)
            for uuid, card in list(cards.items()):
                try:
                    activity = card.read()
                except Exception as error:
                    _say(uuid, {}, _explain(error))
                    del cards[uuid]
                else:
                    _say(uuid, activity)
