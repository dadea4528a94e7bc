"""A model as the counting rules see it, whatever it was read from. Names and keys are those of GGUF."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from gputop_llm.core.shape import Uncovered, Weights

MAX_LAYERS = 4096
Role = Literal["dense", "routed", "embedding", "head", "norm", "lookup"]
Settings = dict[str, object]
"""GGUF's keys without the architecture. A tuple has a value for each layer; None is a value withheld."""


def positive(value: object) -> int | None:
    """A count from a header, or None for anything that cannot be one."""
    return value if type(value) is int and 0 < value < 2**40 else None


class Tensor(NamedTuple):
    kind: str
    """Its name in a GGUF without layer and suffix, such as `attn_k`; its own name if it has none there."""
    role: Role
    weights: Weights
    layer: int | None = None
    inputs: int = 0
    outputs: int = 0
    """Like `inputs`, a matrix's size; zero where packing hides it."""


class Description:
    def __init__(
        self, settings: Settings, layers: int, tensors: list[Tensor], gaps: Iterable[Uncovered] = ()
    ) -> None:
        self.settings, self.layers, self.tensors = settings, layers, tensors
        self.gaps = list(gaps)
        """What the reader or a rule could not account for."""
        self._matrices: defaultdict[int | None, dict[str, Tensor]] = defaultdict(dict)
        self._kinds: defaultdict[int | None, set[str]] = defaultdict(set)
        for tensor in tensors:
            self._kinds[tensor.layer].add(tensor.kind)
            if tensor.weights.matrix_parameters:
                self._matrices[tensor.layer][tensor.kind] = tensor

    def value(self, key: str, layer: int = 0) -> object:
        value = self.settings.get(key)
        if isinstance(value, tuple):
            return value[layer] if layer < len(value) else None
        return value

    def count(self, key: str, layer: int = 0) -> int:
        """Zero for a setting that is missing or is no count."""
        return positive(self.value(key, layer)) or 0

    def withholds(self, key: str) -> bool:
        """Whether the key is there without its value, as Ollama gives an array in a brief reply."""
        return key in self.settings and self.settings[key] in (None, ())

    def kinds(self, layer: int) -> set[str]:
        return self._kinds[layer]

    def inputs(self, kind: str, layer: int) -> int:
        matrix = self._matrices[layer].get(kind)
        return matrix.inputs if matrix else 0

    def outputs(self, kind: str, layer: int) -> int:
        matrix = self._matrices[layer].get(kind)
        return matrix.outputs if matrix else 0


class Config:
    """A folder's config.json, in which one thing goes by many names."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self.values = values

    def count(self, *keys: str) -> int:
        """The first of these keys that holds a count, or else zero."""
        return next(filter(None, (positive(self.values.get(key)) for key in keys)), 0)

    def items(self, *keys: str) -> list[object]:
        values = (self.values.get(key) for key in keys)
        return next((value for value in values if isinstance(value, list)), [])

    @property
    def width(self) -> int:
        return self.count("hidden_size", "n_embd", "d_model", "n_embed")

    @property
    def layers(self) -> int:
        """Zero if it is not stated, or is more than any model has."""
        stated = self.count("num_hidden_layers", "n_layer", "n_layers", "num_layers")
        layers = stated or len(self.items("layer_types", "layers_block_type"))
        pattern = self.values.get("hybrid_override_pattern")
        layers = layers or (len(pattern) if isinstance(pattern, str) else 0)
        return layers if layers <= MAX_LAYERS else 0

    def section(self, key: str) -> "Config":
        value = self.values.get(key)
        return Config(value if isinstance(value, dict) else {})

    def of_layer(self, layer: int) -> "Config":
        """With that layer's own values, which transformers 5 lists under its zero-padded number."""
        own = self.section("per_layer_config")
        spellings = (own.section(str(layer).zfill(digits)).values for digits in range(1, 5))
        return Config({**self.values, **next(filter(None, spellings), {})})
