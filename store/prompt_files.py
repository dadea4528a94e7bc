"""`@path` in a prompt: the file's text takes its place."""

import os
import re
from typing import NamedTuple

from gputop_llm.core.errors import BadInput
from gputop_llm.store.text_files import MAX_BYTES, read_text_file, user_path

_MENTION = re.compile(r'(?<![^\s(\[])@(?:(@)|"([^"\n]+)"|(\S+))')
_PUNCTUATION = ".,;:!?)]"
_PATH_OPENINGS = ("/", "./", "../", "~/")


class Expanded(NamedTuple):
    text: str
    files: tuple[str, ...]
    not_files: tuple[str, ...]


def _read(name: str) -> str:
    path = user_path(name)
    if not os.path.isfile(path):  # noqa: PTH113
        # A pipe or a device could keep the reader waiting for ever.
        cause = "is not a plain file" if os.path.exists(path) else "does not exist"  # noqa: PTH110
        raise BadInput(f"{name} {cause}. Correct the name, or write @@ for a plain @.")
    return read_text_file(name, "the name after @")


def _is_file(name: str) -> bool:
    return os.path.isfile(os.path.expanduser(name))  # noqa: PTH111, PTH113


def expand_files(prompt: str) -> Expanded:
    """A word that names no file, such as a decorator, stays. One that can only be a path is an error."""
    files: list[str] = []
    not_files: list[str] = []
    size = len(prompt)

    def contents(mention: re.Match[str]) -> str:
        nonlocal size
        escaped, quoted, word = mention.groups()
        if escaped:
            return "@"
        name = quoted or (word if _is_file(word) else word.rstrip(_PUNCTUATION))
        if not (quoted or name.startswith(_PATH_OPENINGS) or _is_file(name)):
            if "." in name or "/" in name:
                not_files.append(name)
            return mention[0]
        text = _read(name)
        files.append(name)
        size += len(text)
        if size > MAX_BYTES:
            raise BadInput(f"With {name}, the prompt is over {MAX_BYTES // 2**20} MiB. Leave out a file.")
        return text if quoted else text + word[len(name) :]

    return Expanded(_MENTION.sub(contents, prompt), tuple(files), tuple(not_files))
