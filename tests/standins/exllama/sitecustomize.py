"""Makes CPU torch look like CUDA to the real exllamav2 package, in any process with this folder on its path.

STANDIN_CUDA_GPUS, STANDIN_CAPABILITY: the GPUs to pretend. STANDIN_SABOTAGE: names, comma-separated, of
functions of our causality module to turn into no-ops, to prove that the tests notice.
"""

import contextlib
import functools
import importlib.util
import math
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import standin_memory as memory


def nothing(*args, **kwargs):
    return None


def placed(tensor, device, *args, **kwargs):
    """The tensor stays where it is, and counts against the device's memory."""
    for part in tensor if isinstance(tensor, tuple | list) else (tensor,):
        if part is not None and not memory.count(part, device):
            raise sys.modules["torch"].OutOfMemoryError("CUDA out of memory")
    return tensor


class Event:
    """The stand-in's work is done as it is queued, so the host's clock is the device's."""

    def __init__(self, enable_timing=False):
        self.is_timed = enable_timing

    def record(self, stream):
        self.stream, self.t = stream, time.perf_counter()

    def elapsed_time(self, end):
        assert self.is_timed and end.is_timed and self.stream is end.stream and self.t <= end.t
        return 1000 * (end.t - self.t)


def pretend_cuda(torch):
    if file := os.environ.get("STANDIN_WORKER_FILE"):
        Path(file).write_text(str(os.getpid()))

    def properties(ordinal):
        # CUDA's order is not NVML's: here it is the reverse.
        nvml_index = len(os.environ.get("STANDIN_GPUS", "").split(",")) - 1 - ordinal
        return SimpleNamespace(
            name="Stand-in GPU",
            uuid=f"00000000-aaaa-bbbb-cccc-{nvml_index:012x}",
            major=int(os.environ.get("STANDIN_CAPABILITY", 8)),
            minor=0,
        )

    def on_cpu(make):
        @functools.wraps(make)
        def made(*args, **kwargs):
            device = kwargs.get("device")
            on_gpu = device is not None and memory.ordinal_of(device) is not None
            if on_gpu:
                kwargs["device"] = "cpu"
            kwargs.pop("pin_memory", None)
            if args and isinstance(args[0], tuple) and math.prod(args[0]) >= 2**30:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return placed(make(*args, **kwargs), device) if on_gpu else make(*args, **kwargs)

        return made

    importlib.import_module("torch.nn.attention.bias")  # before torch claims to have CUDA
    torch.version.cuda = "13.0"
    cuda = torch.cuda
    cuda.is_available = lambda: cuda.device_count() > 0
    cuda.device_count = lambda: int(os.environ.get("STANDIN_CUDA_GPUS", 1))
    cuda.get_device_properties = properties
    cuda.Event = Event
    cuda.memory_allocated = lambda *args: 0
    cuda.mem_get_info = lambda index=0: (memory.capacity(index) - memory.used[index], memory.capacity(index))
    cuda.max_memory_reserved = cuda.max_memory_allocated = lambda gpu=0: memory.peak[memory.ordinal_of(gpu)]
    cuda.reset_peak_memory_stats = memory.reset_peak
    cuda.synchronize = cuda.set_stream = cuda.set_device = cuda.empty_cache = nothing
    cuda.device = lambda device: contextlib.nullcontext()
    for name in ("empty", "empty_like", "zeros", "ones", "randn", "randint", "rand", "arange", "tensor"):
        setattr(torch, name, on_cpu(getattr(torch, name)))


def redirect_devices(package):
    for name, module in list(sys.modules.items()):
        if name.startswith("exllamav2."):
            if hasattr(module, "_torch_device"):
                module._torch_device = memory.Device
            if hasattr(module, "safe_move_tensor"):
                module.safe_move_tensor = placed
    package.model.set_device_streams = nothing
    package.device.global_streams.update(
        {index: SimpleNamespace(cuda_stream=0, synchronize=nothing) for index in range(8)}
    )


def sabotage(causality):
    for name in filter(None, os.environ.get("STANDIN_SABOTAGE", "").split(",")):
        assert hasattr(causality, name)
        setattr(causality, name, nothing)


def shrink_roof_kernels(gpu_roofs):
    gpu_roofs.STREAM_BYTES, gpu_roofs.SIDE = 2**18, 64


class AfterImport:
    def __init__(self, hooks):
        self.hooks = hooks

    def find_spec(self, name, path, target=None):
        hook = self.hooks.pop(name, None)
        if hook is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.hooks[name] = hook
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_patch(module):
            execute(module)
            hook(module)

        spec.loader.exec_module = execute_then_patch
        return spec


sys.meta_path.insert(
    0,
    AfterImport(
        {
            "torch": pretend_cuda,
            "exllamav2": redirect_devices,
            "gputop_llm.engines.exllamav2.causality": sabotage,
            "gputop_llm.engines.exllamav2.gpu_roofs": shrink_roof_kernels,
        }
    ),
)
