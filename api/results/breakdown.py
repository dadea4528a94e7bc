"""Where a decode step's time goes."""

from gputop_llm.results.base import Record


class BreakdownPart(Record):
    name: str
    seconds_per_token: float
    bytes_per_token: int | None
    share: float
    bytes_s: float | None
    roof: str | None
    roof_fraction: float | None


class Breakdown(Record):
    parts: list[BreakdownPart]
    context: float | None
    plain_seconds_per_token: float | None
    timed_seconds_per_token: float | None
    scaled: bool | None
    rough: bool | None
    furthest: str | None
    conclusion: str | None
    missing: str | None
