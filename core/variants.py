"""The loading settings that a bench varies."""

from itertools import product

from msgspec.structs import replace

from gputop_llm.core.commands import Load

VARIED = ("threads", "prefill_threads", "chunk", "flash_attn", "gpu_layers", "cpu_moe", "kv")
Value = str | int | None
Variant = tuple[tuple[str, Value], ...]
"""Fields of a Load, each with its value."""


def combinations(lists: dict[str, list[Value]]) -> tuple[Variant, ...]:
    """Every combination, once; none if there is no list."""
    choices = [[(name, value) for value in dict.fromkeys(values)] for name, values in lists.items()]
    return tuple(product(*choices)) if choices else ()


def varied(load: Load, variant: Variant) -> Load:
    return replace(load, **dict(variant))


def as_flags(variant: Variant) -> str:
    return " ".join(
        f"--{name.replace('_', '-')} {'all' if value is None else value}" for name, value in variant
    )
