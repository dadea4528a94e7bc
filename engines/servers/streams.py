"""Cutting a streamed body into lines, and those into server-sent events."""

import codecs
from collections.abc import Callable

import aiohttp

from gputop_llm.core.errors import Problem
from gputop_llm.engines.servers.stamped_reads import read_body
from gputop_llm.sensors.http import MAX_REPLY_BYTES, too_large

MAX_CHUNK_BYTES = 2**20
_DATA_FIELD = (b"data", codecs.BOM_UTF8 + b"data")


class _Lines:
    """Cuts reads into lines. aiohttp's own `readline` knows no lone CR."""

    def __init__(self, answer: aiohttp.ClientResponse) -> None:
        self._host = answer.url.host or ""
        self._size, self._after_cr = 0, False
        self.unfinished = b""

    def completed_by(self, data: bytes) -> list[bytes]:
        self._size += len(data)
        if self._size > MAX_REPLY_BYTES:
            raise too_large(self._host)
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        lines = (self.unfinished + data).splitlines()
        self.unfinished = lines.pop() if lines and not data.endswith((b"\n", b"\r")) else b""
        if len(self.unfinished) > MAX_CHUNK_BYTES:
            raise _chunk_too_large()
        return lines


async def read_json_lines(answer: aiohttp.ClientResponse, take: Callable[[bytes, float], None]) -> None:
    lines, last_t = _Lines(answer), 0.0

    def take_read(data: bytes, t: float) -> bool:
        nonlocal last_t
        last_t = t
        for line in filter(bytes.strip, lines.completed_by(data)):
            take(line.decode(errors="replace").encode(), t)
        return False

    await read_body(answer, take_read)
    if lines.unfinished.rstrip().endswith(b"}"):
        take_read(b"\n", last_t)


async def read_events(answer: aiohttp.ClientResponse, take: Callable[[str, float], None]) -> None:
    """Hand over the data of each event, up to `[DONE]`. Comments and other fields are skipped."""
    lines, fields = _Lines(answer), b""

    def take_read(data: bytes, t: float) -> bool:
        nonlocal fields
        for line in lines.completed_by(data):
            if line:
                field, _, value = line.partition(b":")
                if field in _DATA_FIELD:
                    fields += value + b"\n"
                if len(fields) > MAX_CHUNK_BYTES:
                    raise _chunk_too_large()
                continue
            event, fields = fields.strip(), b""
            if event == b"[DONE]":
                return True
            if event:
                take(event.decode(errors="replace"), t)
        return False

    await read_body(answer, take_read)


def _chunk_too_large() -> Problem:
    most = f"{MAX_CHUNK_BYTES >> 20} MiB"
    return Problem(f"The server sent a chunk of over {most}, the most that is read. Check the address.")
