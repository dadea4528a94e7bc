"""The prompts typed in earlier runs, in a file that only its owner can read."""

import os
import tempfile
from pathlib import Path

import msgspec

from gputop_llm.core.errors import Problem
from gputop_llm.core.text import printable
from gputop_llm.models.storage import state_dir
from gputop_llm.store.text_files import encoding_of

VERSION = 1
KEPT_PROMPTS = 500
LONGEST_PROMPT = 2**16
_KEPT_CHARACTERS = 2**19


class _Stored(msgspec.Struct):
    version: int
    prompts: msgspec.Raw = msgspec.Raw(b"[]")


def history_file() -> Path:
    return state_dir() / "history.json"


def read_history() -> list[str]:
    """Oldest first. Raises Problem for a file that cannot be read, which is then never written over."""
    file = history_file()
    try:
        raw = file.read_bytes()
        stored = msgspec.json.decode(raw.decode(encoding_of(raw)), type=_Stored)
        if stored.version != VERSION:
            raise Problem(
                f"No prompt history is kept: {file} is of version {stored.version}, and this release reads "
                f"{VERSION}. Upgrade gputop-llm."
            )
        return [printable(prompt) for prompt in msgspec.json.decode(stored.prompts, type=list[str])]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged"
        raise Problem(f"No prompt history is kept: cannot read {file} ({cause}). Remove it.") from error


def add_to_history(prompt: str) -> None:
    """The file is read again first, so that several dashboards can share it."""
    if len(prompt) > LONGEST_PROMPT:
        return
    prompts = [*(old for old in read_history() if old != prompt), prompt][-KEPT_PROMPTS:]
    size = sum(map(len, prompts))
    while size > _KEPT_CHARACTERS:
        size -= len(prompts.pop(0))
    file = history_file()
    try:
        _write_private(file, msgspec.json.encode({"version": VERSION, "prompts": prompts}))
    except OSError as error:
        raise Problem(
            f"No prompt history is kept: cannot write {file} ({error.strerror}). "
            "Set XDG_STATE_HOME to another folder, or use --no-text."
        ) from error


def _write_private(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(".part", file.name, file.parent)  # Its mode is 600.
    try:
        with os.fdopen(descriptor, "wb") as output:
            output.write(content)
        Path(name).replace(file)
    finally:
        Path(name).unlink(missing_ok=True)
