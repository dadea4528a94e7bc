"""Saving an answer or its figures, for a terminal that has no clipboard."""

import os
import time
from itertools import count
from pathlib import Path

from gputop_llm.core.errors import Problem
from gputop_llm.store.recorder import create_private


def save_text(kind: str, text: str) -> Path:
    """A new file in the working folder, named after the time, that only its owner can read."""
    stem = time.strftime(f"gputop-{kind}-%Y%m%d-%H%M%S")
    names = (f"{stem}.txt" if copy == 1 else f"{stem}-{copy}.txt" for copy in count(1))
    path = Path(next(name for name in names if not os.path.lexists(name)))
    try:
        with create_private(path) as file:
            file.write(f"{text}\n".encode(errors="replace"))
    except OSError as error:
        path.unlink(missing_ok=True)
        raise Problem(f"Cannot write {path}: {error.strerror}. Free some space.") from error
    return path.absolute()
