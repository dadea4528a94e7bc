"""Counting the bytes and FLOPs of a prefill or a decode. docs/method.md derives the formulas."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import astuple

from gputop_llm.core.shape import ModelShape, Weights, total

PAGE = 256
"""The engines allocate a cache in whole pages of this many tokens."""


def whole_pages(tokens: int) -> int:
    return -(-tokens // PAGE) * PAGE


class Work(Struct, frozen=True):
    weight_bytes: float = 0
    kv_bytes: float = 0
    """The cache read, and any recurrent state read and written."""
    matrix_flops: float = 0
    attention_flops: float = 0

    @property
    def bytes(self) -> float:
        return self.weight_bytes + self.kv_bytes

    @property
    def flops(self) -> float:
        return self.matrix_flops + self.attention_flops

    def times(self, factor: float) -> "Work":
        return Work(*(factor * amount for amount in astuple(self)))

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.weight_bytes + other.weight_bytes,
            self.kv_bytes + other.kv_bytes,
            self.matrix_flops + other.matrix_flops,
            self.attention_flops + other.attention_flops,
        )


def _mean_span(start: float, end: float, window: int | None) -> float:
    """The mean of min(context, window) while the context grows from start to end."""
    if window is None or end <= window:
        return (start + end) / 2
    if start >= window:
        return window
    growing = (window - start) / (end - start)
    return growing * (start + window) / 2 + (1 - growing) * window


class Part:
    """Some layers of a model, summed once so that counting costs the same for any depth."""

    def __init__(
        self,
        shape: ModelShape,
        layers: Iterable[int] | None = None,
        head: bool = True,
        kv_element_bytes: float = 2,
        without_experts: Iterable[int] = (),
        only_experts: Iterable[int] = (),
    ) -> None:
        """The last two are a Placement's: layers whose routed experts are elsewhere, and the reverse."""
        layers = None if layers is None else tuple(layers)
        chosen = shape.layers if layers is None else [shape.layers[index] for index in layers]
        self._dense = total(layer.dense for layer in chosen)
        routed = {*(range(len(shape.layers)) if layers is None else layers), *only_experts}
        self._routed = total(shape.layers[index].routed for index in routed - set(without_experts))
        self._head = shape.head if head else Weights()
        self._expert_share = shape.expert_share
        self._attention = Counter(layer.attention for layer in chosen if layer.attention)
        self._kv_element_bytes = kv_element_bytes
        self.state_bytes = sum(layer.state_bytes for layer in chosen)

    @property
    def stored_bytes(self) -> int:
        return self._dense.bytes + self._routed.bytes + self._head.bytes

    @property
    def kv_elements_per_token(self) -> int:
        return self.cached_elements(1)

    def cached_elements(self, tokens: int, chunk: int | None = None) -> int:
        """The elements of one stream's cache for `tokens` tokens.

        Give `chunk` for an engine that keeps, of a windowed layer, only the window and one such chunk.
        """
        elements = 0
        for kind, count in self._attention.items():
            kept = tokens
            if kind.window and chunk and not kind.keeps_all:
                kept = min(tokens, whole_pages(kind.window + chunk))
            elements += count * kind.kv_elements * kept if kind.stores else 0
        return elements

    def decode(self, context: float, steps: int = 1, batch: int = 1, positions: float = 1) -> Work:
        """`steps` steps of `batch` streams, the first of which attends to `context` tokens.

        In a step each stream computes `positions` tokens: more than one when it verifies a draft.
        """
        end = context + steps - 1
        passes = steps * batch
        return Work(
            steps * (self._layer_bytes(batch * positions) + self._head.bytes),
            passes * self._kv_bytes(context, end),
            passes * positions * (self._layer_flops() + 2 * self._head.matrix_parameters),
            passes * positions * self._attention_flops(context, end),
        )

    def prefill(
        self, tokens: int, cached: int = 0, chunk: int = 512, logits: bool = True, batch: int = 1
    ) -> Work:
        """Per stream, `tokens` new tokens after `cached` ones. A chunk reads the layers and caches once."""
        weight_bytes = kv_bytes = 0.0
        each = max(1, chunk // batch)
        for start in range(0, tokens, each):
            size = min(each, tokens - start)
            weight_bytes += self._layer_bytes(batch * size)
            kv_bytes += self._kv_bytes(cached + start + size, cached + start + size)
        head = self._head if logits and tokens else Weights()
        return Work(
            weight_bytes + head.bytes,
            batch * kv_bytes,
            batch * (tokens * self._layer_flops() + 2 * head.matrix_parameters),
            batch * tokens * self._attention_flops(cached, cached + tokens),
        )

    def _layer_bytes(self, tokens: float) -> float:
        # With uniform routing, this is the chance that at least one token picks a given expert.
        picked: float = 1 - (1 - self._expert_share) ** tokens
        return self._dense.bytes + self._routed.bytes * picked

    def _layer_flops(self) -> float:
        return 2 * (self._dense.matrix_parameters + self._routed.matrix_parameters * self._expert_share)

    def _kv_bytes(self, start: float, end: float) -> float:
        elements = sum(
            count * kind.kv_elements * _mean_span(start, end, kind.window)
            for kind, count in self._attention.items()
        )
        return self._kv_element_bytes * elements + 2 * self.state_bytes

    def _attention_flops(self, start: float, end: float) -> float:
        return sum(
            count * kind.flops * _mean_span(start, end, kind.window)
            for kind, count in self._attention.items()
        )
