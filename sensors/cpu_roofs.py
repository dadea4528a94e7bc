"""The CPU's two roofs, measured with numpy's BLAS on the threads that the engine uses."""

from pathlib import Path

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

from gputop_llm.core.model import Rates
from gputop_llm.core.roofline.verdict import STARVED
from gputop_llm.sensors.core_wait import CoreWait
from gputop_llm.sensors.timing import TimedRates, Timing, time_rate

_LEAST_BYTES = 512 * 2**20
_ROW = 4096


def _last_level_cache_bytes() -> int:
    caches = {}
    for folder in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3"):
        try:
            caches[(folder / "shared_cpu_list").read_text()] = int((folder / "size").read_text().strip("K\n"))
        except (OSError, ValueError):
            continue
    return 1024 * sum(caches.values())


def _bandwidth() -> Timing:
    """A matrix times a vector reads each byte once, as decode does. The matrix must dwarf the caches."""
    size = min(max(_LEAST_BYTES, 4 * _last_level_cache_bytes()), psutil.virtual_memory().available // 4)
    matrix, vector = np.ones((size // (4 * _ROW), _ROW), np.float32), np.ones(_ROW, np.float32)
    return time_rate(matrix.nbytes, lambda: matrix @ vector)


def measure_cpu_roofs(threads: int) -> tuple[Rates, bool]:
    """The rates, and whether this process had the cores to itself."""
    side = 1024 if threads <= 2 else 2048 if threads <= 16 else 4096
    square, product = np.ones((side, side), np.float32), np.empty((side, side), np.float32)
    with threadpool_limits(threads):
        whole = CoreWait()
        bandwidth = _bandwidth()
        multiplying = CoreWait()
        compute = time_rate(2 * side**3, lambda: np.matmul(square, square, out=product))
        lost = max(multiplying.lost(threads), whole.share() or 0)
    return TimedRates.of(bandwidth, compute), lost < STARVED
