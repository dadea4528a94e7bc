"""One look at the hardware. Every reading may be absent, and absent is None."""

import re
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from gputop_llm.core.model import Rates
from gputop_llm.core.roofline.verdict import Bound, Verdict, from_counters

# Below this share of active SMs a GPU is idle, and an idle GPU has no verdict.
IDLE_SM_PCT = 3.0
# From this load of the memory controller on, memory is taken to be the limit.
MEMORY_HINT_PCT = 50.0
_BRAND = re.compile(
    r"^(NVIDIA (GeForce )?|GeForce |AMD Radeon (?=RX)|AMD Instinct |AMD (?=Radeon)|Intel (?=Arc))"
)


def hinted_bound(memory_load_pct: float | None) -> Bound:
    """A high load points at memory. A low one cannot tell compute from overhead, so it points nowhere."""
    return "memory" if memory_load_pct is not None and memory_load_pct >= MEMORY_HINT_PCT else "unknown"


class InferenceServer(Struct, frozen=True):
    """The server that a process is, or works for."""

    kind: str
    pid: int
    address: str
    """host:port"""
    model: str | None = None


class GpuProcess(Struct, frozen=True, omit_defaults=True):
    pid: int
    name: str | None
    user: str | None
    memory_bytes: int | None
    graphics: bool = False
    command: str | None = None
    """One printable line, with whatever looks like a secret masked."""
    cpu_pct: float | None = None
    """Of one core."""
    age_s: float | None = None
    gpu_pct: float | None = None
    """The share of the time in which this GPU ran its work."""
    server: InferenceServer | None = None
    start_mark: float | None = None
    """Tells this process from a later one with the same PID."""


class Gpu(Struct, frozen=True, omit_defaults=True):
    """A card, or a MIG slice of the card with the same index."""

    index: int
    uuid: str | None = None
    name: str | None = None
    pci: str | None = None
    mig_slice: int | None = None
    mig_enabled: bool = False
    fault: str | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    unified_memory: bool = False
    busy_pct: float | None = None
    """Time with any kernel running, on however few SMs."""
    sm_pct: float | None = None
    tensor_pct: float | None = None
    fp_pct: float | None = None
    """The busier of the FP16 and FP32 pipes."""
    dram_pct: float | None = None
    power_w: float | None = None
    power_averaged: bool = False
    power_limit_w: float | None = None
    energy_j: float | None = None
    temperature_c: float | None = None
    sm_clock_mhz: int | None = None
    sm_clock_max_mhz: int | None = None
    memory_clock_mhz: int | None = None
    memory_clock_max_mhz: int | None = None
    throttle: tuple[str, ...] | None = None
    pcie_tx_bytes_s: float | None = None
    pcie_rx_bytes_s: float | None = None
    nvlink_tx_bytes_s: float | None = None
    nvlink_rx_bytes_s: float | None = None
    processes: tuple[GpuProcess, ...] | None = None
    nominal: Rates = Rates()
    vendor: str = "NVIDIA"
    memory_free_bytes: int | None = None
    """What can still be allocated: the total, less what is used and what the driver reserves."""
    memory_busy_pct: float | None = None
    """Time with memory being read or written, at its present clock. Not a share of the peak bandwidth."""
    sm_source: str | None = None
    """Where SM, tensor and DRAM activity come from: `GPM`, `DCGM` or `CUPTI`."""
    sm_missing: str | None = None
    """Why there is no such source."""
    processes_note: str | None = None
    """Why the list of processes may leave some out."""

    @property
    def free_bytes(self) -> int | None:
        """For a source that reports no free memory, the total less what is used."""
        if self.memory_free_bytes is not None:
            return self.memory_free_bytes
        if self.memory_total_bytes is None or self.memory_used_bytes is None:
            return None
        return max(0, self.memory_total_bytes - self.memory_used_bytes)

    @property
    def memory_load_pct(self) -> float | None:
        """`memory_busy_pct` as at the top memory clock, since an idle card at a low clock can read 23%."""
        if self.memory_busy_pct is None or self.memory_clock_mhz is None or not self.memory_clock_max_mhz:
            return None
        return self.memory_busy_pct * self.memory_clock_mhz / self.memory_clock_max_mhz

    @property
    def bound_hint(self) -> Bound:
        """What the memory controller's load suggests, for a GPU without counters."""
        return hinted_bound(self.memory_load_pct) if self.dram_pct is None else "unknown"

    def without_commands(self) -> "Gpu":
        """Drop the command lines and all that was read from them, which nothing may store."""
        if not any(each.command or each.server or each.start_mark for each in self.processes or ()):
            return self
        stripped = (
            replace(each, command=None, server=None, start_mark=None) for each in self.processes or ()
        )
        return replace(self, processes=tuple(stripped))

    @property
    def label(self) -> str:
        return str(self.index) if self.mig_slice is None else f"{self.index}.{self.mig_slice}"

    @property
    def short_name(self) -> str:
        return _BRAND.sub("", self.name or "GPU")

    @property
    def math_pct(self) -> float | None:
        return None if self.tensor_pct is None else max(self.tensor_pct, self.fp_pct or 0)

    @property
    def counter_verdict(self) -> Verdict:
        # dcgm-exporter leaves SM activity out by default.
        activity = max(self.dram_pct or 0, self.tensor_pct or 0) if self.sm_pct is None else self.sm_pct
        if activity < IDLE_SM_PCT:
            return Verdict()
        return from_counters(self.dram_pct, self.math_pct)

    def split_processes(
        self, worker_pid: int | None, server_pids: tuple[int, ...] = ()
    ) -> tuple[GpuProcess | None, list[GpuProcess]]:
        """Our worker and the other compute processes, on a GPU that our worker is known to use.

        In a container the driver reports host PIDs. Ours is then listed under another number: it is
        known only when it is alone, and otherwise the newest PID is left out of the others.
        """
        compute = sorted((p for p in self.processes or () if not p.graphics), key=lambda p: p.pid)
        pids = server_pids or (worker_pid,)
        ours = max((p for p in compute if p.pid in pids), key=lambda p: p.memory_bytes or 0, default=None)
        if ours or server_pids:
            return ours, [p for p in compute if p.pid not in pids]
        return (compute[0] if len(compute) == 1 else None), compute[:-1]


class Host(Struct, frozen=True):
    name: str
    cores: int
    cpu_pct: float | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    power_w: float | None = None
    worker_cpu_pct: float | None = None
    """Of one core."""
    worker_memory_bytes: int | None = None
    hostname: str | None = None
    driver_version: str | None = None
    cuda_version: str | None = None
    """The newest CUDA that the NVIDIA driver supports."""
    driver_fault: str | None = None
    """Why one vendor's GPUs may be missing while another's are listed."""


def cuda_gpus(gpus: Iterable[Gpu]) -> tuple[Gpu, ...]:
    return tuple(gpu for gpu in gpus if gpu.vendor == "NVIDIA")


def sum_of_all(values: Iterable[float | None]) -> float | None:
    """A total is missing if any of its terms is."""
    terms = list(values)
    known = [term for term in terms if term is not None]
    return sum(known) if known and len(known) == len(terms) else None


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
