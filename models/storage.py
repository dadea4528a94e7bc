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


def size_on_disk(path: Path) -> int:
    """The bytes of a file, or of the files in a folder."""
    return sum(file.stat().st_size for file in path.iterdir()) if path.is_dir() else path.stat().st_size


def remove(path: Path) -> None:
    """Delete a file or a folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def writing(target: Path) -> Iterator[Path]:
    """A path to write a file or a folder to, which becomes `target` only if the block finishes.

    The name is fixed, so the next attempt replaces whatever a killed process left. Hold `locked`.
    """
    partial = target.with_name(target.name + ".part")
    remove(partial)
    try:
        yield partial
        partial.replace(target)
    finally:
        remove(partial)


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
