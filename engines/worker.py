"""The worker process: one model, commands on stdin, events on a pipe. Its stdout and stderr are a log."""

import os
import queue
import sys
import threading
import time
import traceback
from typing import BinaryIO, Protocol

from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.commands import CONVERTER_VARIABLE, Cancel, Command, Load
from gputop_llm.core.errors import BadInput, NoRoom, Problem
from gputop_llm.engines.process import lifetime
from gputop_llm.engines.process.failures import OUT_OF_VRAM, explain_exception
from gputop_llm.engines.process.protocol import Outlet, decode_command
from gputop_llm.models.ready_made import offering_ready_made
from gputop_llm.models.spec import names_a_server


class Host(Protocol):
    """Creating one loads the model, or connects to it, and emits Loaded."""

    def handle(self, command: Command) -> None: ...


def _fatal_failure(error: Exception) -> ev.Failed:
    message, peak = explain_exception(error), None
    if message.startswith(OUT_OF_VRAM):
        from gputop_llm.engines.local.torch_peak import torch_peak_at_failure

        peak = torch_peak_at_failure()
    return ev.Failed(time.monotonic(), message, fatal=True, torch_peak_bytes=peak)


class Worker:
    def __init__(self, commands: BinaryIO, events: BinaryIO) -> None:
        self._commands, self._outlet = commands, Outlet(events)
        self._inbox: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._cancelled = threading.Event()
        self._host: Host | None = None

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            command = self._inbox.get()
            try:
                if isinstance(command, Load):
                    if command.converter:
                        os.environ[CONVERTER_VARIABLE] = command.converter
                    with offering_ready_made(command.model):
                        self._host = self._open(command)
                    lifetime.die_with_parent()
                elif self._host:
                    self._host.handle(command)
            except NoRoom as error:
                failure = ev.Failed(time.monotonic(), str(error), bad_input=True, fatal=True, no_room=True)
                self._outlet.emit(
                    replace(failure, fitting_context=error.context, fitting_layout=error.layout)
                )
                return
            except BadInput as error:
                failure = ev.Failed(time.monotonic(), str(error), bad_input=True, fatal=not self._host)
                self._outlet.emit(replace(failure, quote=error.quote))
                if not self._host:
                    return
            except Exception as error:
                # After an unknown failure the engine's state is unknown too, and only an exit frees VRAM.
                if error.__cause__ or not isinstance(error, Problem):
                    traceback.print_exc()
                self._outlet.emit(_fatal_failure(error))
                return

    def _open(self, load: Load) -> Host:
        if load.check_only:
            from gputop_llm.engines.checking import CheckingHost

            return CheckingHost(load, self._outlet)
        if names_a_server(load.model):
            if load.draft:
                raise BadInput(
                    "A server speculates only if it was started to, and that is detected. Drop --draft."
                )
            from gputop_llm.engines.servers.host import ServerHost

            return ServerHost(load, self._outlet, self._cancelled)
        from gputop_llm.engines.local.host import LocalHost

        return LocalHost(load, self._outlet, self._cancelled)

    def _listen(self) -> None:
        try:
            for line in self._commands:
                command = decode_command(line)
                if isinstance(command, Cancel):
                    self._cancelled.set()
                else:
                    # Cleared here, in the order sent, so that a quick Cancel is not lost.
                    self._cancelled.clear()
                    self._inbox.put(command)
        finally:
            lifetime.end_from_thread(clean_up=self._host is None)


def main(events_fd: int) -> None:
    os.set_inheritable(events_fd, False)
    # Nothing that this process starts may read the commands.
    commands = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    lifetime.unwind_on_sigterm()
    try:
        Worker(commands, os.fdopen(events_fd, "wb")).serve()
    finally:
        lifetime.end(1)
