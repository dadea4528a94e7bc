"""The file through which one worker's logits reach the next."""

import contextlib
import os
import sys
import tempfile
from typing import IO

from gputop_llm.models.storage import cache_dir


def nameless_file() -> IO[bytes]:
    """It has a name only where workers cannot open it through /proc, as on macOS."""
    create = tempfile.TemporaryFile if sys.platform == "linux" else tempfile.NamedTemporaryFile
    with contextlib.suppress(OSError):  # /tmp is often RAM, so it is the last resort.
        cache_dir().mkdir(parents=True, exist_ok=True)
        return create(dir=cache_dir())
    return create()


def path_for_workers(file: IO[bytes]) -> str:
    return f"/proc/{os.getpid()}/fd/{file.fileno()}" if sys.platform == "linux" else file.name
