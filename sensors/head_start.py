"""Starting every counter before the imports, so that one report need not wait for its rates afterwards."""

import os
import time
from typing import NamedTuple

import psutil


class _Start(NamedTuple):
    t: float
    own_cpu_s: float

    def without_our_share(self, cpu_pct: float) -> float:
        """The imports fall into this reading's window, and are none of the machine's usual load."""
        core_seconds = (time.monotonic() - self.t) * (os.cpu_count() or 1)
        ours_pct = 100 * (time.process_time() - self.own_cpu_s) / core_seconds
        return round(max(0.0, cpu_pct - ours_pct), 1)


_starts: list[_Start] = []


def start_counters() -> None:
    """Call it on the thread that will take the report, since psutil keeps CPU times by thread."""
    psutil.cpu_percent()
    _starts[:] = [_Start(time.monotonic(), time.process_time())]
    from gputop_llm.sensors.nvidia.gpm import prime  # Only now, since CPU time needs the longer window.

    prime()


def take_start() -> _Start | None:
    """It serves one report."""
    return _starts.pop() if _starts else None
