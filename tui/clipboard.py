"""The clipboard of the user's own machine, reached through the terminal with OSC 52."""

import os
import subprocess
from typing import Any

from textual.app import App

from gputop_llm.core.errors import Problem

# 100,000 bytes once encoded. Several terminals drop a longer sequence without a word.
MOST_BYTES = 74_994


def _give_to_tmux(data: bytes) -> bool:
    """By default tmux ignores a program's OSC 52, but from 3.2 it sends its own when asked."""
    try:
        command = ["tmux", "load-buffer", "-w", "-"]
        return (
            subprocess.run(command, input=data, capture_output=True, timeout=2, check=False).returncode == 0
        )
    except (OSError, subprocess.TimeoutExpired):
        return False


def copy(app: App[Any], text: str) -> None:
    """No terminal says whether it worked. Raises Problem where it is known not to."""
    data = text.encode()
    if len(data) > MOST_BYTES:
        raise Problem(f"At {len(data):,} bytes, it is too long for a terminal's clipboard.")
    if os.environ.get("TMUX") and _give_to_tmux(data):
        return
    if os.environ.get("STY") or os.environ.get("TERM") == "linux":
        raise Problem("GNU screen and the Linux console pass nothing to a clipboard.")
    app.copy_to_clipboard(text)
