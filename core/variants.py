"""The loading settings that a bench varies."""

from itertools import product

from msgspec.structs import replace

from gputop_llm.core.commands import Load

VARIED = ("threads", "prefill_threads", "chunk", "flash_attn", "gpu_layers", "cpu_moe", "kv", "gpu_split")
TENSOR_PARALLEL = "tensor-parallel"
"""In a variant a split is text: this, `auto`, or sizes such as `12,12`."""
Value = str | int | None
Variant = tuple[tuple[str, Value], ...]
"""Fields of a Load, each with its value."""


def combinations(lists: dict[str, list[Value]]) -> tuple[Variant, ...]:
    """Every combination, once; none if there is no list."""
    choices = [[(name, value) for value in dict.fromkeys(values)] for name, values in lists.items()]
    return tuple(product(*choices)) if choices else ()


def varied(load: Load, variant: Variant) -> Load:
    fields: dict[str, object] = dict(variant)
    if "gpu_split" in fields:
        split = str(fields["gpu_split"])
        sizes = None if split in ("auto", TENSOR_PARALLEL) else tuple(map(float, split.split(",")))
        fields |= {"gpu_split": sizes, "tensor_parallel": load.tensor_parallel or split == TENSOR_PARALLEL}
    return replace(load, **fields)


def _as_flag(name: str, value: Value) -> str:
    if value == TENSOR_PARALLEL:
        return "--tensor-parallel"
    return f"--{name.replace('_', '-')} {'all' if value is None else value}"


def as_flags(variant: Variant) -> str:
    return " ".join(_as_flag(name, value) for name, value in variant)
