"""The cache of devices' roofs and of models' short probes. A file that cannot be used is made again."""

import contextlib
import hashlib
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from gputop_llm.core.model import Rates, RoofConditions, StepProbe
from gputop_llm.models.storage import cache_dir, locked, writing

FORMAT_VERSION = 1
# A run must pass the fastest one that was already checked by this much to be checked itself.
_NEWLY_FASTER = 1.05


class StoredRoofs(msgspec.Struct):
    version: int
    device: str
    rates: Rates
    conditions: RoofConditions | None = None
    """None in a file of the first release."""
    fastest_run: Rates = Rates()
    """The highest rates above the roofs that a run has reached."""
    exceeded: bool = False
    """That run came after the last measurement."""


class StoredProbe(msgspec.Struct):
    version: int
    device: str
    probe: StepProbe


Stored = TypeVar("Stored", StoredRoofs, StoredProbe)


def _file(kind: type[Stored], key: str) -> Path:
    folder = cache_dir() / "roofs" / ("probes" if kind is StoredProbe else "")
    return folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def recall(kind: type[Stored], key: str) -> Stored | None:
    with contextlib.suppress(OSError, ValueError):
        stored = msgspec.json.decode(_file(kind, key).read_bytes(), type=kind)
        if (stored.version, stored.device) == (FORMAT_VERSION, key):
            return stored
    return None


def remember(stored: Stored) -> None:
    file = _file(type(stored), stored.device)
    # A read-only home costs only a new measurement next time.
    with contextlib.suppress(OSError), locked(file, lambda *args, **kwargs: None), writing(file) as partial:
        partial.write_bytes(msgspec.json.encode(stored))


def forget_probe(key: str) -> None:
    with contextlib.suppress(OSError):
        _file(StoredProbe, key).unlink()


def higher_rates(one: Rates, other: Rates) -> Rates:
    return Rates(
        max(one.bandwidth or 0, other.bandwidth or 0) or None,
        max(one.compute or 0, other.compute or 0) or None,
    )


def note_excess(key: str, reached: Rates) -> None:
    """Have the roofs measured again, unless a run as fast has already caused that.

    Integer kernels pass an FP32 roof in every run, and must not cost a measurement at every load.
    """
    stored = recall(StoredRoofs, key)
    if stored is None:
        return
    pairs = (
        (reached.bandwidth, stored.fastest_run.bandwidth),
        (reached.compute, stored.fastest_run.compute),
    )
    if any(rate and rate > _NEWLY_FASTER * (checked or 0) for rate, checked in pairs):
        remember(replace(stored, fastest_run=higher_rates(stored.fastest_run, reached), exceeded=True))
