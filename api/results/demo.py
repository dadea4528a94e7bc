"""What `demo` returns."""

from gputop_llm.results.base import Record
from gputop_llm.results.run import RaceResult


class Caption(Record):
    title: str
    sentences: list[str]


class DemoResult(RaceResult):
    captions: list[Caption]
    demo_model: str
    download_bytes: int | None
    scored_beforehand: bool
    first_token_s: float | None
