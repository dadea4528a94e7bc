"""Reading the kernel's small text files. Any failure is an absent reading."""

import os
from pathlib import Path

SYSFS_VARIABLE = "GPUTOP_LLM_SYSFS"


def sysfs_root() -> Path:
    return Path(os.environ.get(SYSFS_VARIABLE) or "/sys")


def read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except (OSError, UnicodeDecodeError):
        return ""


def read_count(*paths: Path) -> int | None:
    """The whole number in the first of these files that holds one."""
    for path in paths:
        text = read_text(path)
        if text.isascii() and text.isdigit() and len(text) <= 20:
            return int(text)
    return None


def read_pairs(path: Path, separator: str) -> dict[str, str]:
    """A file of lines such as `DRIVER=xe`."""
    lines = (line.partition(separator) for line in read_text(path).splitlines())
    return {name: value.strip() for name, _, value in lines}
