"""A GPU's roofs, measured with ggml itself: a llama.cpp installation has no torch."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint8, c_void_p
from typing import Any

from llama_cpp._ggml import libggml

from gputop_llm.core.model import Rates
from gputop_llm.sensors.timing import best_rate

_F32, _F16 = 0, 1
_ROW = 8192


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def _call(name: str, returns: Any, *args: Any) -> Any:
    function = libggml[f"ggml_{name}"]
    function.restype = returns
    result = function(*args)
    if returns is not c_void_p:
        return result
    if result is None:
        raise RuntimeError(f"too little free memory for ggml_{name}")
    return c_void_p(result)


def _products_per_second(backend: c_void_p, inner: int, rows: int, columns: int) -> float:
    context = _call("init", c_void_p, _InitParams(2**22, None, True))
    try:
        matrix = _call("new_tensor_2d", c_void_p, context, c_int(_F16), c_int64(inner), c_int64(rows))
        vectors = _call("new_tensor_2d", c_void_p, context, c_int(_F32), c_int64(inner), c_int64(columns))
        graph = _call("new_graph", c_void_p, context)
        _call("build_forward_expand", None, graph, _call("mul_mat", c_void_p, context, matrix, vectors))
        memory = _call("backend_alloc_ctx_tensors", c_void_p, context, backend)

        def multiply() -> None:
            if _call("backend_graph_compute", c_int, backend, graph) != 0:
                raise RuntimeError("the device refused a matrix product")

        try:
            # This byte repeats into a small, normal number in both FP16 and FP32.
            _call("backend_buffer_clear", None, memory, c_uint8(0x35))
            return best_rate(1, multiply)
        finally:
            _call("backend_buffer_free", None, memory)
    finally:
        _call("free", None, context)


def measure_backend(name: str, stream_bytes: int = 2**30, side: int = 8192) -> Rates:
    backend = _call("backend_init_by_name", c_void_p, c_char_p(name.encode()), None)
    try:
        rows = stream_bytes // (2 * _ROW)
        return Rates(
            2 * _ROW * rows * _products_per_second(backend, _ROW, rows, 1),
            2 * side**3 * _products_per_second(backend, side, side, side),
        )
    finally:
        _call("backend_free", None, backend)
