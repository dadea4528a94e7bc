"""This machine's devices as cards, with the memory that they really have."""

import os

from msgspec.structs import replace

from gputop_llm.core.fit.cards import Card, Unit
from gputop_llm.core.readings import Gpu
from gputop_llm.sensors.catalogue import card_named, find_card
from gputop_llm.sensors.host import cpu_name
from gputop_llm.sensors.machine_gpus import MachineGpus


def as_card(gpu: Gpu, total: int) -> Card:
    if gpu.vendor == "NVIDIA":
        unlisted = Card(gpu.short_name, total, gpu.nominal.bandwidth, tdp_w=gpu.power_limit_w)
        return replace(find_card(gpu.name, total) or unlisted, reported_bytes=total)
    memory = "unified" if gpu.unified_memory else "GDDR"
    unlisted = Card(gpu.short_name, total, None, vendor=gpu.vendor, memory=memory)
    known = card_named(gpu.short_name.removeprefix("Apple ")) or unlisted
    # The GPU's own roofs, since one die of an MI250 has half of the table's.
    card = replace(known, memory_bytes=total, bandwidth=gpu.nominal.bandwidth, fp16=gpu.nominal.compute)
    if card.fp16_fp32_accumulate:
        card = replace(card, fp16_fp32_accumulate=card.fp16)
    # A Mac reports all of its memory, of which the GPU may wire only a part.
    return replace(card, reported_bytes=card.usable_bytes if gpu.vendor == "Apple" else total)


def _free_bytes(reading: Gpu) -> int | None:
    total, used = reading.memory_total_bytes, reading.memory_used_bytes
    if total is None or used is None or reading.fault or reading.mig_enabled or reading.unified_memory:
        return None
    return max(0, total - used)


def own_cards() -> dict[str, Card]:
    """This machine's kinds of device, by the name under which their measurements are stored.

    Each lists its units, with what is free on them now. The CPU comes last.
    """
    with MachineGpus() as machine:
        gpus = machine.identities()
        free = {gpu.index: _free_bytes(gpu) for gpu in machine.read() if gpu.mig_slice is None}
    cards: dict[str, Card] = {}
    for gpu in gpus:
        if not gpu.memory_total_bytes:
            continue
        card, name = as_card(gpu, gpu.memory_total_bytes), gpu.short_name
        if name in cards and cards[name].name != card.name:
            name = card.name  # The driver has one name for cards that differ only in memory.
        kind = cards.get(name, card)
        cards[name] = replace(kind, units=(*kind.units, Unit(gpu.index, free.get(gpu.index))))
    ram = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return cards | {
        cpu_name(): Card("CPU", ram, None, nvml_name=cpu_name(), vendor="", memory="RAM", reported_bytes=ram)
    }
