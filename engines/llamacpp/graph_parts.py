"""Which part of a step each node of llama.cpp's graph belongs to, from the nodes' names.

Names are a convention that not every architecture follows, and most nodes have none. So only boundaries are
looked for, and a layer that lacks one is merged.
"""

import re
from itertools import groupby
from typing import NamedTuple

from gputop_llm.core.shape import Layer, ModelShape
from gputop_llm.core.step_times import Merged, PartName

_LAYER_NUMBER = re.compile(r"\S+-(\d+)(?: |$)")


class Node(NamedTuple):
    name: str
    operation: str


def _layer_numbers(nodes: list[Node]) -> list[int]:
    """For each node up to the last of a layer. One without a number goes with those before it."""
    numbers, layer, end = [], -1, 0
    for position, node in enumerate(nodes):
        if match := _LAYER_NUMBER.match(node.name):
            layer, end = max(layer, int(match[1])), position + 1
        numbers.append(layer)
    return numbers[:end]


def _feed_forward_start(nodes: list[Node], layer: Layer | None) -> int | None:
    if layer and not layer.feed_forward.bytes and not layer.routed.bytes:
        return len(nodes)
    for position, node in enumerate(nodes):
        if node.name.startswith("ffn_"):
            # `ffn_inp` is the sum that ends the attention block.
            start = position + node.name.startswith("ffn_inp")
            # Where the two blocks run side by side, their nodes are mixed.
            return None if any(later.name.startswith("kqv_out") for later in nodes[start:]) else start
    return None


def _cache_span(mixer: list[Node]) -> range | None:
    """From the last write to the cache, or from the queries in a layer that reads another's cache."""
    end = max((n for n, node in enumerate(mixer) if node.name.startswith("kqv_out")), default=0)
    before = list(enumerate(mixer[:end]))
    writes = [n for n, node in before if node.operation == "SET_ROWS" and node.name.startswith("cache_")]
    starts = writes or [n for n, node in before if node.name.startswith("Qcur")]
    return range(starts[-1] + 1, end + 1) if starts else None


def _layer_parts(nodes: list[Node], layer: Layer | None) -> list[PartName]:
    start = _feed_forward_start(nodes, layer)
    if start is None:
        return ["layers"] * len(nodes)
    cache = None if layer and layer.state_bytes else _cache_span(nodes[:start])
    parts: list[PartName] = []
    for position in range(len(nodes)):
        if position >= start:
            parts.append("feed_forward")
        elif cache is None:
            parts.append("layers")
        else:
            parts.append("cache" if position in cache else "attention")
    return parts


def node_parts(nodes: list[Node], shape: ModelShape | None) -> tuple[list[PartName], Merged] | None:
    """None if the names do not even show where the layers end."""
    numbers = _layer_numbers(nodes)
    if not numbers or len(numbers) == len(nodes):
        return None
    head: list[PartName] = ["head"] * (len(nodes) - len(numbers))
    if shape and {*numbers, -1} != {*range(len(shape.layers)), -1}:
        every_layer: list[PartName] = ["layers"] * len(numbers)
        return every_layer + head, Merged(whole=tuple(range(len(shape.layers))))
    parts: list[PartName] = []
    mixers, whole = [], []
    for number, group in groupby(zip(numbers, nodes, strict=False), key=lambda pair: pair[0]):
        members = [node for _, node in group]
        if number < 0:
            parts += ["host"] * len(members)  # Looking up the token's embedding.
            continue
        found = _layer_parts(members, shape.layers[number] if shape else None)
        if set(found) == {"layers"}:
            whole.append(number)
        elif "layers" in found:
            mixers.append(number)
        parts += found
    return parts + head, Merged(tuple(mixers), tuple(whole))
