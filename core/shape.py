"""What a model's tensors amount to, layer by layer."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct


class Attention(Struct, frozen=True):
    """The cost of one layer's attention, per token of context."""

    kv_elements: int
    flops: int
    window: int | None = None
    stores: bool = True
    """False for a layer that reads an earlier layer's cache, and has none of its own."""
    keeps_all: bool = False
    """True for a window that limits what is read, while llama.cpp still stores the whole context."""

    @classmethod
    def grouped(cls, heads: int, kv_heads: int, key: int, value: int, window: int | None) -> "Attention":
        # Sharing KV heads saves bytes, not FLOPs.
        return cls(kv_heads * (key + value), 2 * heads * (key + value), window)

    @classmethod
    def latent(cls, heads: int, rank: int, rope: int) -> "Attention":
        return cls(rank + rope, 2 * heads * (2 * rank + rope))


class Weights(Struct, frozen=True):
    bytes: int = 0
    parameters: int = 0
    matrix_parameters: int = 0
    """The parameters that cost two FLOPs a token: norms and biases are left out."""

    def __add__(self, other: "Weights") -> "Weights":
        return Weights(
            self.bytes + other.bytes,
            self.parameters + other.parameters,
            self.matrix_parameters + other.matrix_parameters,
        )

    def __sub__(self, other: "Weights") -> "Weights":
        return Weights(
            self.bytes - other.bytes,
            self.parameters - other.parameters,
            self.matrix_parameters - other.matrix_parameters,
        )


def total(parts: Iterable[Weights]) -> Weights:
    return sum(parts, Weights())


class Layer(Struct, frozen=True):
    dense: Weights
    routed: Weights = Weights()
    """All routed experts together; shared experts and the router are dense."""
    attention: Attention | None = None
    state_bytes: int = 0
    """What a recurrent layer keeps for each stream, whatever the context. A step reads and writes it."""
    feed_forward: Weights = Weights()
    """The part of `dense` that is not attention or a recurrence."""


class Uncovered(Struct, frozen=True):
    """Something in a model's header that no counting rule covers."""

    what: str
    """A noun phrase, such as `the tensor attn_mix`."""
    affects: Literal["cache", "weights", "both"] = "both"


class ModelShape(Struct, frozen=True):
    architecture: str
    layers: tuple[Layer, ...]
    head: Weights
    """The final norm and the output matrix, which is the embedding table when the two are tied."""
    lookup: Weights = Weights()
    """Tables of which a token reads one row, and anything else that a step does not read."""
    expert_share: float = 1.0
    """Experts used per token over experts stored."""
    trained_context: int | None = None
    width: int = 0
    heads: int = 0
    """Like `width`, only for sizing buffers; zero if the header does not say."""
    uncovered: tuple[Uncovered, ...] = ()

    @property
    def multiplied(self) -> Weights:
        """Every weight that some step reads whole."""
        return total(layer.dense + layer.routed for layer in self.layers) + self.head

    @property
    def parameters(self) -> int:
        return self.multiplied.parameters + self.lookup.parameters

    @property
    def bits_per_weight(self) -> float | None:
        weights = self.multiplied
        return 8 * weights.bytes / weights.parameters if weights.parameters else None

    @property
    def active_parameters(self) -> int:
        """The parameters that one token uses: its share of the experts, and no lookup table."""
        routed = sum(layer.routed.parameters for layer in self.layers)
        return round(self.multiplied.parameters - routed * (1 - self.expert_share))

    @property
    def kv_elements_per_token(self) -> int:
        """The elements that one more token adds to the cache."""
        attentions = (layer.attention for layer in self.layers)
        return sum(attention.kv_elements for attention in attentions if attention and attention.stores)

    @property
    def state_bytes(self) -> int:
        return sum(layer.state_bytes for layer in self.layers)

    def is_unsure_of(self, figure: Literal["cache", "weights"]) -> bool:
        return any(gap.affects in (figure, "both") for gap in self.uncovered)
