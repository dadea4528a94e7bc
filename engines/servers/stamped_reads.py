"""A response's body, read by read, each with the time at which it left the socket.

Parsing a chunk right after a sleep costs several times more than in a loop, since the caches are cold. So in
a fast stream a read is only stamped and put aside, and a batch of them is parsed at once.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from time import monotonic

import aiohttp

# Reads are held only while their mean gap is under this.
_FAST_GAP_S = 0.004
_HELD_S = 0.06
# It bounds the memory held, and the time for which parsing can delay the next stamp.
_MOST_HELD = 48
# aiohttp holds back the rest of a read only after far more than this.
_LONG_BODY_BYTES = 4096

Take = Callable[[bytes, float], bool]
"""Gets a part of the body and its time. Returns whether it wants no more."""

_at_work: set[object] = set()


class _Stamper(asyncio.Protocol):
    """Stands between the socket and aiohttp's protocol, which gets everything later and in order."""

    def __init__(self, inner: asyncio.Protocol) -> None:
        self._inner, self._loop = inner, asyncio.get_running_loop()
        self.reads: list[tuple[bytes, float]] = []
        self.ending: Callable[[], None] | None = None
        """Tells aiohttp that the connection is gone."""
        self._due = asyncio.Event()
        self._parsed_t = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        t = monotonic()
        self.reads.append((data, t))
        held = len(self.reads)
        # A batch is parsed in the gap after a read. With several streams it would delay the others' stamps.
        if held >= _MOST_HELD or t - self._parsed_t > _FAST_GAP_S * held or len(_at_work) > 1:
            self._due.set()
        elif self._timer is None:
            self._timer = self._loop.call_later(_HELD_S, self._due.set)

    def connection_lost(self, exc: Exception | None) -> None:
        self.ending = partial(self._inner.connection_lost, exc)
        self._due.set()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    async def batch(self) -> list[tuple[bytes, float]]:
        await self._due.wait()
        self._due.clear()
        if self._timer:
            self._timer.cancel()
        reads, self.reads, self._timer = self.reads, [], None
        if reads:
            self._parsed_t = reads[-1][1]
        return reads


async def _read_stamped(answer: aiohttp.ClientResponse, transport: asyncio.Transport, take: Take) -> bool:
    """Until the body or the connection ends. Returns whether `take` wants no more."""
    inner, content = transport.get_protocol(), answer.content
    assert isinstance(inner, asyncio.Protocol)
    stamper = _Stamper(inner)
    transport.set_protocol(stamper)
    _at_work.add(stamper)
    try:
        while not content.is_eof() and (stamper.reads or not stamper.ending):
            for data, t in await stamper.batch():
                inner.data_received(data)
                while body := content.read_nowait():
                    if take(body, t):
                        return True
                    if len(body) < _LONG_BODY_BYTES:
                        break
        return False
    finally:
        _at_work.remove(stamper)
        if stamper.ending:
            stamper.ending()
        else:
            transport.set_protocol(inner)


async def read_body(answer: aiohttp.ClientResponse, take: Take) -> None:
    content = answer.content
    while body := content.read_nowait():  # What came with the headers.
        if take(body, monotonic()):
            return
    transport = answer.connection.transport if answer.connection else None
    if transport and not transport.is_closing() and await _read_stamped(answer, transport, take):
        return
    # This also raises aiohttp's error for a body that was cut.
    while body := await content.readany():
        if take(body, monotonic()):
            return
