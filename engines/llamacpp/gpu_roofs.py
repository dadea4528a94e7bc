"""A GPU's roofs, measured with ggml itself: a llama.cpp installation has no torch."""

from ctypes import c_char_p, c_int, c_int64, c_uint8, c_void_p

from gputop_llm.core.model import Rates
from gputop_llm.engines.llamacpp.ggml import call, new_context
from gputop_llm.sensors.timing import TimedRates, Timing, time_rate

_F32, _F16 = 0, 1
_ROW = 8192


def _time_product(backend: c_void_p, amount: int, inner: int, rows: int, columns: int) -> Timing:
    context = new_context()
    try:
        matrix = call("new_tensor_2d", c_void_p, context, c_int(_F16), c_int64(inner), c_int64(rows))
        vectors = call("new_tensor_2d", c_void_p, context, c_int(_F32), c_int64(inner), c_int64(columns))
        graph = call("new_graph", c_void_p, context)
        call("build_forward_expand", None, graph, call("mul_mat", c_void_p, context, matrix, vectors))
        memory = call("backend_alloc_ctx_tensors", c_void_p, context, backend)

        def multiply() -> None:
            if call("backend_graph_compute", c_int, backend, graph) != 0:
                raise RuntimeError("the device refused a matrix product")

        try:
            # This byte repeats into a small, normal number in both FP16 and FP32.
            call("backend_buffer_clear", None, memory, c_uint8(0x35))
            return time_rate(amount, multiply)
        finally:
            call("backend_buffer_free", None, memory)
    finally:
        call("free", None, context)


def measure_backend(name: str, stream_bytes: int = 2**30, side: int = 8192) -> Rates:
    backend = call("backend_init_by_name", c_void_p, c_char_p(name.encode()), None)
    try:
        rows = stream_bytes // (2 * _ROW)
        return TimedRates.of(
            _time_product(backend, 2 * _ROW * rows, _ROW, rows, 1),
            _time_product(backend, 2 * side**3, side, side, side),
        )
    finally:
        call("backend_free", None, backend)
