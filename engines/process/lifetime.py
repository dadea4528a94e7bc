"""Making sure that a worker, and any compiler it started, ends with its parent."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from typing import NoReturn

import psutil

CLEAN_UP_S = 2.0
_PR_SET_PDEATHSIG = 1
_WATCH_PARENT = 'while kill -0 "$2"; do kill -0 "$1" || exec kill -s KILL "$2"; sleep 1; done'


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
    """End this process when its parent ends, even inside a C call. Only for when no file is being written."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:  # macOS has no such signal, so a shell watches both processes.
        pids = (str(os.getppid()), str(os.getpid()))
        subprocess.Popen(["/bin/sh", "-c", _WATCH_PARENT, "sh", *pids], stderr=subprocess.DEVNULL)


def end_from_thread(clean_up: bool) -> NoReturn:
    if clean_up:
        kill_descendants(os.getpid())
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(CLEAN_UP_S)
    end(0)


def end(status: int) -> NoReturn:
    """Skips the interpreter's teardown, which takes torch seconds; the kernel frees the VRAM."""
    children = psutil.Process().children()
    kill_descendants(os.getpid())
    # A child may hold VRAM too, which the next worker counts on.
    psutil.wait_procs(children, CLEAN_UP_S)
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
