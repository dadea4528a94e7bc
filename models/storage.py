"""Where the project keeps its files, and how it writes them whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from gputop_llm.core.errors import Problem
from gputop_llm.core.units import decimal

if TYPE_CHECKING:
    from filelock import BaseFileLock

APP = "gputop-llm"


class Report(Protocol):
    """Tells the user what a long step is doing."""

    def __call__(
        self, stage: str, done: float | None = None, total: float | None = None, in_bytes: bool = False
    ) -> None: ...


def cache_dir() -> Path:
    import platformdirs

    return platformdirs.user_cache_path(APP)


def state_dir() -> Path:
    import platformdirs

    return platformdirs.user_state_path(APP)


def log_dir() -> Path:
    import platformdirs

    return platformdirs.user_log_path(APP)


def require_space(folder: Path, size: int, variable: str) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if free < size:
        raise Problem(
            f"Not enough disk space in {folder}: {decimal(size, 'B')} needed, {decimal(free, 'B')} free. "
            f"Free some, or set {variable} to a folder on a larger disk."
        )


@contextmanager
def writing(target: Path) -> Iterator[Path]:
    """A path to write to, which becomes `target` only if the block finishes.

    The name is fixed, so the next attempt replaces whatever a killed process left. Hold `locked`.
    """
    partial = target.with_name(target.name + ".part")
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def lock_of(target: Path) -> "BaseFileLock":
    from filelock import FileLock

    return FileLock(target.with_name(target.name + ".lock"))


@contextmanager
def locked(target: Path, report: Report) -> Iterator[None]:
    """Keeps two copies of the program from making the same file at once."""
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = lock_of(target)
    try:
        lock.acquire(timeout=0)
    except TimeoutError:
        report(f"Waiting for another gputop-llm to finish {target.name}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
