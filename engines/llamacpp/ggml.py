"""Calling ggml, for which llama-cpp-python has no bindings."""

import ctypes
from ctypes import c_bool, c_size_t, c_void_p
from typing import Any

from llama_cpp._ggml import libggml


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def call(name: str, returns: Any, *args: Any) -> Any:
    function = libggml[f"ggml_{name}"]
    function.restype = returns
    result = function(*args)
    if returns is not c_void_p:
        return result
    if result is None:
        raise RuntimeError(f"too little free memory for ggml_{name}")
    return c_void_p(result)


def new_context() -> Any:
    """For tensors' descriptions only: a backend allocates their data."""
    return call("init", c_void_p, _InitParams(2**22, None, True))
