"""Making sure that a worker, and any compiler it started, ends with its parent."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from typing import NoReturn

import psutil

CLEAN_UP_S = 2.0
_PR_SET_PDEATHSIG = 1


def kill_descendants(pid: int) -> None:
    """ninja gives each compiler a process group of its own, so a signal to ours would miss them.

    All are stopped before any is killed: one that started a compiler meanwhile would leave it an orphan.
    """
    stopped: set[psutil.Process] = set()
    with contextlib.suppress(psutil.Error):
        while running := set(psutil.Process(pid).children(recursive=True)) - stopped:
            stopped |= running
            for child in running:
                with contextlib.suppress(psutil.Error):
                    child.suspend()
    for child in stopped:
        with contextlib.suppress(psutil.Error):
            child.kill()


def unwind_on_sigterm() -> None:
    """Let `finally` blocks remove half-written files."""

    def leave(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise SystemExit

    signal.signal(signal.SIGTERM, leave)


def die_with_parent() -> None:
    """Have the kernel end this process, even inside a C call. Only for when no file is being written."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def end_from_thread(clean_up: bool) -> NoReturn:
    if clean_up:
        kill_descendants(os.getpid())
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(CLEAN_UP_S)
    end(0)


def end(status: int) -> NoReturn:
    """Skips the interpreter's teardown, which takes torch seconds; the kernel frees the VRAM."""
    kill_descendants(os.getpid())
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
