"""Handing the terminal to the user's editor."""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from textual.app import App, SuspendNotSupported

from gputop_llm.core.errors import Problem

_TERMINAL = 2  # Textual draws on stderr, and stdout may be a file.


def editor_command() -> list[str]:
    named = os.environ.get("VISUAL") or os.environ.get("EDITOR") or ""
    try:
        words = shlex.split(named) or [name for name in ("editor", "nano", "vi") if shutil.which(name)][:1]
    except ValueError as error:
        raise Problem(f"Cannot read the editor's command ({error}). Correct VISUAL or EDITOR.") from None
    if not words or not shutil.which(words[0]):
        missing = f"The editor {words[0]} is not on PATH" if words else "No editor was found"
        raise Problem(f"{missing}. Set VISUAL or EDITOR to one.")
    return words


def _run(command: list[str]) -> str | None:
    """Returns what went wrong. Raising would leave the app suspended."""
    # Ctrl+C is for the editor. The event loop hears of signals through this descriptor.
    wakeup = signal.set_wakeup_fd(-1)
    try:
        status = subprocess.run(command, stdout=_TERMINAL, check=False).returncode
    except OSError as error:
        return f"Cannot start {command[0]}: {error.strerror}."
    finally:
        signal.set_wakeup_fd(wakeup)
    return f"{command[0]} ended with status {status}." if status else None


def edited(app: App[Any], text: str) -> str:
    """The text as the editor left it. Raises Problem if the editor did not end well."""
    command = editor_command()
    try:
        with tempfile.TemporaryDirectory(prefix="gputop-llm-") as folder:  # Only its owner can enter it.
            file = Path(folder, "prompt.md")
            file.write_text(text, encoding="utf-8")
            with app.suspend():
                fault = _run([*command, str(file)])
            if not fault:
                return file.read_text(encoding="utf-8-sig", errors="replace").rstrip("\n")
    except OSError as error:
        fault = f"Cannot use a temporary file: {error.strerror}. Check TMPDIR."
    except SuspendNotSupported:
        fault = "This terminal cannot be handed to an editor."
    raise Problem(f"{fault} The prompt is as it was.")
