"""The cache of what is made from other models: GGUF files and EXL2 folders."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from gputop_llm.core.errors import Problem
from gputop_llm.models.derived_names import derived_folder, derived_path
from gputop_llm.models.storage import (
    Report,
    lock_of,
    locked,
    remove,
    require_space,
    size_on_disk,
    writing,
)

__all__ = ["derived_files", "derived_folder", "derived_path", "make_once", "remove_derived"]
_PATTERNS = ("*.gguf", "*.gguf.part", "*.exl2", "*.exl2.part")


def derived_files() -> dict[Path, int]:
    """The cached files and their sizes. A `.part` file is being written, or was left by a killed process."""
    sizes = {}
    for path in sorted(path for pattern in _PATTERNS for path in derived_folder().glob(pattern)):
        with contextlib.suppress(FileNotFoundError):
            sizes[path] = size_on_disk(path)
    return sizes


def remove_derived(path: Path) -> bool:
    """Delete a cached file, or return False if it is being written. A loaded model is not disturbed."""
    whole = path.with_name(path.name.removesuffix(".part"))
    try:
        with lock_of(whole).acquire(timeout=0):
            if path == whole and path.is_dir():
                # Renamed first, so that half a folder is never taken for a model.
                partial = whole.with_name(f"{whole.name}.part")
                remove(partial)
                path = whole.rename(partial)
            remove(path)
    except TimeoutError:
        return False
    return True


def make_once(target: Path, size: int, write: Callable[[Path], None], report: Report) -> None:
    try:
        with locked(target, report):
            if target.exists():
                return
            require_space(target.parent, size, "XDG_CACHE_HOME")
            with writing(target) as partial:
                write(partial)
    except OSError as error:
        # numpy reports a short write with no errno.
        reason = error.strerror or "the disk is full"
        raise Problem(
            f"Cannot write {target.name} in {target.parent}: {reason}. "
            "Free some space, or set XDG_CACHE_HOME to another folder."
        ) from error
