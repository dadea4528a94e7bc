"""Timing this CPU's kernels for a model's weights and for Q4_0, to tell what fewer bits would gain.

Bytes alone cannot tell: on some CPUs, unpacking 4-bit weights takes longer than reading them.
"""

import ctypes
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint8, c_void_p
from typing import Any

from gputop_llm.core.model import ModelInfo
from gputop_llm.engines.engine import WeightKernels
from gputop_llm.engines.llamacpp.ggml import call, new_context

_TYPES = {"F32": 0, "F16": 1, "Q4_0": 2, "Q8_0": 8, "Q6_K": 14, "BF16": 30}
_CPU_DEVICE = 0
_SAMPLE_WEIGHTS = 2**25
_MOST_MATRICES = 64
_K_BLOCK, _BLOCK = 256, 32
# Repeated, this byte is a normal number in every type, and a valid scale in every block.
_FILL = 0x3C


def _extension(device: Any, name: str, signature: Any) -> Any:
    registry = call("backend_dev_backend_reg", c_void_p, device)
    return signature(call("backend_reg_get_proc_address", c_void_p, registry, c_char_p(name.encode())).value)


def _buffer_types(device: Any) -> list[Any]:
    """In llama.cpp's order: those that repack weights for faster kernels, then plain memory."""
    signature = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)
    extra = _extension(device, "ggml_backend_dev_get_extra_bufts", signature)(device)
    repacking = [c_void_p(address) for address in itertools.takewhile(bool, extra)]
    return [*repacking, call("backend_dev_buffer_type", c_void_p, device)]


class _Kernels:
    def __init__(self, width: int, threads: int, stack: ExitStack) -> None:
        self._width, self._stack = width, stack
        self._device = call("backend_dev_by_type", c_void_p, c_int(_CPU_DEVICE))
        self._backend = call("backend_dev_init", c_void_p, self._device, None)
        stack.callback(call, "backend_free", None, self._backend)
        set_threads = ctypes.CFUNCTYPE(None, c_void_p, c_int)
        _extension(self._device, "ggml_backend_set_n_threads", set_threads)(self._backend, threads)

    def _context(self) -> Any:
        context = new_context()
        self._stack.callback(call, "free", None, context)
        return context

    def _tensor(self, context: Any, kind: str, rows: int) -> Any:
        size = c_int64(self._width), c_int64(rows)
        return call("new_tensor_2d", c_void_p, context, c_int(_TYPES[kind]), *size)

    def _allocated(self, function: str, context: Any, place: Any) -> Any:
        memory = call(function, c_void_p, context, place)
        self._stack.callback(call, "backend_buffer_free", None, memory)
        return memory

    def _graph(self, kind: str, count: int, rows: int, buffer_type: Any) -> Any:
        """`count` matrices, each times a vector; None if such a buffer cannot hold that type."""
        weights, work = self._context(), self._context()
        matrices = [self._tensor(weights, kind, rows) for _ in range(count)]
        self._allocated("backend_alloc_ctx_tensors_from_buft", weights, buffer_type)
        vector = self._tensor(work, "F32", 1)
        products = [call("mul_mat", c_void_p, work, matrix, vector) for matrix in matrices]
        if not call("backend_dev_supports_op", c_bool, self._device, products[0]):
            return None
        graph = call("new_graph", c_void_p, work)
        data = bytes([_FILL]) * call("nbytes", c_size_t, matrices[0])
        for matrix, product in zip(matrices, products, strict=True):
            call("backend_tensor_set", None, matrix, data, c_size_t(0), c_size_t(len(data)))
            call("build_forward_expand", None, graph, product)
        memory = self._allocated("backend_alloc_ctx_tensors", work, self._backend)
        call("backend_buffer_clear", None, memory, c_uint8(_FILL))
        return graph

    def timer(self, kind: str) -> Callable[[], float]:
        """A function that multiplies by a sample of weights, and returns the seconds for each one."""
        rows = 2 * self._width
        count = min(_MOST_MATRICES, max(1, _SAMPLE_WEIGHTS // (rows * self._width)))
        graphs = (self._graph(kind, count, rows, place) for place in _buffer_types(self._device))
        graph = next(filter(None, graphs), None)

        def seconds_per_weight() -> float:
            started = time.perf_counter()
            if graph is None or call("backend_graph_compute", c_int, self._backend, graph) != 0:
                raise RuntimeError(f"the CPU refused a product in {kind}")
            return (time.perf_counter() - started) / (count * rows * self._width)

        return seconds_per_weight


@contextmanager
def weight_kernels(info: ModelInfo, vocabulary: int) -> Iterator[WeightKernels | None]:
    """None unless the model is wholly on the CPU, in a format that Q4_0 would clearly shrink."""
    width = info.shape.head.matrix_parameters // vocabulary if info.shape else 0
    if info.gpus or info.format not in _TYPES or info.format == "Q4_0" or not width or width % _BLOCK:
        yield None
        return
    # llama.cpp keeps the head at Q6_K, and uses Q8_0 for that where a row is not whole blocks.
    six_bit = "Q8_0" if width % _K_BLOCK else "Q6_K"
    kinds = (six_bit if info.format == "Q6_K" else info.format, "Q4_0", six_bit)
    with ExitStack() as stack:
        kernels = _Kernels(width, info.threads or 1, stack)
        yield WeightKernels(*map(kernels.timer, kinds))
