"""What `demo --prepare` leaves in the cache: the choice of lanes, and their scores."""

import hashlib
from pathlib import Path

import msgspec

from gputop_llm.core.errors import Problem
from gputop_llm.core.events import Scored
from gputop_llm.models.storage import cache_dir, locked, writing

VERSION = 1


class PreparedDemo(msgspec.Struct, frozen=True):
    model: str
    quants: tuple[str, ...]
    fingerprint: str
    """Of the model's files."""
    scores: tuple[Scored, ...]
    version: int = VERSION


def _path(key: str) -> Path:
    return cache_dir() / "demo" / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:16]}.json"


def read_prepared(key: str) -> PreparedDemo | None:
    """None if there is none, or it cannot be used: the demo then does the work again."""
    try:
        prepared = msgspec.json.decode(_path(key).read_bytes(), type=PreparedDemo)
    except (OSError, ValueError, RecursionError):
        return None
    return prepared if prepared.version == VERSION else None


def write_prepared(key: str, prepared: PreparedDemo) -> None:
    path = _path(key)
    try:
        with locked(path, lambda *stage, **amount: None), writing(path) as partial:
            partial.write_bytes(msgspec.json.encode(prepared))
    except OSError as error:
        raise Problem(
            f"Cannot write {path}: {error.strerror}. Free some space, or set XDG_CACHE_HOME elsewhere."
        ) from error
