"""Telling which kind of server answers at an address, and finding its dialect."""

from functools import cache
from importlib import import_module

from gputop_llm.core.address import Address
from gputop_llm.core.server_kinds import GENERIC, KNOWN_SERVERS
from gputop_llm.engines.servers.counters import Counters
from gputop_llm.engines.servers.dialect import Dialect, Served, short_text
from gputop_llm.sensors.http import Http, Refused, objects, part


@cache
def dialect_of(kind: str) -> Dialect:
    known = KNOWN_SERVERS[kind]
    module, _, name = known.dialect.partition(":")
    dialect: type[Dialect] = getattr(import_module(module, f"{__package__}.dialects"), name)
    return dialect(kind, known.title)


async def identify(http: Http, address: Address, asked: str | None) -> Served:
    """Ask a server what it is. Nothing is sent that generates, or that loads or wakes a model."""
    listing = None
    try:
        listing = await http.json(f"{address.api}/models")
    except Refused as refusal:
        if refusal.status not in (200, 400, 404, 405, 501):
            raise
    listed = [entry for entry in objects(part(listing, "data")) if short_text(entry.get("id"))]
    dialect = await _recognise(http, address, str(part(listed, 0, "owned_by")).lower())
    return await dialect.identify(http, address, asked, listed)


async def _recognise(http: Http, address: Address, owner: str) -> Dialect:
    for dialect in map(dialect_of, KNOWN_SERVERS):
        if dialect.owner == owner:
            return dialect
    for dialect in map(dialect_of, KNOWN_SERVERS):
        if await dialect.answers_at(http, address):
            return dialect
    return dialect_of(GENERIC)


async def read_counters(http: Http, address: Address, served: Served) -> Counters:
    return await dialect_of(served.kind).counters(http, address, served)


async def check_access(http: Http, address: Address, asked: str | None) -> None:
    """Raises Problem unless it answers and lets us in. llama-server lists its model without a key."""
    served = await identify(http, address, asked)
    try:
        await read_counters(http, address, served)
    except Refused as refusal:
        if refusal.status == 401:
            raise
