"""Reading the values that choose GPUs."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gputop_llm.core.errors import BadInput
from gputop_llm.requests.values import BadValue, within

if TYPE_CHECKING:
    from gputop_llm.core.readings import Gpu

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])(ib|b)?|b)", re.IGNORECASE | re.ASCII)
gpu_count = within(int, 1, 1024)


def gpu_numbers(value: object) -> tuple[int, ...]:
    """Read `0,2`, one number, or a list of numbers."""
    items = value if isinstance(value, list | tuple | set | range) else str(value).split(",")
    words = [str(item).strip() for item in items]
    if not words or not all(re.fullmatch("[0-9]{1,4}", word) for word in words):
        raise BadValue(f"'{value}' is not a list of GPU numbers, such as 0,2")
    return tuple(sorted(set(map(int, words))))


def check_present(indices: Iterable[int], gpus: Iterable["Gpu"]) -> None:
    """Refuse a number that no GPU has. With no GPU at all, the report says why instead."""
    present = sorted({gpu.index for gpu in gpus})
    absent = [index for index in indices if index not in present]
    if absent and present:
        raise BadInput(f"--only: there is no GPU {absent[0]}. Choose from {', '.join(map(str, present))}.")


def memory_size(value: object) -> int:
    """Read an int as bytes, or text such as `20GiB`, `20G` (the same) or `20GB` (decimal)."""
    if isinstance(value, int) and not isinstance(value, bool) and value >= 0:
        return value
    match = _SIZE.fullmatch(str(value).strip())
    if not match:
        raise BadValue(f"'{value}' is not a size with a unit, such as 20GiB or 500MiB")
    number, prefix, suffix = (part.lower() for part in match.groups(""))
    power = "kmgt".index(prefix) + 1 if prefix else 0
    unit_bytes: int = (1000 if suffix == "b" else 1024) ** power
    return round(float(number) * unit_bytes)
