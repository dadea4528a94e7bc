"""What `demo` takes."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from gputop_llm.requests import values
from gputop_llm.requests.base import Flag
from gputop_llm.requests.common import (
    PROMPT,
    FileName,
    FileNames,
    Generation,
    Loading,
    Prompting,
    Recorded,
    export_flag,
)
from gputop_llm.requests.race import MAX_KL, SUFFIXES

_MODEL_HELP = "an unquantized model, or a repository of quantizations (default: one that suits this machine)"


@dataclass
class DemoRequest(Prompting, Recorded, Loading, Generation):
    model: Annotated[FileName | None, Flag(values.model_name, "MODEL", _MODEL_HELP, positional=True)] = None
    _: KW_ONLY
    prepare: Annotated[
        bool, Flag(values.switch, None, "download, convert and score now, so that the demo starts at once")
    ] = False
    prompt: Annotated[str | None, PROMPT] = None
    max_kl: Annotated[float | None, MAX_KL] = None
    export: Annotated[FileNames, export_flag(SUFFIXES)] = ()
