"""Sending a signal to a process from the table, and never to a later one with the same PID."""

import contextlib
import os
import signal

import psutil

from gputop_llm.core.errors import Problem
from gputop_llm.core.readings import GpuProcess
from gputop_llm.sensors.processes import start_mark


def send_signal(process: GpuProcess, number: int) -> None:
    """Raise Problem if the process has ended, cannot be identified, or is not ours to signal."""
    pid = process.pid
    if process.start_mark is None or pid <= 0:
        raise Problem(f"Process {pid} is not visible from here, as in a container. Signal it on its host.")
    try:
        with contextlib.ExitStack() as stack:
            # A pidfd stays with one process, so nothing can take its place between the check and the signal.
            descriptor = _open_pidfd(pid)
            if descriptor is not None:
                stack.callback(os.close, descriptor)
            current = psutil.Process(pid)
            if start_mark(current) != process.start_mark:
                raise ProcessLookupError
            if descriptor is None:
                current.send_signal(number)
            else:
                signal.pidfd_send_signal(descriptor, number)
    except (ProcessLookupError, psutil.NoSuchProcess):
        raise Problem(f"Process {pid} has ended already. No signal was sent.") from None
    except (PermissionError, psutil.AccessDenied):
        owner = process.user or "another user"
        raise Problem(f"No permission to signal process {pid}. Do it as {owner}, or as root.") from None


def _open_pidfd(pid: int) -> int | None:
    """None on macOS, before Linux 5.3, and where a sandbox forbids the call."""
    try:
        return os.pidfd_open(pid)
    except (AttributeError, OSError):
        return None
