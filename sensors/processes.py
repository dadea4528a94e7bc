"""What the system knows of the processes that the GPU drivers list."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import psutil
from msgspec.structs import replace

from gputop_llm.core.readings import Gpu, GpuProcess, InferenceServer
from gputop_llm.core.text import one_line
from gputop_llm.sensors.sysfs import sysfs_root

REFRESH_S = 2.0
"""How often a process's share of the CPU and of the GPU is read. Each reading costs system calls."""
OUR_PROFILER = "gputop_llm.sensors.nvidia.cupti_process"
# CPU time moves in steps of 10 ms, so a shorter window is mostly rounding.
_SHORTEST_CPU_WINDOW_S = 0.4
_MODEL_FLAGS = (
    "--served-model-name",
    "--alias",
    "--model",
    "--model-path",
    "--model-name",
    "--hf-repo",
    "-hf",
)
# The kernel gives the host's own PID namespace this number.
_HOST_NAMESPACE = "pid:[4026531836]"
_GPU_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/")
Fact = TypeVar("Fact")


def start_mark(process: psutil.Process) -> float:
    """Seconds from the boot to its start. Unlike its start time, that stays put when the clock is set."""
    return round(process.create_time() - (psutil.boot_time() if psutil.LINUX else 0), 2)


def _if_allowed(read: Callable[[], Fact]) -> Fact | None:
    try:
        return read()
    except (psutil.Error, OSError):
        return None


def _pids_may_be_the_hosts() -> bool:
    """In a container, NVIDIA's driver and ROCm may list the PIDs that processes have outside it."""
    namespace = _if_allowed(lambda: str(Path("/proc/self/ns/pid").readlink()))
    has_driver = any((sysfs_root() / "module" / name).exists() for name in ("nvidia", "amdgpu"))
    return has_driver and namespace not in (None, _HOST_NAMESPACE)


def _is_a_namesake(pid: int) -> bool:
    """Whether the process with this PID here is not the one that the driver means, having no GPU open."""
    descriptors = _if_allowed(lambda: list(Path(f"/proc/{pid}/fd").iterdir()))
    files = list(filter(None, (_if_allowed(each.readlink) for each in descriptors or ())))
    return bool(files) and not any(str(file).startswith(_GPU_FILES) for file in files)


def _model_named(words: list[str]) -> str | None:
    from gputop_llm.sensors.server_processes import flag

    # Python's own -m, as in `python -m vllm...`, names no model.
    short_flags = ("-m",) if words and "python" not in words[0] else ()
    by_flag = next(filter(None, (flag(words, name) for name in (*_MODEL_FLAGS, *short_flags))), None)
    after_serve = words[words.index("serve") + 1 :] if "serve" in words else []
    if by_flag is None and after_serve and not after_serve[0].startswith("-"):
        return after_serve[0]
    return by_flag


@lru_cache(maxsize=1024)
def _server_of(process: psutil.Process) -> InferenceServer | None:
    """The server that it is or descends from. A Process hashes by PID and start time, so reuse is safe."""
    from gputop_llm.sensors.command_line import masked_words
    from gputop_llm.sensors.server_processes import find_servers, kind_of

    parent = _if_allowed(process.parent)
    inherited = _server_of(parent) if parent else None
    if inherited or not kind_of(process):
        return inherited
    for server in find_servers():
        if server.pid == process.pid:
            model = _model_named(masked_words(_if_allowed(process.cmdline) or []))
            return InferenceServer(server.kind, server.pid, server.address, model)
    return None


class _Tracked:
    """One process: its fixed facts, read once, and its share of the CPU."""

    def __init__(self, pid: int, now: float, may_be_namesake: bool) -> None:
        self._process: psutil.Process | None = None
        self._facts = GpuProcess(pid, None, None, None)
        self._born_t: float | None = None
        self._cpu_pct: float | None = None
        self._cpu_s: float | None = None
        self._read_t = now
        self.is_our_profiler = False
        # It fails for a host PID seen from a container, and for garbage from the driver.
        with contextlib.suppress(psutil.Error, OSError, OverflowError, ValueError):
            if not (may_be_namesake and _is_a_namesake(pid)):
                self._read_facts(psutil.Process(pid), now)

    def _read_facts(self, process: psutil.Process, now: float) -> None:
        from gputop_llm.sensors.command_line import masked_words, shown_command

        with process.oneshot():
            name, user = _if_allowed(process.name), _if_allowed(process.username)
            self._facts = GpuProcess(
                process.pid,
                name and one_line(name),
                user,
                None,
                command=shown_command(masked_words(_if_allowed(process.cmdline) or [])),
                server=_server_of(process),
                start_mark=start_mark(process),
            )
            self._born_t = now - max(0, time.time() - process.create_time())
            self._cpu_s = _if_allowed(lambda: sum(process.cpu_times()[:2]))
            if OUR_PROFILER in (self._facts.command or ""):
                self.is_our_profiler = process.uids().real == os.getuid()
        self._process = process

    def refresh(self, now: float) -> bool:
        """Read its CPU time if that is due. False if its PID should be looked up afresh."""
        seconds = now - self._read_t
        awaits_first_share = self._cpu_pct is None and self._cpu_s is not None
        if seconds < (_SHORTEST_CPU_WINDOW_S if awaits_first_share else REFRESH_S):
            return True
        process = self._process
        if process is None or not process.is_running():
            return False
        before, self._cpu_s = self._cpu_s, _if_allowed(lambda: sum(process.cpu_times()[:2]))
        self._read_t, self._cpu_pct = now, None
        if before is not None and self._cpu_s is not None:
            self._cpu_pct = round(100 * (self._cpu_s - before) / seconds, 1)
        return True

    def describe(self, listed: GpuProcess, now: float) -> GpuProcess:
        return replace(
            self._facts,
            memory_bytes=listed.memory_bytes,
            graphics=listed.graphics,
            gpu_pct=listed.gpu_pct,
            cpu_pct=self._cpu_pct,
            age_s=None if self._born_t is None else int(now - self._born_t),
        )


class ProcessTable:
    """Remembers a process for as long as some GPU lists it."""

    def __init__(self) -> None:
        self._tracked: dict[int, _Tracked] = {}
        self._may_see_namesakes = _pids_may_be_the_hosts()

    def describe(self, gpus: Iterable[Gpu]) -> tuple[Gpu, ...]:
        """Add to each process, of which a driver knows only the PID and its use of the GPU."""
        gpus, now = tuple(gpus), time.monotonic()
        pids = {process.pid for gpu in gpus for process in gpu.processes or ()}
        self._tracked = {pid: self._current(pid, now) for pid in pids}
        return tuple(self._with_details(gpu, now) for gpu in gpus)

    def _current(self, pid: int, now: float) -> _Tracked:
        known = self._tracked.get(pid)
        return known if known and known.refresh(now) else _Tracked(pid, now, self._may_see_namesakes)

    def _with_details(self, gpu: Gpu, now: float) -> Gpu:
        if not gpu.processes:
            return gpu
        # Our profiler holds a context but runs no work, so it must not count as a neighbour of the model.
        listed = (each for each in gpu.processes if not self._tracked[each.pid].is_our_profiler)
        return replace(gpu, processes=tuple(self._tracked[each.pid].describe(each, now) for each in listed))
