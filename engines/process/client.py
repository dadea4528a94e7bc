"""The parent's end of a worker process."""

import contextlib
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from gputop_llm.core.commands import KEY_VARIABLE, Command, Load, Measure
from gputop_llm.core.events import CellEnded, Event, Failed, Loaded, RunEnded, Token
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.recording import decode_event, encode
from gputop_llm.core.sweep import Cell
from gputop_llm.engines.process.failures import KILLED, OUT_OF_RAM, OUT_OF_VRAM, explain_exit, mentions_vram
from gputop_llm.engines.process.lifetime import CLEAN_UP_S, kill_descendants
from gputop_llm.models.spec import names_a_server
from gputop_llm.models.storage import log_dir

_BOOT = "from gputop_llm.engines.worker import main; main(int(sys.argv[1]))"
_ENVIRONMENT = {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1", "TOKENIZERS_PARALLELISM": "false"}
_KEPT_LOGS = 10
_PIPE_BYTES = 2**16
_WHOLE_LOG_BYTES = 2**22
_LAST_LINES = 6
_FAST_LINE_S = 0.004
_BATCH_PAUSE_S = 0.04


def python_command(code: str) -> list[str]:
    # Python puts the working folder on sys.path, and that may be a model's folder with code in it.
    return [sys.executable, "-c", f"import sys; sys.path[:] = filter(None, sys.path); {code}"]


def _new_log() -> Path | None:
    with contextlib.suppress(OSError):
        log_dir().mkdir(parents=True, exist_ok=True)
        for old in sorted(log_dir().glob("worker-*.log"))[:-_KEPT_LOGS]:
            old.unlink()
    for folder in (log_dir(), None):
        with contextlib.suppress(OSError):
            descriptor, name = tempfile.mkstemp(".log", time.strftime("worker-%Y%m%d-%H%M%S-"), folder)
            os.close(descriptor)
            return Path(name)
    return None


def _lines(pipe: int) -> Iterator[bytes]:
    """The pipe's lines. A fast stream is read in batches, since waking for each token is costly."""
    held, last_read = b"", 0.0
    while data := os.read(pipe, _PIPE_BYTES):
        *lines, held = (held + data).split(b"\n")
        yield from lines
        now = time.monotonic()
        if lines and len(data) < _PIPE_BYTES // 2 and now - last_read < _FAST_LINE_S * len(lines):
            time.sleep(_BATCH_PAUSE_S)
        last_read = now


class WorkerClient:
    """No method but `wait` blocks. Events reach `publish` on the client's own thread."""

    def __init__(
        self,
        load: Load,
        publish: Callable[[Event], None],
        after: "WorkerClient | None" = None,
        cell: Cell | None = None,
        api_key: str | None = None,
    ) -> None:
        """`after` is a closed worker whose VRAM must be free before this one loads.

        `cell` is the bench cell that the model is loaded for: a lack of memory is explained by its sizes.
        """
        self._load, self._publish, self._cell = load, publish, cell
        self._model: ModelInfo | None = None
        self._torch_peak_bytes: int | None = None
        self._outbox: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._outbox.put(load)
        self._after = after
        # In the environment, since commands may be recorded and arguments are public.
        self._environment = _ENVIRONMENT | ({KEY_VARIABLE: api_key} if api_key else {})
        self._closed = False
        self.pid: int | None = None
        self._thread = threading.Thread(target=self._run, name="worker events", daemon=True)
        self._thread.start()

    def send(self, command: Command) -> None:
        if isinstance(command, Measure):
            self._cell = command.cell
        self._outbox.put(command)

    def close(self) -> None:
        self._closed = True
        self._outbox.put(None)

    def wait(self) -> None:
        self._thread.join(timeout=CLEAN_UP_S + 3)

    def _run(self) -> None:
        if self._after:
            self._after.wait()
            self._after = None
        if self._closed:
            return
        log = _new_log()
        try:
            failure = self._supervise(log)
        except OSError as error:
            failure = Failed(time.monotonic(), f"Cannot start the worker: {error}.", fatal=True)
        self.pid = None
        if failure and not failure.bad_input and not self._closed and not names_a_server(self._load.model):
            failure = self._explain_memory(failure, log)
        keep_log = failure is not None and not failure.bad_input and not self._closed and bool(_tail(log))
        if log and not keep_log:
            log.unlink(missing_ok=True)
        if failure and not self._closed:
            self._publish(
                replace(failure, message=f"{failure.message} Log: {log}") if log and keep_log else failure
            )

    def _explain_memory(self, failure: Failed, log: Path | None) -> Failed:
        """If the worker ran out of memory, adds the sizes and what would fit."""
        last_lines = "\n".join(_tail(log).splitlines()[-_LAST_LINES:])
        if mentions_vram(last_lines) and not failure.message.startswith(OUT_OF_VRAM):
            # llama.cpp's calls return only a status, and leave the reason to its log.
            failure = replace(failure, message=f"{OUT_OF_VRAM} {failure.message}")
        if failure.message.startswith(OUT_OF_VRAM):
            peak = failure.torch_peak_bytes or self._torch_peak_bytes
            failure = replace(failure, out_of_vram=True, torch_peak_bytes=peak)
        elif not failure.message.startswith((OUT_OF_RAM, KILLED)):
            return failure
        try:
            from gputop_llm.engines.process.out_of_memory import with_sizes

            return with_sizes(failure, self._load, self._model, self._cell, _tail(log, _WHOLE_LOG_BYTES))
        except Exception:  # Whoever waits for this worker must hear of its end, with or without the sizes.
            return failure

    def _remember(self, event: Event) -> None:
        if isinstance(event, Loaded):
            self._model = event.model
        if isinstance(event, Loaded | RunEnded | CellEnded):
            self._torch_peak_bytes = event.torch_peak_bytes

    def _supervise(self, log: Path | None) -> Failed | None:
        """The worker dies with the thread that started it, so this one stays until it has ended."""
        reading, writing = os.pipe()
        with os.fdopen(reading, "rb") as events:
            with os.fdopen(writing, "wb"), (log or Path(os.devnull)).open("ab") as output:
                process = subprocess.Popen(
                    [*python_command(_BOOT), str(writing)],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    pass_fds=[writing],
                    env=os.environ | self._environment,
                    start_new_session=True,  # Ctrl+C is for us; we decide what it means for the worker.
                )
            self.pid = process.pid
            threading.Thread(target=self._feed, args=[process], name="worker commands", daemon=True).start()
            failure = None
            with contextlib.suppress(ValueError, RecursionError):  # The worker is no longer sane.
                for line in _lines(events.fileno()):
                    event = decode_event(line)
                    if type(event) is not Token:
                        self._remember(event)
                    if type(event) is Failed and event.fatal:
                        failure = event
                    elif not self._closed:
                        self._publish(event)
        self._outbox.put(None)
        status = process.wait()
        return failure or Failed(time.monotonic(), explain_exit(status, _tail(log)), fatal=True)

    def _feed(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin:
            while command := self._outbox.get():
                process.stdin.write(encode(command))
                process.stdin.flush()
        try:
            process.wait(CLEAN_UP_S + 0.5)
        except subprocess.TimeoutExpired:
            kill_descendants(process.pid)
            process.kill()


def _tail(log: Path | None, size: int = 4096) -> str:
    with contextlib.suppress(OSError), (log or Path(os.devnull)).open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - size))
        return file.read().decode(errors="replace")
    return ""
