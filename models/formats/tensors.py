"""Sorting a file's tensors into a model's shape, whatever the format."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gputop_llm.core.shape import Attention, Layer, ModelShape, Weights
from gputop_llm.models.families.description import MAX_LAYERS, Role, positive
from gputop_llm.models.families.family import windowed

__all__ = ["MAX_LAYERS", "Role", "Sorted", "assemble", "is_multiplied", "positive", "windowed"]

_ELEMENTWISE = re.compile(r"norm|^ssm_conv1d|^shortconv\.conv$|^ssm_[ad]$|_lerp|^time_mix_first$")


class Sorted(NamedTuple):
    role: Role
    weights: Weights
    layer: int = 0


def assemble(
    architecture: str,
    tensors: Iterable[Sorted],
    layer_count: int,
    attention: Callable[[int], Attention | None],
    expert_share: float,
    trained_context: int | None,
    width: int,
    heads: int,
) -> ModelShape:
    sums: defaultdict[tuple[Role, int], Weights] = defaultdict(Weights)
    for role, weights, layer in tensors:
        # Layers past the count predict extra tokens for speculation; an ordinary step skips them.
        sums[(role, layer) if layer < layer_count else ("lookup", 0)] += weights
    head, lookup = sums["head", 0], sums["lookup", 0]
    if head.bytes:
        lookup += sums["embedding", 0]
    else:
        head = sums["embedding", 0]
    layers = tuple(Layer(sums["dense", i], sums["routed", i], attention(i)) for i in range(layer_count))
    return ModelShape(
        architecture, layers, head + sums["norm", 0], lookup, expert_share, trained_context, width, heads
    )


def is_multiplied(kind: str) -> bool:
    """False for the tensors that may have two dimensions, but are applied element by element."""
    return not _ELEMENTWISE.search(kind)
