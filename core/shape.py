"""What a model's tensors amount to, layer by layer."""

from collections.abc import Iterable

from msgspec import Struct


class Attention(Struct, frozen=True):
    """The cost of one layer's attention, per token of context."""

    kv_elements: int
    flops: int
    window: int | None = None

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


def total(parts: Iterable[Weights]) -> Weights:
    return sum(parts, Weights())


class Layer(Struct, frozen=True):
    dense: Weights
    routed: Weights = Weights()
    """All routed experts together; shared experts and the router are dense."""
    attention: Attention | None = None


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
    def kv_elements_per_token(self) -> int:
        return sum(layer.attention.kv_elements for layer in self.layers if layer.attention)
