"""The results of `gpus` and `watch`. A reading that is missing is None."""

from gputop_llm.results.base import Record, Result


class ServerOfProcess(Record):
    kind: str
    pid: int
    address: str
    model: str | None


class Process(Record):
    pid: int
    name: str | None
    user: str | None
    memory_bytes: int | None
    graphics: bool
    command: str | None
    """With secrets masked. Only `gpus` gives it, as it does `server`."""
    cpu_pct: float | None
    age_s: float | None
    gpu_pct: float | None
    server: ServerOfProcess | None


class GpuReading(Record):
    index: int
    uuid: str | None
    name: str | None
    pci: str | None
    mig_slice: int | None
    mig_enabled: bool
    fault: str | None
    memory_used_bytes: int | None
    memory_total_bytes: int | None
    unified_memory: bool
    busy_pct: float | None
    sm_pct: float | None
    tensor_pct: float | None
    fp_pct: float | None
    dram_pct: float | None
    power_w: float | None
    power_averaged: bool
    power_limit_w: float | None
    energy_j: float | None
    temperature_c: float | None
    sm_clock_mhz: int | None
    sm_clock_max_mhz: int | None
    memory_clock_mhz: int | None
    memory_clock_max_mhz: int | None
    throttle: list[str] | None
    pcie_tx_bytes_s: float | None
    pcie_rx_bytes_s: float | None
    nvlink_tx_bytes_s: float | None
    nvlink_rx_bytes_s: float | None
    processes: list[Process] | None
    vendor: str
    memory_free_bytes: int | None
    memory_busy_pct: float | None
    sm_source: str | None
    sm_missing: str | None
    processes_note: str | None
    bound_hint: str | None
    nominal_bandwidth_bytes_s: float | None
    nominal_flops_s: float | None
    bound: str
    ceiling_fraction: float | None
    host: str | None
    """Only in a fleet, as is `age_s`."""
    age_s: float | None


class HostReading(Record):
    name: str
    cores: int
    cpu_pct: float | None
    memory_used_bytes: int | None
    memory_total_bytes: int | None
    power_w: float | None
    worker_cpu_pct: float | None
    worker_memory_bytes: int | None
    hostname: str | None
    driver_version: str | None
    cuda_version: str | None
    driver_fault: str | None


class GpusResult(Result):
    gpus: list[GpuReading]
    host: HostReading | None
    no_gpu_reason: str | None
    error: str | None
    """Why a source of a fleet gave nothing."""
    picked: list[str] | None
    """With `pick`: the UUIDs of the freest GPUs, freest first."""


class GpuUsage(Record):
    index: int
    mig_slice: int | None
    uuid: str | None
    name: str | None
    energy_j: float | None
    power_source: str | None
    mean_power_w: float | None
    peak_power_w: float | None
    peak_memory_bytes: int | None
    mean_sm_pct: float | None
    mean_busy_pct: float | None


class WatchResult(Result):
    seconds: float
    gpus: list[GpuUsage]
    no_gpu_reason: str | None
