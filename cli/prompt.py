"""Reading a prompt or a text from a flag, a file or stdin, as any editor may have saved it."""

import argparse
import codecs
import os
import sys
from pathlib import Path

from gputop_llm.core.errors import BadInput

MAX_BYTES = 16 * 2**20
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(raw: bytes, source: str) -> str:
    if len(raw) > MAX_BYTES:
        raise BadInput(
            f"{source} is larger than {MAX_BYTES // 2**20} MiB, the most that is read. Shorten it."
        )
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(
            f"{source} is not {encoding.removesuffix('-sig').upper()} text at line {line}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise BadInput(
            f"{source} holds NUL bytes: it is binary, or UTF-16 with no byte-order mark. Save it as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")


def read_text_file(name: str, flag: str) -> str:
    try:
        with Path(os.path.expanduser(name)).open("rb") as file:  # noqa: PTH111
            return decode_text(file.read(MAX_BYTES + 1), name)
    except OSError as error:
        raise BadInput(f"Cannot read {name}: {error.strerror}. Check {flag}.") from error


def read_prompt(args: argparse.Namespace) -> str | None:
    prompt: str | None = args.prompt
    if "-" in (prompt, args.prompt_file):
        prompt = decode_text(sys.stdin.buffer.read(MAX_BYTES + 1), "Standard input")
    elif args.prompt_file is not None:
        prompt = read_text_file(args.prompt_file, "--prompt-file")
    if prompt is not None and not prompt.strip():
        raise BadInput("The prompt is empty. Give it some text.")
    return prompt
