"""How fast all cores together read RAM. It needs no numpy, so that `fit` stays quick."""

import contextlib
import ctypes
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

# Several times a core's share of any cache, yet quick to fill.
_BYTES = 96 * 2**20
_BYTES_A_THREAD = 48 * 2**20
_MOST_THREADS = 32
_PASSES = 2


def reading_threads() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed, _MOST_THREADS)


def measure_ram_bandwidth(threads: int) -> float:
    """Bytes a second. Each thread searches a block of its own for a byte that is not there."""
    total = min(max(_BYTES, threads * _BYTES_A_THREAD), psutil.virtual_memory().available // 4)
    size = max(mmap.PAGESIZE, total // threads)
    search = ctypes.CDLL(None).memchr
    search.argtypes, search.restype = (ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t), ctypes.c_void_p
    blocks = [mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON) for _ in range(threads)]
    for block in blocks:
        # Large pages make the first write several times quicker. Not every system has them.
        with contextlib.suppress(AttributeError, OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    addresses = [ctypes.addressof(ctypes.c_char.from_buffer(block)) for block in blocks]
    times = []
    with ThreadPoolExecutor(threads) as pool:
        # Pages that were never written are all one page of zeros, which would be read from a cache.
        list(pool.map(lambda address: ctypes.memset(address, 1, size), addresses))
        for _ in range(_PASSES):
            started = time.perf_counter()
            list(pool.map(lambda address: search(address, 0, size), addresses))
            times.append(time.perf_counter() - started)
    for block in blocks:
        block.close()
    return threads * size / min(times)
