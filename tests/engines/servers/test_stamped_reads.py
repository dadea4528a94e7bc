"""Reads that are parsed in batches keep their own times, their order and their errors."""

import asyncio
import gzip
import time
from contextlib import asynccontextmanager

import pytest

from gputop_llm.core.errors import Problem
from gputop_llm.engines.servers import stamped_reads
from gputop_llm.engines.servers.streams import read_events
from gputop_llm.sensors.http import Http

LAST_CHUNK = b"0\r\n\r\n"


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


@asynccontextmanager
async def connected(headers=b"Transfer-Encoding: chunked"):
    """The server's end of a reply that is being read, the reading task, and the events that it has taken."""
    accepted, taken, client = asyncio.Queue(), [], Http(None, None, "")

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\n" + headers + b"\r\n\r\n")
        serve.writer = writer

    async def read(port):
        async with client.request(f"http://127.0.0.1:{port}", stamps={}) as answer:
            accepted.put_nowait(serve.writer)
            await read_events(answer, lambda data, t: taken.append((data, t)))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        reading = asyncio.ensure_future(asyncio.wait_for(read(server.sockets[0].getsockname()[1]), 30))
        writer = await accepted.get()
        yield writer, reading, taken
        writer.close()
        await client.close()


@pytest.fixture
def always_held(monkeypatch):
    monkeypatch.setattr(stamped_reads, "_FAST_GAP_S", float("inf"))
    monkeypatch.setattr(stamped_reads, "_HELD_S", 60)


async def test_a_held_read_has_the_time_of_its_arrival(always_held):
    sent = []
    async with connected() as (writer, reading, taken):
        for number in range(10):
            sent.append(time.monotonic())
            writer.write(chunk(b"data: %d\n\n" % number))
            for _ in range(3):
                await asyncio.sleep(0.002)
        sent.append(time.monotonic())
        assert not taken
        writer.write(LAST_CHUNK)
        writer.close()
        await reading
    assert [data for data, _ in taken] == list("0123456789")
    assert all(sent[n] <= t <= sent[n + 1] for n, (_, t) in enumerate(taken))


async def test_what_was_held_comes_before_the_error_of_a_cut(always_held):
    async with connected() as (writer, reading, taken):
        writer.write(chunk(b"data: kept\n\n"))
        writer.close()
        with pytest.raises(Problem, match="was cut"):
            await reading
    assert [data for data, _ in taken] == ["kept"]


async def test_a_pause_or_an_open_connection_holds_nothing_back(monkeypatch):
    monkeypatch.setattr(stamped_reads, "_FAST_GAP_S", float("inf"))
    async with connected() as (writer, reading, taken):
        writer.write(chunk(b"data: last\n\n") + LAST_CHUNK)
        await reading
    assert [data for data, _ in taken] == ["last"]


@pytest.mark.parametrize("packed", [False, True])
async def test_a_flood_comes_whole(packed):
    body = (b"data: " + b"x" * 500 + b"\n\n") * 4000
    async with connected(b"Content-Encoding: gzip" if packed else b"Server: test") as (
        writer,
        reading,
        taken,
    ):
        writer.write(gzip.compress(body, 1) if packed else body)
        writer.close()
        await reading
    assert len(taken) == 4000


async def test_nothing_is_held_beside_another_stream(always_held):
    async with connected() as (writer, reading, taken), connected() as (other, other_reading, _):
        writer.write(chunk(b"data: now\n\n"))
        for _ in range(2000):
            await asyncio.sleep(0 if taken else 0.005)
        assert taken
        for each in (writer, other):
            each.write(LAST_CHUNK)
            each.close()
        await asyncio.gather(reading, other_reading)
