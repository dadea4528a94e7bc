"""A running llama-server, private to this process and ending with it."""

import asyncio
import contextlib
import os
import queue
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from gputop_llm.core.errors import Problem
from gputop_llm.core.text import one_line
from gputop_llm.engines.llama_server.program import environment
from gputop_llm.engines.process.failures import KILLED, OUT_OF_RAM, OUT_OF_VRAM, mentions_vram
from gputop_llm.engines.servers.dialects.llama_server import UNPARSED
from gputop_llm.engines.servers.streams import read_events
from gputop_llm.sensors.http import Http, Refused

Json = dict[str, Any]

# The shell becomes the server, and leaves a guard that waits for the end of our pipe. The kernel closes that
# pipe however we end, on macOS too, and the guard then kills the server's process group.
_GUARDED = 'exec 3<&0; (read _ <&3; kill -s KILL 0) & exec "$@" </dev/null 3<&-'
_HOST = "127.0.0.1"
_POLL_S = 0.05
_EXIT_WAIT_S = 1
# Some questions are answered only between two passes.
_LONGEST_PASS_S = 3600
_LOG_BYTES = 2**22
_LAST_LINES = 30
_NO_RAM = re.compile(r"(failed|unable) to allocate|bad_alloc")
_ERROR_LINE = re.compile(r"^[\d.]+ E |error|GGML_ASSERT", re.IGNORECASE)
_LINE_PREFIX = re.compile(r"^([\d.]+ [A-Z] )?(srv +)?(\w+: )?")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return int(probe.getsockname()[1])


def explain_end(status: int, log: str) -> str:
    """Why the server ended, from its exit status and its log, and what to do."""
    lines = log.strip().splitlines()[-_LAST_LINES:]
    if mentions_vram("\n".join(lines)):
        return f"{OUT_OF_VRAM} --gpu-layers keeps part of the model on the CPU."
    if any(map(_NO_RAM.search, lines)):
        return OUT_OF_RAM
    if status == -signal.SIGKILL:
        return KILLED.replace("The worker", "llama-server")
    if status == -signal.SIGILL:
        return "llama-server was compiled for another CPU. Put a build for this machine on PATH."
    how = f"died of {signal.strsignal(-status) or -status}" if status < 0 else f"exited with status {status}"
    error = next(filter(_ERROR_LINE.search, lines), None)
    cause = f": {one_line(_LINE_PREFIX.sub('', error))[:300].rstrip('.')}" if error else ""
    return f"llama-server {how}{cause}. Try a newer build of llama.cpp, or another file of the model."


class ServerProcess:
    """Creating one starts the server and waits until its model is loaded."""

    def __init__(self, program: Path, arguments: list[str]) -> None:
        port, key = _free_port(), secrets.token_urlsafe()
        self._root = f"http://{_HOST}:{port}"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _GUARDED, "sh", program, *arguments, "--host", _HOST, "--port", str(port)],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            # Every user of the machine can reach the port and read the arguments, but not this.
            env=environment() | {"LLAMA_API_KEY": key},
            # Not a new session: within ours, the kernel also ends a group that we leave suspended.
            preexec_fn=os.setpgrp,
        )
        self.pid = self._process.pid
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="llama-server", daemon=True).start()
        self._http = asyncio.run_coroutine_threadsafe(self._connect(key), self._loop).result()
        try:
            self._wait_until_loaded()
        except BaseException:
            self.close()
            raise

    async def _connect(self, key: str) -> Http:
        return Http(key, None, "Another program has taken its port. Load the model again.")

    def _wait_until_loaded(self) -> None:
        while self._process.poll() is None:
            with contextlib.suppress(Problem):
                self._request("/health")
                return
            time.sleep(_POLL_S)
        self._raise_if_ended()

    def close(self) -> None:
        """Returns once the server's memory is free."""
        assert self._process.stdin
        self._process.stdin.close()
        self._process.kill()
        self._process.wait()
        asyncio.run_coroutine_threadsafe(self._http.close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._log.close()

    def log(self) -> str:
        """The end of what it has printed."""
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), _LOG_BYTES, max(0, size - _LOG_BYTES)).decode(errors="replace")

    def ask(self, path: str, body: Json | None = None) -> Any:
        with self._explaining_an_end():
            return self._request(path, body)

    def complete(self, body: Json, cancelled: threading.Event | None = None) -> Iterator[tuple[Json, float]]:
        """Each chunk of a completion, and when it arrived. Leaving early hangs up, which stops the server."""
        inbox: queue.SimpleQueue[tuple[str, float] | None] = queue.SimpleQueue()
        reading = asyncio.run_coroutine_threadsafe(self._stream(body, inbox), self._loop)
        chunk: Json = {}
        try:
            while not (cancelled and cancelled.is_set()):
                try:
                    arrival = inbox.get(timeout=_POLL_S)
                except queue.Empty:
                    continue
                if arrival is None:
                    with self._explaining_an_end():
                        reading.result()
                        if not chunk.get("stop"):
                            raise Problem("llama-server ended its answer early. Load the model again.")
                    return
                data, t = arrival
                chunk = self._checked(msgspec.json.decode(data))
                yield chunk, t
        finally:
            reading.cancel()

    def _request(self, path: str, body: Json | None = None) -> Any:
        request = self._http.json(self._root + path, body, _LONGEST_PASS_S)
        return asyncio.run_coroutine_threadsafe(request, self._loop).result()

    async def _stream(self, body: Json, inbox: "queue.SimpleQueue[tuple[str, float] | None]") -> None:
        body = body | UNPARSED | {"stream": True}
        try:
            async with self._http.request(f"{self._root}/completion", body, {}) as reply:
                await read_events(reply, lambda data, t: inbox.put((data, t)))
        finally:
            inbox.put(None)

    def _checked(self, chunk: Json) -> Json:
        if "error" in chunk:
            raise self._failure(self._http.quoted(chunk))
        return chunk

    def _failure(self, said: str) -> Problem:
        sys.stderr.write(self.log())
        return Problem(
            f"llama-server failed: {said}. Try a smaller --context, or a newer build of llama.cpp."
        )

    @contextlib.contextmanager
    def _explaining_an_end(self) -> Iterator[None]:
        """A cut connection is only the symptom of a server that has ended."""
        try:
            yield
        except Refused as refusal:
            raise self._failure(refusal.quote or f"HTTP {refusal.status}") from None
        except Problem:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_WAIT_S)
            self._raise_if_ended()
            raise

    def _raise_if_ended(self) -> None:
        status = self._process.poll()
        if status is not None:
            log = self.log()
            sys.stderr.write(log)  # Into the worker's log, which the message will name.
            raise Problem(explain_end(status, log)) from None
