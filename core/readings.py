"""One look at the hardware. Every reading may be absent, and absent is None."""

from collections.abc import Iterable

from msgspec import Struct

from gputop_llm.core.model import Rates
from gputop_llm.core.roofline.verdict import Verdict, from_counters

# Below this share of active SMs a GPU is idle, and an idle GPU has no verdict.
IDLE_SM_PCT = 3.0


class GpuProcess(Struct, frozen=True):
    pid: int
    name: str | None
    user: str | None
    memory_bytes: int | None
    graphics: bool = False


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

    @property
    def label(self) -> str:
        return str(self.index) if self.mig_slice is None else f"{self.index}.{self.mig_slice}"

    @property
    def short_name(self) -> str:
        return (self.name or "GPU").removeprefix("NVIDIA ").removeprefix("GeForce ")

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


def sum_of_all(values: Iterable[float | None]) -> float | None:
    """A total is missing if any of its terms is."""
    terms = list(values)
    known = [term for term in terms if term is not None]
    return sum(known) if known and len(known) == len(terms) else None


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
