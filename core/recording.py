"""The recording format, which docs/formats.md describes: a header, then an event a line."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Command

FORMAT, VERSION = "gputop-llm recording", 1
_LEFT_OUT = "[left out]"

CommandName = Literal["dashboard", "run", "race", "bench", "tune"]

decode_event = msgspec.json.Decoder(ev.Event).decode


def encode(message: Command | ev.Event) -> bytes:
    """One line, for a recording or a worker's pipe."""
    return msgspec.json.encode(message) + b"\n"


class FormatLabel(msgspec.Struct, frozen=True):
    """What every version of the format starts with."""

    format: str
    version: int
    program_version: str = "unknown"


class Header(FormatLabel, frozen=True):
    command: CommandName = "dashboard"
    date: str = ""
    text: bool = True
    explain: bool = False
    partial: bool = False
    """Saved by a key, when the earliest events were no longer held."""


def without_text(event: ev.Event) -> ev.Event:
    match event:
        case ev.Token() | ev.RunEnded():
            return replace(event, text="")
        case ev.Asked() | ev.RaceStarted():
            return replace(event, prompt="")
        case ev.Compared():
            return replace(event, tokens=tuple(replace(diff, reference=(), lane=()) for diff in event.tokens))
        case ev.Failed() if event.quote:
            return replace(event, message=event.message.replace(event.quote, _LEFT_OUT), quote="")
    return event
