"""Readers of single values. Each takes text as people type it, or the Python value itself."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

Number = TypeVar("Number", int, float)
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


class BadValue(ValueError):
    """Says what is wrong with a value. Whoever knows where it was given adds that."""


def within(kind: Callable[[str], Number], low: float, high: float) -> Callable[[object], Number]:
    def read(value: object) -> Number:
        try:
            number = kind(str(value))
        except ValueError:
            number = None
        if number is None or not low <= number <= high:
            noun = "a whole number" if kind is int else "a number"
            raise BadValue(f"'{value}' is not {noun} from {low:,} to {high:,}")
        return number

    return read


def _comma_text(value: object) -> str:
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    return ",".join(map(str, value)) if is_list else str(value)  # type: ignore[call-overload]


def listed(parse: Callable[[str], Number]) -> Callable[[object], list[Number]]:
    def read(value: object) -> list[Number]:
        typed = _comma_text(value)
        parts = [part.strip() for part in typed.strip(", ").split(",")]
        if any(len(part) > 1 and part.startswith("0") and part.isdigit() for part in parts):
            raise BadValue(f"commas part the numbers of '{typed}', so write 1024, not 1,024")
        return [parse(part) for part in parts]

    return read


def text(value: object) -> str:
    if not isinstance(value, str):
        raise BadValue(f"it must be text, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadValue("it is not valid UTF-8; convert it with iconv") from None
    return value


def file_name(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise BadValue(f"it must be a file's name, not {type(value).__name__}")
    if "\0" in os.fsdecode(value):
        raise BadValue("a file's name cannot hold a NUL")
    return os.fsdecode(value)


def names(value: object) -> list[str]:
    typed = text(_comma_text(value))
    items = [item.strip() for item in typed.split(",")]
    if not all(items):
        raise BadValue(f"'{typed}' has an empty entry")
    return items


def switch(value: object) -> bool:
    state = _SWITCH.get(str(value).lower())
    if state is None:
        raise BadValue(f"'{value}' is not one of: true, false")
    return state


def kv_name(value: object) -> str:
    return str(value).lower().replace("fp16", "f16").removesuffix("_0")


def seconds(value: object) -> float:
    figure = str(value).strip().lower()
    if figure.endswith("ms"):
        return within(float, 0.001, 10**9)(figure.removesuffix("ms")) / 1000
    return within(float, 0.000001, 10**6)(figure.removesuffix("s"))


def tokens(value: object) -> int:
    """A count such as 8192 or 32k."""
    figure = str(value).lower()
    if figure.endswith("k"):
        return 1024 * within(int, 1, 2**14)(figure.removesuffix("k"))
    return within(int, 1, 2**24)(value)


def model_name(value: object) -> str:
    """An address is checked at once, before it can be shown or recorded with a password in it."""
    from gputop_llm.core.address import parse_address
    from gputop_llm.models.spec import names_a_server

    name = text(file_name(value))
    if names_a_server(name):
        parse_address(name)
    return name


def gpu_split(value: object) -> tuple[float, ...] | None:
    if value == "auto":
        return None
    sizes = tuple(map(within(float, 0, 100_000), _comma_text(value).split(",")))
    if math.isclose(sum(sizes), 0):
        raise BadValue("it gives no GPU any memory")
    return sizes


def read_price(value: object) -> tuple[str, float]:
    """A card's name, empty for every card, and dollars: from `700`, `3090=700` or a pair."""
    typed = "=".join(map(str, value)) if isinstance(value, tuple) else str(value)
    name, _, figure = typed.rpartition("=")
    return name, within(float, 0, 10**7)(figure.strip().removeprefix("$"))


def one_of(choices: Sequence[str], value: object) -> object:
    if value not in choices:
        raise BadValue(f"'{value}' is not one of: {', '.join(choices)}")
    return value
