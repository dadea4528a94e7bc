"""This machine's devices as cards, with the memory that they really have."""

import os

from msgspec.structs import replace

from gputop_llm.core.fit.cards import Card
from gputop_llm.sensors.catalogue import find_card
from gputop_llm.sensors.host import cpu_name
from gputop_llm.sensors.machine_gpus import MachineGpus


def own_cards() -> dict[str, Card]:
    """This machine's devices, by the name under which their measurements are stored. The CPU comes last."""
    cards = {}
    with MachineGpus() as machine:
        for gpu in machine.identities():
            if total := gpu.memory_total_bytes:
                known = find_card(gpu.name, total) or Card(
                    gpu.short_name, total, gpu.nominal.bandwidth, tdp_w=gpu.power_limit_w
                )
                cards[gpu.short_name] = replace(known, reported_bytes=total)
    ram = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return cards | {
        cpu_name(): Card("CPU", ram, None, nvml_name=cpu_name(), vendor="", memory="RAM", reported_bytes=ram)
    }
