"""Polling dcgm-exporters and Prometheus servers, each at its own pace, so that a slow one delays no other."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple
from urllib.parse import urlencode

from gputop_llm.core.address import Address
from gputop_llm.core.errors import Problem
from gputop_llm.core.events import FleetRead
from gputop_llm.core.fleet import FleetGpu
from gputop_llm.sensors.fleets.dcgm import FIELDS, fleet_gpus, place_of
from gputop_llm.sensors.http import Http, objects, part
from gputop_llm.sensors.metrics_text import Series, read_series

POLL_S = 5.0
_KEY_ADVICE = "Put its bearer token in GPUTOP_LLM_METRICS_KEY."
_READINGS = f'{{__name__=~"{"|".join(FIELDS)}"}}'
# An instant query stamps its answers with the time of asking. This is their age, by Prometheus's own clock.
_AGES = "time() - timestamp(DCGM_FI_DEV_FB_USED) or time() - timestamp(DCGM_FI_DEV_GPU_TEMP)"


class Sources(NamedTuple):
    exporters: tuple[Address, ...]
    prometheus: tuple[Address, ...]
    key: str | None = None
    ca_file: str | None = None


async def _from_exporter(http: Http, address: Address) -> tuple[FleetGpu, ...]:
    text = await http.text(address.root.removesuffix("/metrics") + "/metrics")
    return fleet_gpus(read_series(text, FIELDS), address.host, time.monotonic())


def _vector(answer: object) -> Iterator[Series]:
    for item in objects(part(answer, "data", "result")):
        with contextlib.suppress(TypeError, ValueError, AttributeError):
            labels = {name: str(value) for name, value in part(item, "metric").items()}
            yield Series(labels.get("__name__", ""), labels, float(part(item, "value", 1)))


async def _from_prometheus(http: Http, address: Address) -> tuple[FleetGpu, ...]:
    base = address.root.removesuffix("/graph").removesuffix("/api/v1/query").removesuffix("/api")
    readings, ages = [
        await http.json(f"{base}/api/v1/query?{urlencode({'query': q})}") for q in (_READINGS, _AGES)
    ]
    now = time.monotonic()
    stamps = {
        place: now - age
        for _, labels, age in _vector(ages)
        if (place := place_of(labels, address.host)) and -1e6 < age < 1e9
    }
    return fleet_gpus(_vector(readings), address.host, stamps)


async def _poll(sources: Sources, publish: Callable[[FleetRead], None], stopping: threading.Event) -> None:
    async def follow(address: Address) -> None:
        read = _from_exporter if address in sources.exporters else _from_prometheus
        while True:
            try:
                gpus = await read(http, address)
                error = (
                    None
                    if gpus
                    else f"{address.title} has no DCGM series. Check the address and dcgm-exporter."
                )
            except Problem as problem:
                gpus, error = (), str(problem)
            publish(FleetRead(time.monotonic(), address.title, gpus, error))
            if stopping.is_set():
                return
            await asyncio.sleep(POLL_S)

    try:
        http = Http(sources.key, sources.ca_file, _KEY_ADVICE)
    except Problem as problem:
        publish(FleetRead(time.monotonic(), "", (), str(problem)))
        return
    try:
        await asyncio.gather(*map(follow, (*sources.exporters, *sources.prometheus)))
    finally:
        await http.close()


def poll_fleet(sources: Sources, publish: Callable[[FleetRead], None], stopping: threading.Event) -> None:
    """Until `stopping` is set; if it is already, each source is read once."""
    asyncio.run(_poll(sources, publish, stopping))
