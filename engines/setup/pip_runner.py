"""Running pip in this environment with visible progress, and mending what a killed pip left behind."""

import contextlib
import hashlib
import importlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from gputop_llm.core.errors import Problem
from gputop_llm.engines.process.lifetime import kill_descendants
from gputop_llm.engines.setup.installing import installer
from gputop_llm.models.storage import Report, cache_dir, locked, log_dir

_POLL_S = 0.25
_KEPT_LOGS = 5
_UNITS = {"kB": 1e3, "MB": 1e6, "GB": 1e9}
# The first pattern that matches anywhere in the output names the cause; pip's own last words rarely do.
_CAUSES = (
    r"No space left on device",
    r"CMake Error.*(\n +\S.*)?",
    r"[^\s/]*: (fatal )?error:? .*",
    r"(?m)^\s*ERROR: .*",
    r"(?m)^\s*error: .*",
)


class InstallFailed(Problem):
    """pip ran to its end and failed, so another way of installing is worth a try."""

    def __init__(self, title: str, cause: str) -> None:
        super().__init__(f"{title} failed: {cause}")
        self.cause = cause


def _site_packages() -> Path:
    return Path(sysconfig.get_path("purelib"))


def work_folder() -> Path:
    """For this environment's installations alone."""
    return cache_dir() / "installing" / hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:16]


def was_interrupted() -> bool:
    return (work_folder() / "running").exists()


def _changed_since(pattern: str, since: float) -> list[Path]:
    changed = []
    for path in _site_packages().glob(pattern):
        with contextlib.suppress(OSError):  # pip is moving things about.
            if path.stat().st_ctime >= since:
                changed.append(path)
    return changed


def _forget_half_installed(since: float) -> None:
    """pip writes INSTALLER once a package's files are all there, and parks what it replaces under `~`."""
    unfinished = [info for info in _changed_since("*.dist-info", since) if not (info / "INSTALLER").exists()]
    for folder in unfinished + _changed_since("~*", since):
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def exclusive(report: Report) -> Iterator[None]:
    """Held while deciding and installing, so that two copies of the program do not both install."""
    with locked(work_folder() / "installing", report):
        shutil.rmtree(work_folder() / "scratch", ignore_errors=True)
        if was_interrupted():
            _forget_half_installed((work_folder() / "running").stat().st_mtime)
            importlib.invalidate_caches()
        yield


class PipProgress:
    """Turns pip's output, and the files that it writes, into a stage and an amount."""

    def __init__(self, title: str, scratch: Path, report: Report) -> None:
        self._title, self._scratch, self._report = title, scratch, report
        self._started = time.time()
        self._doing = ""
        self._done: float | None = None
        self._total: float | None = None
        self._download: str | None = None
        self._unpacking = False
        self._shown: object = None

    def _begin(self, doing: str, done: float | None = None, total: float | None = None) -> None:
        self._doing, self._done, self._total = doing, done, total
        self._download, self._unpacking = None, False

    def read(self, line: str) -> None:
        line = line.strip()
        if step := re.match(r"\[(\d+)/(\d+)\]", line):
            self._begin("compiling", int(step[1]), int(step[2]))
        elif step := re.match(r"\[ *(\d+)%\]", line):
            self._begin("compiling", int(step[1]), 100)
        elif file := re.match(r"Downloading (?:\S*/)?(([^-\s/]+)[^\s/]*) \(([\d.]+) (kB|MB|GB)\)", line):
            if not file[1].endswith(".metadata"):
                self._begin(f"downloading {file[2]}", 0, float(file[3]) * _UNITS[file[4]])
                self._download = file[2]
        elif line.startswith("Installing collected packages:"):
            self._begin("unpacking", 0, line.count(",") + 1)
            self._unpacking, self._started = True, time.time() - 1
        elif line.startswith(("Collecting ", "Processing ")):
            self._begin("finding packages")
        elif line.startswith("Running command"):
            self._begin("preparing")
        elif line.startswith("*** Configuring CMake"):
            self._begin("configuring")

    def _downloaded_bytes(self) -> int:
        with contextlib.suppress(OSError):
            files = self._scratch.glob(f"pip-unpack-*/{self._download}-*")
            return max((file.stat().st_size for file in files), default=0)
        return 0

    def show(self) -> None:
        if self._total and self._download:
            self._done = min(self._downloaded_bytes(), self._total)
        elif self._total and self._unpacking:
            self._done = min(len(_changed_since("*.dist-info/INSTALLER", self._started)), self._total)
        stage = f"{self._title}: {self._doing}" if self._doing else self._title
        if (stage, self._done) != self._shown:
            self._shown = stage, self._done
            self._report(stage, self._done, self._total, in_bytes=self._download is not None)


def _cause(output: str) -> str:
    output = re.sub(r"\x1b\[[\d;]*m", "", output)  # The build tools colour their errors even in a file.
    found = next(filter(None, (re.search(pattern, output) for pattern in _CAUSES)), None)
    text = found[0] if found else output.strip().rpartition("\n")[2]
    return " ".join(text.split())[:200].rstrip(".")


def _new_log() -> Path:
    log_dir().mkdir(parents=True, exist_ok=True)
    for old in sorted(log_dir().glob("install-*.log"))[:-_KEPT_LOGS]:
        old.unlink(missing_ok=True)
    return log_dir() / f"install-{time.time_ns()}.log"


def _follow(command: list[str], env: dict[str, str], log: Path, progress: PipProgress) -> int:
    with log.open("w") as writing, log.open(errors="replace") as reading:
        try:
            pip = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=writing, stderr=writing)
        except OSError as error:
            raise Problem(f"Cannot run {command[0]} ({error.strerror}). Put it on PATH.") from None
        try:
            while pip.poll() is None:
                for line in reading:
                    progress.read(line)
                progress.show()
                time.sleep(_POLL_S)
        finally:
            if pip.poll() is None:
                kill_descendants(pip.pid)
                pip.kill()
        return pip.wait()


def pip_install(
    title: str, arguments: Sequence[str], report: Report, settings: Mapping[str, str] | None = None
) -> None:
    """Hold `exclusive`. `settings` are environment variables for the build."""
    # Not /tmp: that is often small, and a killed pip would leave gigabytes there for good.
    scratch, running = work_folder() / "scratch", work_folder() / "running"
    scratch.mkdir(parents=True, exist_ok=True)
    env = {**os.environ, **(settings or {}), "TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"}
    log = _new_log()
    running.touch()
    try:
        status = _follow(
            [*installer(), "--verbose", *arguments], env, log, PipProgress(title, scratch, report)
        )
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        importlib.invalidate_caches()
    if status < 0:
        raise Problem(f"{title} was stopped by signal {-status}, perhaps for lack of RAM. Try again.")
    if status:
        _forget_half_installed(running.stat().st_mtime)
    running.unlink()
    if status:
        raise InstallFailed(title, f"{_cause(log.read_text(errors='replace'))} (see {log}).")
    log.unlink(missing_ok=True)
