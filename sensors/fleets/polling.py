"""Polling dcgm-exporters and Prometheus servers, each at its own pace, so that a slow one delays no other."""

import asyncio
import contextlib
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple
from urllib.parse import urlencode

from gputop_llm.core.address import Address
from gputop_llm.core.errors import Problem
from gputop_llm.core.events import FleetRead
from gputop_llm.core.fleet import FleetGpu
from gputop_llm.sensors.credentials import AUTH_VARIABLE, Credential
from gputop_llm.sensors.fleets.dcgm import FIELDS, Place, fleet_gpus, place_of
from gputop_llm.sensors.http import Http, objects, part
from gputop_llm.sensors.metrics_text import Series, read_series

POLL_S = 5.0
_KEY_ADVICE = (
    "Put its bearer token in GPUTOP_LLM_METRICS_KEY, "
    f"or give it a password or headers in --auth-file or {AUTH_VARIABLE}."
)
_READINGS_QUERY = f'{{__name__=~"{"|".join(FIELDS)}"}}'
# An instant query stamps its answers with the time of asking, so their ages take a query of their own. It
# names each series, since timestamp() refuses a selector whose series differ only in their names.
_AGES_QUERY = " or ".join(
    f"time() - timestamp({name})"
    for name, (reading, _, _) in FIELDS.items()
    if reading in ("memory_used_bytes", "temperature_c", "busy_pct", "engine_pct", "power_w")
)
# What may follow Prometheus's root in an address that was copied from a browser or a script.
_PROMETHEUS_PAGE = re.compile(r"(?<!/)(/graph|/api/v1/query|/query|/api)$")


class Sources(NamedTuple):
    exporters: tuple[Address, ...]
    prometheus: tuple[Address, ...]
    key: str | None = None
    ca_file: str | None = None
    credentials: tuple[Credential, ...] = ()


async def _from_exporter(http: Http, address: Address) -> tuple[FleetGpu, ...]:
    text = await http.text(address.root.removesuffix("/metrics") + "/metrics")
    return fleet_gpus(read_series(text, FIELDS), address.host, time.monotonic())


def _series_in(answer: object) -> Iterator[Series]:
    """The well-formed series in Prometheus's answer to an instant query."""
    for item in objects(part(answer, "data", "result")):
        with contextlib.suppress(TypeError, ValueError, AttributeError):
            labels = {name: str(value) for name, value in part(item, "metric").items()}
            yield Series(labels.get("__name__", ""), labels, float(part(item, "value", 1)))


async def _from_prometheus(http: Http, address: Address) -> tuple[FleetGpu, ...]:
    endpoint = _PROMETHEUS_PAGE.sub("", address.root) + "/api/v1/query"
    readings = await http.json(f"{endpoint}?{urlencode({'query': _READINGS_QUERY})}")
    ages = await http.json(f"{endpoint}?{urlencode({'query': _AGES_QUERY})}")
    now = time.monotonic()
    read_times: dict[Place, float] = {}
    for _, labels, age in _series_in(ages):
        place = place_of(labels, address.host)
        if place and -1e6 < age < 1e9:
            read_times[place] = max(now - age, read_times.get(place, now - age))
    return fleet_gpus(_series_in(readings), address.host, read_times)


async def _read_source(http: Http, address: Address, is_exporter: bool) -> FleetRead:
    try:
        gpus = await (_from_exporter if is_exporter else _from_prometheus)(http, address)
    except Problem as problem:
        return FleetRead(time.monotonic(), address.title, (), str(problem))
    error = None if gpus else f"{address.title} has no DCGM series. Check the address and dcgm-exporter."
    return FleetRead(time.monotonic(), address.title, gpus, error)


async def _poll(sources: Sources, publish: Callable[[FleetRead], None], stopping: threading.Event) -> None:
    async def follow(address: Address) -> None:
        while True:
            publish(await _read_source(http, address, address in sources.exporters))
            if stopping.is_set():
                return
            await asyncio.sleep(POLL_S)

    try:
        http = Http(sources.key, sources.ca_file, _KEY_ADVICE, sources.credentials)
    except Problem as problem:
        publish(FleetRead(time.monotonic(), "", (), str(problem)))
        return
    try:
        await asyncio.gather(*map(follow, (*sources.exporters, *sources.prometheus)))
    finally:
        await http.close()


def poll_fleet(sources: Sources, publish: Callable[[FleetRead], None], stopping: threading.Event) -> None:
    """Publish each source's readings until `stopping` is set. If it is set already, read each once."""
    asyncio.run(_poll(sources, publish, stopping))
