"""A request's fields as flags, and parsed flags as that request's keywords."""

import argparse
import dataclasses
import sys
from collections.abc import Container
from typing import Any

from gputop_llm.cli.parser import Parser, argument_type
from gputop_llm.core.errors import BadInput
from gputop_llm.requests.base import Flag, flags_of
from gputop_llm.requests.values import switch
from gputop_llm.store.text_files import MAX_BYTES, decode_text


def _options(flag: Flag, default: object) -> dict[str, Any]:
    if flag.read is switch:
        return {"action": "store_true"}
    options = {"type": argument_type(flag.read_one), "metavar": flag.metavar, "choices": flag.choices}
    if flag.positional:
        is_required = default is dataclasses.MISSING
        return options | {"nargs": "+" if flag.repeats else None if is_required else "?"}
    if flag.repeats == "append":
        return options | {"action": "append", "default": []}
    return options | {"action": flag.repeats or "store", "default": None if default == () else default}


def add_flags(parser: Parser, request_type: type, only: Container[str] | None = None) -> None:
    defaults = {field.name: field.default for field in dataclasses.fields(request_type)}
    groups: dict[str | None, argparse._ActionsContainer] = {None: parser}
    for name, flag in flags_of(request_type).items():
        if only is not None and name not in only:
            continue
        if flag.group not in groups:
            groups[flag.group] = parser.add_argument_group(flag.group)
        add, options = groups[flag.group].add_argument, _options(flag, defaults[name])
        if flag.positional:
            add(name, help=flag.help, **options)
        else:
            spellings = flag.spellings or (f"--{name.replace('_', '-')}",)
            add(*filter(None, [flag.short]), *spellings, dest=flag.dest or name, help=flag.help, **options)


def keywords(args: argparse.Namespace, request_type: type) -> dict[str, Any]:
    """What was parsed for that request's fields. A prompt of `-` is read from stdin."""
    given = {name: getattr(args, flag.dest or name, None) for name, flag in flags_of(request_type).items()}
    sources = [given.get("prompt"), given.get("prompt_file")]
    if "-" in sources:
        if None not in sources:
            raise BadInput("--prompt-file is not allowed with --prompt. Drop one.")
        given["prompt"] = decode_text(sys.stdin.buffer.read(MAX_BYTES + 1), "Standard input")
        given["prompt_file"] = None
    return given
