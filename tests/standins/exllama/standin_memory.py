"""The memory of pretended GPUs: what is allocated on each, its peak, and running out.

STANDIN_GPU_MIB: each GPU's size, comma-separated (default: 20 GiB free on each). Only tensors that are
made on a GPU by name, or moved there, count; results of arithmetic do not.
"""

import os
import weakref
from collections import Counter

used, peak = Counter(), Counter()
_counted = weakref.WeakSet()


class Device(str):
    """The CPU to torch, and a GPU to us."""

    def __new__(cls, ordinal):
        device = super().__new__(cls, "cpu")
        device.ordinal = ordinal
        return device


def ordinal_of(device):
    """None for the CPU."""
    if isinstance(device, Device):
        device = device.ordinal
    if isinstance(device, int):
        return device if device >= 0 else None
    return int(str(device).partition(":")[2] or 0) if str(device).startswith("cuda") else None


def capacity(ordinal):
    sizes = os.environ.get("STANDIN_GPU_MIB")
    return int(float(sizes.split(",")[ordinal]) * 2**20) if sizes else 20 * 2**30


def reset_peak(device=0):
    peak[ordinal_of(device)] = used[ordinal_of(device)]


def count(tensor, device):
    """Charges the tensor's storage to the device until it is freed. False if it does not fit."""
    ordinal, storage = ordinal_of(device), tensor.untyped_storage()
    if ordinal is None or storage in _counted:
        return True
    if used[ordinal] + storage.nbytes() > capacity(ordinal):
        return False
    _counted.add(storage)
    used[ordinal] += storage.nbytes()
    peak[ordinal] = max(peak[ordinal], used[ordinal])
    weakref.finalize(storage, used.subtract, {ordinal: storage.nbytes()}).atexit = False
    return True
