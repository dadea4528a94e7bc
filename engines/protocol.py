"""The wire between the program and its worker: one JSON object a line, commands down and events up."""

import msgspec

from gputop_llm.core.commands import Command
from gputop_llm.core.events import Event

decode_command = msgspec.json.Decoder(Command).decode
decode_event = msgspec.json.Decoder(Event).decode


def encode(message: Command | Event) -> bytes:
    return msgspec.json.encode(message) + b"\n"
