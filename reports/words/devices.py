"""Device readings in words, shared by the dashboard and the plain report."""

from collections.abc import Sequence

from gputop_llm.core.readings import Gpu, GpuProcess, Host
from gputop_llm.core.roofline.verdict import label
from gputop_llm.core.text import one_line
from gputop_llm.core.units import MISSING, binary, decimal, gib, whole


def memory_text(used: int | None, total: int | None) -> str:
    return MISSING if used is None and total is None else f"{gib(used)}/{whole(total and total / 2**30)} GiB"


def power_text(gpu: Gpu) -> str:
    if gpu.power_w is None and gpu.power_limit_w is None:
        return MISSING
    return f"{whole(gpu.power_w)}/{whole(gpu.power_limit_w)} W"


def gpu_name(gpu: Gpu) -> str:
    name = one_line(gpu.short_name)
    return name[name.find("MIG") :] if gpu.mig_slice is not None and "MIG" in name else name


def process_text(process: GpuProcess) -> str:
    owner = f" ({process.user})" if process.user else ""
    return one_line(f"{process.pid} {process.name or 'unknown'}{owner} {binary(process.memory_bytes)}")


def sm_missing_text(gpus: Sequence[Gpu]) -> str | None:
    """One sentence for all the GPUs that have no source of SM activity. It names them if they differ."""
    labels: dict[str, list[str]] = {}
    for gpu in gpus:
        if gpu.sm_missing:
            labels.setdefault(gpu.sm_missing, []).append(gpu.label)
    if not labels:
        return None
    reasons = [
        reason if len(cards) == len(gpus) else f"{reason} (GPU {', '.join(cards)})"
        for reason, cards in labels.items()
    ]
    may_mend = any(gpu.sm_missing and gpu.vendor == "NVIDIA" for gpu in gpus)
    return one_line(f"No SM: {'; '.join(reasons)}." + (" See `gputop-llm doctor`." if may_mend else ""))


def driver_fault_text(host: Host) -> str | None:
    return host.driver_fault and one_line(f"Some GPUs may be missing: {host.driver_fault}.")


def processes_text(gpus: Sequence[Gpu]) -> str | None:
    """What a table of these GPUs' processes should add; None if it is complete and not empty."""
    listing = [gpu for gpu in gpus if not gpu.mig_enabled]
    silent = [gpu.label for gpu in listing if gpu.processes is None]
    if silent and len(silent) == len(listing):
        return "The driver won't say which processes run here."
    if silent:
        return f"The driver won't say which processes run on GPU {', '.join(silent)}."
    note = next((gpu.processes_note for gpu in listing if gpu.processes_note), None)
    if note:
        return one_line(f"{note[0].upper()}{note[1:]}.")
    return None if any(gpu.processes for gpu in listing) else "No processes."


def bound_text(gpu: Gpu) -> str:
    """The counters' verdict, or else the hint, marked with a tilde."""
    if gpu.dram_pct is not None:
        bound = gpu.counter_verdict.bound
        return MISSING if bound == "unknown" else bound
    return MISSING if gpu.bound_hint == "unknown" else f"~{gpu.bound_hint}"


def worker_text(host: Host, name: str) -> str | None:
    if host.worker_memory_bytes is None:
        return None
    return f"{name} {whole(host.worker_cpu_pct, '%')} of a core, {binary(host.worker_memory_bytes)}"


def gpu_details(gpu: Gpu) -> list[tuple[str, str]]:
    """Everything beyond the one-line row; a subject with no reading at all is left out."""

    def traffic(sent: float | None, received: float | None) -> str | None:
        known = sent is not None or received is not None
        return f"out {decimal(sent, 'B/s')}, in {decimal(received, 'B/s')}" if known else None

    clocks = activity = roofs = None
    if gpu.sm_clock_mhz is not None or gpu.memory_clock_mhz is not None:
        clocks = (
            f"SM {whole(gpu.sm_clock_mhz)}/{whole(gpu.sm_clock_max_mhz)} MHz, "
            f"memory {whole(gpu.memory_clock_mhz)}/{whole(gpu.memory_clock_max_mhz)} MHz"
        )
    if gpu.sm_pct is not None:
        bound = gpu.counter_verdict.bound
        sm, tensor, dram = (whole(pct, "%") for pct in (gpu.sm_pct, gpu.tensor_pct, gpu.dram_pct))
        activity = f"SM {sm}, tensor {tensor}, DRAM {dram}"
        activity += "" if bound == "unknown" else f": {label(bound)}"
    if gpu.nominal.bandwidth or gpu.nominal.compute:
        roofs = f"{gpu.nominal.summary} (nominal)"
    rows = [
        ("counters", activity),
        ("clocks", clocks),
        ("throttled", ", ".join(gpu.throttle or ())),
        ("power", "as the driver averages it" if gpu.power_averaged else None),
        ("memory", "unified with the system's" if gpu.unified_memory else None),
        ("PCIe", traffic(gpu.pcie_tx_bytes_s, gpu.pcie_rx_bytes_s)),
        ("NVLink", traffic(gpu.nvlink_tx_bytes_s, gpu.nvlink_rx_bytes_s)),
        ("roofs", roofs),
        *(("process", process_text(process)) for process in gpu.processes or ()),
    ]
    return [(name, text) for name, text in rows if text]
