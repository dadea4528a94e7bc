"""What `run` and the dashboard take."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from gputop_llm.requests.base import Flag
from gputop_llm.requests.common import (
    MODEL,
    PROMPT,
    FileName,
    FileNames,
    Generation,
    LoadingOneModel,
    Prompting,
    Recorded,
)
from gputop_llm.requests.exports import EXPORT
from gputop_llm.requests.gpus import gpu_numbers
from gputop_llm.requests.values import switch, within


@dataclass
class RunRequest(Prompting, Recorded, LoadingOneModel, Generation):
    model: Annotated[FileName, MODEL]
    prompt: Annotated[str | None, PROMPT] = None
    _: KW_ONLY
    explain: Annotated[bool, Flag(switch, None, "show the arithmetic behind each verdict")] = False
    probe: Annotated[bool, Flag(switch, None, "test the decode verdict by experiment")] = False
    breakdown: Annotated[bool, Flag(switch, None, "show where a token's time goes, after the run")] = False
    export: Annotated[FileNames, EXPORT] = ()
    on_text: Callable[[str], object] | None = None
    """Called on the caller's thread with each piece of the answer, as it comes."""


@dataclass(kw_only=True)
class DashboardRequest(Prompting, Recorded, LoadingOneModel, Generation):
    model: Annotated[str | None, MODEL] = None
    prompt: Annotated[str | None, PROMPT] = None
    default_model: Annotated[
        bool, Flag(switch, None, "without a MODEL, load one that suits this machine")
    ] = False
    interval: Annotated[
        float | None,
        Flag(
            within(float, 0.2, 60), "S", "seconds between readings (default: 0.5, or 2 with --low-bandwidth)"
        ),
    ] = None
    only: Annotated[Sequence[int] | None, Flag(gpu_numbers, "N,N", "show only these GPUs")] = None
    read_only: Annotated[bool, Flag(switch, None, "never send a signal to a process")] = False
    dcgm: Sequence[str] = ()
    prometheus: Sequence[str] = ()
