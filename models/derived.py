"""The cache of GGUF files made from other models: conversions and quantizations."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from gputop_llm.core.errors import Problem
from gputop_llm.models.storage import Report, cache_dir, locked, require_space, writing

# Part of every file's name: raise it when the converter's output changes.
_RECIPE = 1


def derived_path(name: str, sources: list[Path], quant: str) -> Path:
    """The name changes with the sources, so an edited model is never served from an old file."""
    stats = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(sources)]
    digest = hashlib.sha256(repr((_RECIPE, stats)).encode()).hexdigest()[:12]
    safe_name = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:100]
    return cache_dir() / "gguf" / f"{safe_name}-{digest}-{quant}.gguf"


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
