"""Nominal roofs: from the device table, or else from what NVML says of the memory bus."""

import csv
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from gputop_llm.core.fit.cards import Card
from gputop_llm.core.model import Rates
from gputop_llm.core.readings import Gpu
from gputop_llm.core.units import GIB

# ECC and the driver take up to 7% of the advertised memory; a sister model differs by more.
_MEMORY_TOLERANCE = 0.1
_PCI_FIGURES = {"vram_gb": GIB, "bandwidth_gb_s": 1e9, "fp16_tflops": 1e12}


# The table's numeric columns: the Card field of each, and the factor to its unit; None for a count.
NUMBER_COLUMNS: dict[str, tuple[str, float | None]] = {
    "vram_gb": ("memory_bytes", GIB),
    "bandwidth_gb_s": ("bandwidth", 1e9),
    "fp32_tflops": ("fp32", 1e12),
    "fp16_tflops": ("fp16", 1e12),
    "fp16_dense_tflops_fp16_acc": ("fp16", 1e12),
    "fp16_dense_tflops_fp32_acc": ("fp16_fp32_accumulate", 1e12),
    "int8_dense_tops": ("int8", 1e12),
    "sms": ("sms", None),
    "l2_mb": ("l2_bytes", 2**20),
    "tdp_w": ("tdp_w", 1),
    "nvlink_gb_s": ("nvlink", 1e9),
    "mig_slices": ("mig_slices", None),
    "launch_price_usd": ("price_usd", 1),
    "launch_year": ("price_year", None),
    "price_usd": ("price_usd", 1),
    "hourly_usd": ("hourly_usd", 1),
}


def _card(row: dict[str, str]) -> Card:
    figures: dict[str, Any] = {
        field: float(row[column]) * unit if unit else int(row[column])
        for column, (field, unit) in NUMBER_COLUMNS.items()
        if row.get(column)
    }
    return Card(
        row["name"], nvml_name=row["nvml_name"], vendor=row["vendor"], memory=row["memory"], **figures
    )


def _rows(name: str) -> list[dict[str, str]]:
    with Path(__file__).with_name(name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@cache
def cards() -> list[Card]:
    return list(map(_card, _rows("devices.csv")))


def card_named(name: str) -> Card | None:
    return next((card for card in cards() if card.name == name), None)


class PciModel(NamedTuple):
    """What the system sees as one GPU. On a board with several dies, that is one of them."""

    name: str
    rates: Rates
    memory_bytes: int | None
    dies: int


def find_pci_model(pci_id: str, revision: str) -> PciModel | None:
    """Sister models share an id and differ in revision. A row names its card in the device table, or has
    figures of its own."""
    for row in _rows("pci_ids.csv"):
        if row["pci_id"] == pci_id and row["revision"] in ("", revision):
            dies, card = int(row["dies"]), card_named(row["card"])
            own = [float(row[column] or 0) * unit for column, unit in _PCI_FIGURES.items()]
            memory, bandwidth, compute = (card.memory_bytes, card.bandwidth, card.fp16) if card else own
            rates = Rates((bandwidth or 0) / dies or None, (compute or 0) / dies or None)
            return PciModel(row["name"], rates, int(memory / dies) or None, dies)
    return None


def find_card(nvml_name: str | None, memory_bytes: int | None) -> Card | None:
    """By exact name, since L4 is not L40S; and by size, since two RTX 3080s share a name."""
    for card in cards():
        same_size = memory_bytes is None or abs(memory_bytes / card.memory_bytes - 1) <= _MEMORY_TOLERANCE
        if nvml_name and card.nvml_name == nvml_name and same_size:
            return card
    return None


def nominal_rates(gpu: Gpu, fp32_sums: bool) -> Rates:
    """A GPU's own nominal rate is for FP16 sums. No card that has MIG is slower with FP32 sums."""
    card = find_card(gpu.name, gpu.memory_total_bytes) if fp32_sums and gpu.nominal.compute else None
    if card is None or gpu.mig_slice is not None:
        return gpu.nominal
    return card.with_fp32_sums.rates


def bus_rates(bus_bits: int | None, max_memory_mhz: int | None) -> Rates:
    """NVML knows no FLOP rate. NVIDIA's GDDR and HBM both move data twice per reported clock."""
    return Rates(bus_bits / 8 * max_memory_mhz * 2e6 if bus_bits and max_memory_mhz else None)


def slice_rates(whole: Rates, memory_share: float | None, sm_share: float | None) -> Rates:
    """A MIG slice owns some eighths of the memory controllers, and some of the SMs."""
    eighths = max(1, round(8 * memory_share)) if memory_share else None
    return Rates(
        whole.bandwidth * eighths / 8 if whole.bandwidth and eighths else None,
        whole.compute * sm_share if whole.compute and sm_share else None,
    )
