"""Reading the text files that users give, as any editor may have saved them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from gputop_llm.core.errors import BadInput

MAX_BYTES = 16 * 2**20


def user_path(name: str) -> Path:
    # Path.expanduser would raise on ~nobody.
    return Path(os.path.expanduser(name))  # noqa: PTH111


def encoding_of(opening: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, told by the first bytes."""
    return json.detect_encoding(opening)


def decode_text(raw: bytes, source: str) -> str:
    if len(raw) > MAX_BYTES:
        raise BadInput(
            f"{source} is larger than {MAX_BYTES // 2**20} MiB, the most that is read. Shorten it."
        )
    encoding = encoding_of(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(
            f"{source} is not {encoding.removesuffix('-sig').upper()} text at line {line}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise BadInput(f"{source} holds NUL bytes: it is not text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")


@contextmanager
def opened(name: str, flag: str) -> Iterator[BufferedReader]:
    try:
        with user_path(name).open("rb") as file:
            yield file
    except OSError as error:
        raise BadInput(f"Cannot read {name}: {error.strerror}. Check {flag}.") from error


def read_text_file(name: str, flag: str) -> str:
    with opened(name, flag) as file:
        return decode_text(file.read(MAX_BYTES + 1), name)
