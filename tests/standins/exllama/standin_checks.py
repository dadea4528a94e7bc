"""What every stand-in kernel shares: checks of its arguments, a count of its calls, and injected faults."""

import functools
import os
from collections import Counter
from pathlib import Path

import torch

calls = Counter()


def named_file(variable):
    """The file that an environment variable names, if it exists."""
    name = os.environ.get(variable)
    return Path(name) if name and Path(name).exists() else None


def kernel(function):
    """Counts the calls, and adds the function's name to the file STANDIN_CALLS at its first."""

    @functools.wraps(function)
    def counted(*args):
        if not calls[function.__name__] and "STANDIN_CALLS" in os.environ:
            with Path(os.environ["STANDIN_CALLS"]).open("a") as file:
                print(function.__name__, file=file)
        calls[function.__name__] += 1
        return function(*args)

    return counted


def check(name, tensor, dtype=torch.half, elements=None):
    """A kernel takes a bare pointer, so it would misread a tensor that fails this, often in silence."""
    assert not tensor.is_meta, f"{name} is missing"
    assert tensor.dtype == dtype, f"{name} is {tensor.dtype}, not {dtype}"
    assert tensor.is_contiguous(), f"{name} is strided: shape {tensor.shape}, strides {tensor.stride()}"
    assert elements in (None, tensor.numel()), f"{name} has {tensor.numel()} elements, not {elements}"
    return tensor


def optional(name, tensor, dtype=torch.half, elements=None):
    """The library passes a meta tensor for None."""
    return None if tensor.is_meta else check(name, tensor, dtype, elements)


def fail_if_asked():
    if fault := named_file("STANDIN_FAULT"):
        if fault.read_text() == "exit":
            print("CUDA error: out of memory q_matrix.cu 42", flush=True)
            os._exit(2)
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
