"""The measurements that calibrate `fit`: kept after every bench, or read from a saved result."""

import contextlib
from pathlib import Path
from typing import Any

import msgspec

from gputop_llm.core.errors import BadInput
from gputop_llm.core.fit.calibration import Measurement
from gputop_llm.models.storage import locked, state_dir, writing

VERSION = 1
_KEPT = 200


class _Stored(msgspec.Struct):
    version: int
    measurements: msgspec.Raw = msgspec.Raw(b"[]")


def measurements_file() -> Path:
    return state_dir() / "measurements.json"


def stored_measurements() -> list[Measurement]:
    file = measurements_file()
    try:
        stored = msgspec.json.decode(file.read_bytes(), type=_Stored)
        if stored.version != VERSION:
            raise BadInput(
                f"{file} is of format version {stored.version}, and is not used. Upgrade gputop-llm."
            )
        return msgspec.json.decode(stored.measurements, type=list[Measurement])
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(
            f"{file} cannot be read ({error}), and is not used. Delete it to start afresh."
        ) from None


def remember(new: list[Measurement]) -> None:
    """A new figure replaces the last of its kind. A file that cannot be read is never overwritten.

    The noise of a single repeat is unknown, so it never replaces a figure that may have had more.
    """

    def kind(run: Measurement) -> object:
        return run.device, run.engine, run.threads, run.model, run.step, run.prompt

    file = measurements_file()
    if not new:
        return
    with contextlib.suppress(OSError, BadInput), locked(file, lambda *args, **kwargs: None):
        stored = stored_measurements()
        steady = [kind(run) for run in stored if run.repeats != 1]
        new = [run for run in new if run.repeats != 1 or kind(run) not in steady]
        kept = [run for run in stored if kind(run) not in map(kind, new)]
        with writing(file) as partial:
            partial.write_bytes(
                msgspec.json.encode({"version": VERSION, "measurements": [*kept, *new][-_KEPT:]})
            )


def measurements_in(saved: dict[str, Any], name: str) -> list[Measurement]:
    try:
        found = msgspec.convert(saved.get("calibration") or [], list[Measurement])
    except msgspec.ValidationError as error:
        raise BadInput(f"{name} is damaged: {error}. Repair that, or save it again.") from None
    if not found:
        raise BadInput(
            f"{name} has no undisturbed cell of batch 1 on one local device. Give the JSON of such a bench."
        )
    return found
