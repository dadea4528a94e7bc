"""Nominal roofs: from the device table, or else from what NVML says of the memory bus."""

import csv
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gputop_llm.core.model import Rates
from gputop_llm.core.units import GIB

# ECC and the driver take up to 7% of the advertised memory; a sister model differs by more.
_MEMORY_TOLERANCE = 0.1


class Card(NamedTuple):
    name: str
    nvml_name: str
    memory_bytes: float
    sms: int
    rates: Rates


@cache
def cards() -> list[Card]:
    with Path(__file__).with_name("devices.csv").open(encoding="utf-8", newline="") as file:
        return [
            Card(
                row["name"],
                row["nvml_name"],
                float(row["vram_gb"]) * GIB,
                int(row["sms"]),
                Rates(float(row["bandwidth_gb_s"]) * 1e9, float(row["fp16_dense_tflops_fp16_acc"]) * 1e12),
            )
            for row in csv.DictReader(file)
        ]


def find_card(nvml_name: str | None, memory_bytes: int | None) -> Card | None:
    """By exact name, since L4 is not L40S; and by size, since two RTX 3080s share a name."""
    for card in cards():
        same_size = memory_bytes is None or abs(memory_bytes / card.memory_bytes - 1) <= _MEMORY_TOLERANCE
        if nvml_name and card.nvml_name == nvml_name and same_size:
            return card
    return None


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
