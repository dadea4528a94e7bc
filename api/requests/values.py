"""Readers of single values. Each takes text as people type it, or the Python value itself."""

import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import TypeVar

from gputop_llm.core.errors import InputNote
from gputop_llm.core.typed_numbers import both_readings, may_be_thousands, plain_digits, without_currency

Number = TypeVar("Number", int, float)
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)

_OTHER_SPELLINGS = {
    "exllama": "exllamav2", "exllama2": "exllamav2", "exl2": "exllamav2", "llamacpppython": "llamacpp",
    "llamacppserver": "llamaserver",
}  # fmt: skip


class BadValue(ValueError):
    """Says what is wrong with a value. Whoever knows where it was given adds that."""


def _ambiguous(figure: str) -> BadValue:
    return BadValue(f"'{figure}' is ambiguous. {both_readings(figure).rstrip('.')}")


def within(kind: Callable[[str], Number], low: float, high: float) -> Callable[[object], Number]:
    def read(value: object) -> Number:
        if kind is float and may_be_thousands(str(value), ","):
            raise _ambiguous(str(value))
        try:
            number = kind(plain_digits(str(value)))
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


def _note_thousands(typed: str, parts: list[str], parse: Callable[[str], Number]) -> None:
    """Say so where two entries of a list may be one number with a comma in it, as in 8,192."""
    for left, right in pairwise(parts):
        if f"{left},{right}" not in typed or not may_be_thousands(f"{left},{right}", ","):
            continue
        joined = int(left + right)
        if len(left) > 1 and joined % 1024 and joined % 500:
            continue  # 128,512 is a usual list, and no usual number.
        try:
            parse(str(joined))
        except BadValue:
            continue
        note = f"'{typed}' was read as a list: {', '.join(parts[:-1])} and {parts[-1]}."
        warnings.warn(f"{note} For the one number, write {joined}.", InputNote, stacklevel=2)


def listed(parse: Callable[[str], Number]) -> Callable[[object], list[Number]]:
    def read(value: object) -> list[Number]:
        typed = _comma_text(value)
        parts = [part.strip() for part in typed.strip(", ").split(",")]
        if any(len(part) > 1 and part.startswith("0") and part.isdigit() for part in parts):
            raise BadValue(f"commas part the numbers of '{typed}', so write 1024, not 1,024")
        numbers = [parse(part) for part in parts]
        if isinstance(value, str):
            _note_thousands(typed, parts, parse)
        return numbers

    return read


def token_count(low: int, high: int) -> Callable[[object], int]:
    """Reads a count such as 8192, 8,192 or 8k, where k is 1024."""

    def read(value: object) -> int:
        in_k = re.fullmatch(r"(\d{1,9}(?:\.\d{1,2})?) ?k", str(value).strip().lower())
        try:
            return within(int, low, high)(round(float(in_k[1]) * 1024) if in_k else value)
        except BadValue:
            raise BadValue(f"'{value}' is not a whole number from {low:,} to {high:,}") from None

    return read


def large_figure(low: float, high: float) -> Callable[[object], float]:
    """Reads a figure that is often in the thousands, and says how it took one such as 1.008."""

    def read(value: object) -> float:
        number = within(float, low, high)(plain_digits(str(value)))
        if isinstance(value, str) and number < 10 and may_be_thousands(value):
            note = f"'{value}' was read as {number:g}, not as thousands. {both_readings(value)}"
            warnings.warn(note, InputNote, stacklevel=2)
        return number

    return read


def gpu_layers(value: object) -> int | None:
    """None for all of them, which llama.cpp's users write as -1."""
    return None if str(value).strip().lower() in ("-1", "all") else within(int, 0, 9999)(value)


def cpu_moe(value: object) -> int:
    return 9999 if str(value).strip().lower() == "all" else within(int, 0, 9999)(value)


def flash_attn(value: object) -> str:
    """Also takes llama-bench's 0 and 1, and Python's False and True."""
    state = _SWITCH.get(str(value).strip().lower())
    return str(value) if state is None else "on" if state else "off"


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


tokens = token_count(1, 2**24)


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


def _name_and_figure(value: object) -> tuple[str, str]:
    typed = "=".join(map(str, value)) if isinstance(value, tuple) else str(value)
    name, _, figure = typed.rpartition("=")
    return name, without_currency(figure)


def read_price(value: object) -> tuple[str, float]:
    """A card's name, empty for every card, and dollars: from `700`, `3090=700` or a pair."""
    name, figure = _name_and_figure(value)
    return name, within(float, 0, 10**7)(figure)


def purchase_price(value: object) -> tuple[str, float]:
    """As `read_price`, for a sum that may be in the thousands."""
    name, figure = _name_and_figure(value)
    was_typed = isinstance(value[-1] if isinstance(value, tuple) and value else value, str)
    if was_typed and may_be_thousands(figure):
        raise _ambiguous(figure)
    return read_price((name, plain_digits(figure)))


def _spelling_key(name: object) -> str:
    key = re.sub(r"[\W_]", "", str(name).lower())
    return _OTHER_SPELLINGS.get(key, key)


def one_of(choices: Sequence[str], value: object) -> object:
    """The choice that the value spells, whatever its case and punctuation: `Llama.cpp` is `llamacpp`."""
    for choice in choices:
        if _spelling_key(choice) == _spelling_key(value):
            return choice
    raise BadValue(f"'{value}' is not one of: {', '.join(choices)}")
