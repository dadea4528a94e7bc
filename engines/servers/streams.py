"""Cutting a streamed body into lines, and those into server-sent events."""

import codecs
import time
from collections.abc import AsyncIterator, Callable

import aiohttp

from gputop_llm.core.errors import Problem
from gputop_llm.sensors.http import MAX_REPLY_BYTES, too_large

MAX_CHUNK_BYTES = 2**20
_DATA_FIELD = (b"data", codecs.BOM_UTF8 + b"data")


async def _lines(answer: aiohttp.ClientResponse) -> AsyncIterator[tuple[list[bytes], float]]:
    """The lines that each read completes, and its time. aiohttp's own `readline` knows no lone CR."""
    held, size, after_cr, t = b"", 0, False, 0.0
    while data := await answer.content.readany():
        t = time.monotonic()
        size += len(data)
        if size > MAX_REPLY_BYTES:
            raise too_large(answer.url.host or "")
        if after_cr:
            data = data.removeprefix(b"\n")
        after_cr = data.endswith(b"\r")
        lines = (held + data).splitlines()
        held = lines.pop() if lines and not data.endswith((b"\n", b"\r")) else b""
        yield lines, t
        if len(held) > MAX_CHUNK_BYTES:
            raise _chunk_too_large()
    if held.rstrip().endswith(b"}"):
        yield [held], t


async def read_json_lines(answer: aiohttp.ClientResponse, take: Callable[[bytes, float], None]) -> None:
    async for lines, t in _lines(answer):
        for line in filter(bytes.strip, lines):
            take(line.decode(errors="replace").encode(), t)


async def read_events(answer: aiohttp.ClientResponse, take: Callable[[str, float], None]) -> None:
    """Hand over the data of each event, up to `[DONE]`. Comments and other fields are skipped."""
    data = b""
    async for lines, t in _lines(answer):
        for line in lines:
            if line:
                field, _, value = line.partition(b":")
                if field in _DATA_FIELD:
                    data += value + b"\n"
                if len(data) > MAX_CHUNK_BYTES:
                    raise _chunk_too_large()
                continue
            event, data = data.strip(), b""
            if event == b"[DONE]":
                return
            if event:
                take(event.decode(errors="replace"), t)


def _chunk_too_large() -> Problem:
    most = f"{MAX_CHUNK_BYTES >> 20} MiB"
    return Problem(f"The server sent a chunk of over {most}, the most that is read. Check the address.")
