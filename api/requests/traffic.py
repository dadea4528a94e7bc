"""What `traffic` takes."""

from dataclasses import dataclass
from typing import Annotated

from gputop_llm.requests import values
from gputop_llm.requests.base import Flag
from gputop_llm.requests.common import LoadingOneModel


@dataclass
class TrafficRequest(LoadingOneModel):
    address: Annotated[str, Flag(values.text, "ADDRESS", "a running server", positional=True)]
