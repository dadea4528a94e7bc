"""How long a driver that hangs as it starts is waited for: once, by this process and its workers together."""

import os
import time

START_TIMEOUT_S = 8.0
_SECOND_CHANCE_S = 0.25
_asked_t: dict[str, float] = {}
"""By vendor, since when a driver owes its first answer."""


def _variable(vendor: str) -> str:
    """A variable, so that workers inherit it."""
    return f"GPUTOP_LLM_GAVE_UP_ON_{vendor.upper()}"


def begin_wait(vendor: str, patience_s: float) -> float:
    """Note that the driver is being asked, and give the seconds that are still worth waiting."""
    waited_s = time.monotonic() - _asked_t.setdefault(vendor, time.monotonic())
    left_s = 0 if _variable(vendor) in os.environ else START_TIMEOUT_S - waited_s
    return min(patience_s, max(left_s, _SECOND_CHANCE_S))


def end_wait(vendor: str) -> None:
    """Note that a wait ended without an answer."""
    if vendor in hanging_drivers():
        os.environ[_variable(vendor)] = "1"


def note_answer(vendor: str) -> None:
    _asked_t.pop(vendor, None)
    os.environ.pop(_variable(vendor), None)


def hanging_drivers() -> list[str]:
    """The vendors whose drivers have had their time, and have still not answered."""
    now = time.monotonic()
    return [vendor for vendor, asked_t in list(_asked_t.items()) if now - asked_t >= START_TIMEOUT_S]
