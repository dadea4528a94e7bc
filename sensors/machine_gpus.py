"""All of this machine's GPUs, whoever made them."""

from collections.abc import Callable

from msgspec.structs import replace

from gputop_llm.core.readings import Gpu
from gputop_llm.sensors.apple import AppleIoreg
from gputop_llm.sensors.driver_wait import START_TIMEOUT_S
from gputop_llm.sensors.drm.sources import AmdSysfs, IntelSysfs
from gputop_llm.sensors.no_gpu import NO_GPU_REASON
from gputop_llm.sensors.nvidia.nvml import Nvml
from gputop_llm.sensors.source import GpuSource

SOURCES: list[type[GpuSource]] = [Nvml, AmdSysfs, IntelSysfs, AppleIoreg]
"""GPUs are numbered in this order, so NVIDIA's keep the numbers that nvidia-smi gives them."""


class MachineGpus:
    """Reads every source as one. Use it in a `with` block."""

    def __init__(self, start_timeout_s: float = START_TIMEOUT_S, no_gpu: bool = False) -> None:
        self._sources = [] if no_gpu else [source(start_timeout_s) for source in SOURCES]

    def use_profilers(self) -> None:
        """From now on, also read SM activity through DCGM or CUPTI, which need processes of their own."""
        for source in self._sources:
            source.use_profilers()

    def profilers_are_starting(self) -> bool:
        return any(source.profilers_are_starting() for source in self._sources)

    def read(self) -> tuple[Gpu, ...]:
        return self._numbered(lambda source: source.read())

    def identities(self) -> tuple[Gpu, ...]:
        """What never changes, without the cost of a reading."""
        return self._numbered(lambda source: source.identities())

    def _numbered(self, ask: Callable[[GpuSource], tuple[Gpu, ...]]) -> tuple[Gpu, ...]:
        gpus: list[Gpu] = []
        for source in self._sources:
            first = gpus[-1].index + 1 if gpus else 0
            gpus += (replace(gpu, index=first + gpu.index) if first else gpu for gpu in ask(source))
        return tuple(gpus)

    @property
    def no_gpu_reason(self) -> str | None:
        if any(source.devices for source in self._sources):
            return None
        if not self._sources:
            return NO_GPU_REASON
        reasons = dict.fromkeys(source.no_gpu_reason for source in self._sources)
        return "; ".join(filter(None, reasons)) or "no driver lists one"

    @property
    def driver_fault(self) -> str | None:
        """Why one vendor's GPUs may be missing while another's are listed."""
        if not any(source.devices for source in self._sources):
            return None
        faults = (each.no_gpu_reason for each in self._sources if each.no_gpu_reason != each.usual_absence)
        return "; ".join(filter(None, faults)) or None

    @property
    def due_t(self) -> float:
        """The monotonic time from which a second reading has its rates."""
        return max((source.due_t for source in self._sources), default=0)

    def counting_since_t(self) -> float | None:
        """When the last card's counters were started; None if some card's were not."""
        self.identities()  # Opens the cards.
        starts = [device.counting_since_t for source in self._sources for device in source.devices]
        return None if None in starts else max(filter(None, starts), default=0.0)

    def driver_version(self) -> str | None:
        """The version of the first driver that has a GPU."""
        return next((source.driver_version() for source in self._sources if source.devices), None)

    def cuda_version(self) -> str | None:
        return next(filter(None, (source.cuda_version() for source in self._sources if source.devices)), None)

    def __enter__(self) -> "MachineGpus":
        return self

    def __exit__(self, *_: object) -> None:
        for source in self._sources:
            source.__exit__()
