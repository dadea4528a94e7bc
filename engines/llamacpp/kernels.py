"""Timing this CPU's matrix kernels: a model's own, with and without memory to wait for, and Q4_0's.

Bytes alone tell neither what binds nor what fewer bits gain: unpacking can take longer than reading.
"""

import ctypes
import itertools
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint8, c_void_p
from typing import Any

from gputop_llm.core.model import ModelInfo
from gputop_llm.engines.engine import WeightKernels
from gputop_llm.engines.llamacpp.ggml import call, new_context
from gputop_llm.models.formats.ggml_types import BY_NAME, FALLBACKS, TENSOR_TYPES

_TYPES = {kind.name: number for number, kind in TENSOR_TYPES.items()}
# A file of another format mixes these with other types, so what Q4_0 would gain is not timed for it.
_SHRINKABLE = ("F32", "F16", "BF16", "Q8_0", "Q6_K")
_CPU_DEVICE = 0
_SAMPLE_WEIGHTS = 2**25
_MOST_MATRICES = 64
_MOST_PRODUCTS = 512
_CACHED_BYTES_A_THREAD = 2**19
# Repacking takes rows in groups of up to this many.
_ROW_GROUP = 16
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
        self._width, self._threads, self._stack = width, threads, stack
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

    def _graph(self, kind: str, count: int, rows: int, uses: int, buffer_type: Any) -> Any:
        """`count` matrices, each times a vector `uses` times; None if such a buffer cannot hold that type."""
        weights, work = self._context(), self._context()
        matrices = [self._tensor(weights, kind, rows) for _ in range(count)]
        self._allocated("backend_alloc_ctx_tensors_from_buft", weights, buffer_type)
        vector = self._tensor(work, "F32", 1)
        products = [call("mul_mat", c_void_p, work, matrix, vector) for matrix in matrices * uses]
        if not call("backend_dev_supports_op", c_bool, self._device, products[0]):
            return None
        graph = call("new_graph", c_void_p, work)
        data = bytes([_FILL]) * call("nbytes", c_size_t, matrices[0])
        for matrix in matrices:
            call("backend_tensor_set", None, matrix, data, c_size_t(0), c_size_t(len(data)))
        for product in products:
            call("build_forward_expand", None, graph, product)
        memory = self._allocated("backend_alloc_ctx_tensors", work, self._backend)
        call("backend_buffer_clear", None, memory, c_uint8(_FILL))
        return graph

    def from_memory(self, kind: str) -> Callable[[], float]:
        """Each weight is used once, and the model's own passes clear the cache in between."""
        rows = 2 * self._width
        count = min(_MOST_MATRICES, max(1, _SAMPLE_WEIGHTS // (rows * self._width)))
        return self._timer(kind, count, rows, uses=1)

    def from_cache(self, kind: str) -> Callable[[], float]:
        """One small matrix is used again and again, which leaves the arithmetic alone."""
        group_bytes = BY_NAME[kind].bytes_of(_ROW_GROUP * self._width)
        rows = _ROW_GROUP * self._threads * max(1, _CACHED_BYTES_A_THREAD // group_bytes)
        uses = min(_MOST_PRODUCTS, 4 * _SAMPLE_WEIGHTS * self._threads // (rows * self._width))
        return self._timer(kind, 1, rows, uses)

    def _timer(self, kind: str, count: int, rows: int, uses: int) -> Callable[[], float]:
        """A function that multiplies by a sample of weights, and returns the seconds for each one."""
        graphs = (self._graph(kind, count, rows, uses, place) for place in _buffer_types(self._device))
        graph = next(filter(None, graphs), None)

        def seconds_per_weight() -> float:
            started = time.perf_counter()
            if graph is None or call("backend_graph_compute", c_int, self._backend, graph) != 0:
                raise RuntimeError(f"the CPU refused a product in {kind}")
            return (time.perf_counter() - started) / (count * uses * rows * self._width)

        return seconds_per_weight


def main_type(file_format: str, width: int) -> str | None:
    """The type of most matrices in a file of that format, if it is known."""
    name = re.sub(r"(?<=_K)_[SML]$|_MOE$", "", file_format)
    if name in BY_NAME and width % BY_NAME[name].block == 0:
        return name
    return main_type(FALLBACKS[name], width) if name in ("Q4_K", "Q5_K", "Q6_K") else None


@contextmanager
def weight_kernels(info: ModelInfo, vocabulary: int) -> Iterator[WeightKernels | None]:
    """None unless the model is wholly on the CPU, and its matrices are of a known type."""
    width = info.shape.head.matrix_parameters // vocabulary if info.shape else 0
    kind = main_type(info.format, width) if width and not info.gpus else None
    if kind is None:
        yield None
        return
    head = main_type("Q6_K", width)  # Q4_0 keeps it at that.
    compared = (kind, "Q4_0", head) if head and info.format in _SHRINKABLE else ()
    with ExitStack() as stack:
        kernels = _Kernels(width, info.threads or 1, stack)
        yield WeightKernels(kernels.from_cache(kind), tuple(map(kernels.from_memory, compared)))
