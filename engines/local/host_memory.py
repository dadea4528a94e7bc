"""This machine's RAM, as the place for what does not fit a card."""

import datetime
import os

from gputop_llm.core.fit.offload import Host
from gputop_llm.core.model import Rates, RoofConditions
from gputop_llm.core.roofline.verdict import STARVED
from gputop_llm.engines.local.roof_cache import FORMAT_VERSION, StoredRoofs, recall, remember
from gputop_llm.sensors.core_wait import OtherLoad
from gputop_llm.sensors.host import cpu_name
from gputop_llm.sensors.ram_speed import measure_ram_bandwidth, reading_threads


def _total_ram() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _ram_bandwidth() -> float:
    """Measured once. A figure taken beside other work is taken again another day, and the higher stands."""
    threads, today = reading_threads(), datetime.date.today().isoformat()
    key = f"RAM of {cpu_name()}, {_total_ram()} bytes, {threads} threads"
    stored, known = recall(StoredRoofs, key), 0.0
    if stored and stored.conditions and (stored.rates.bandwidth or 0) > 0:
        known = stored.rates.bandwidth or 0
        if not stored.conditions.disturbed or stored.conditions.date == today:
            return known
    load = OtherLoad()
    bandwidth = max(known, measure_ram_bandwidth(threads))
    others = round(load.cores(), 2)
    conditions = RoofConditions(key, Rates(), others, others > max(0.5, STARVED * threads), today)
    remember(StoredRoofs(FORMAT_VERSION, key, Rates(bandwidth), conditions))
    return bandwidth


def this_host(ram_bytes: float | None = None, ram_bandwidth: float | None = None) -> Host:
    """What is not given is this machine's."""
    return Host(ram_bytes or _total_ram(), ram_bandwidth or _ram_bandwidth())
