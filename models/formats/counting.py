"""From a description to a shape, by its family's rules. Every format is counted here."""

from collections import defaultdict

from msgspec.structs import replace

from gputop_llm.core.shape import Attention, ModelShape, Uncovered, Weights
from gputop_llm.models.families.coverage import uncovered
from gputop_llm.models.families.description import Description, Tensor
from gputop_llm.models.families.family import HEADS, KV_HEADS, STATE_ELEMENT_BYTES, Family
from gputop_llm.models.formats.quantized_sizes import VALUE_KINDS, Matrix, Resize, Traits
from gputop_llm.models.formats.tensors import Sorted, assemble

_FEED_FORWARD_KINDS = ("ffn_", "post_ffw", "exp_probs_b", "channel_mix")


def _expert_share(model: Description) -> float:
    """Experts used over experts stored. Where layers differ, each weighs by its experts' bytes."""
    routed = [
        (tensor.layer or 0, tensor.weights.bytes) for tensor in model.tensors if tensor.role == "routed"
    ]
    read = stored = 0.0
    for layer, size in routed:
        if layer >= model.layers:
            continue
        experts, used = model.count("expert_count", layer), model.count("expert_used_count", layer)
        if not experts or not used:
            model.gaps.append(Uncovered("experts whose number in use is not stated", "weights"))
            return 1.0
        read, stored = read + size * min(1.0, used / experts), stored + size
    if not routed and model.count("expert_count") > 1:
        model.gaps.append(Uncovered("experts whose tensors are not recognized", "weights"))
    return round(read / stored, 12) if stored else 1.0


def _attentions(model: Description, family: Family) -> list[Attention | None]:
    layers = range(model.layers)
    attending = [family.attends(model, layer) for layer in layers]
    if not any(attending) and not any(family.is_recurrent(model, layer) for layer in layers):
        # No tensor has a name that we know, so the settings are all there is to go by.
        attending = [True for _ in layers]
    return [family.attention(model, layer) if attending[layer] else None for layer in layers]


def _state_bytes(model: Description, family: Family, layer: int) -> int:
    if not family.is_recurrent(model, layer):
        return 0
    elements = family.state_elements(model, layer)
    if not elements:
        model.gaps.append(Uncovered("the state of its recurrent layers", "cache"))
    return STATE_ELEMENT_BYTES * elements


def _resized(model: Description, resize: Resize) -> list[Tensor]:
    """The tensors with the sizes that they would have in another format."""
    heads, experts = model.count(HEADS), model.count("expert_count")
    tied = all(tensor.role != "head" for tensor in model.tensors)
    traits = Traits(model.layers, heads // (model.count(KV_HEADS) or heads or 1), experts, tied)

    def ranks(kinds: tuple[str, ...]) -> dict[int | None, int]:
        layers = sorted({tensor.layer or 0 for tensor in model.tensors if tensor.kind in kinds})
        return {layer: rank for rank, layer in enumerate(layers)}

    # llama-quantize picks the finer types by a matrix's rank among its kind, which a hybrid has fewer of.
    value_ranks, down_ranks = ranks(VALUE_KINDS), {} if experts > 1 else ranks(("ffn_down",))

    def size(tensor: Tensor) -> int:
        if not tensor.weights.matrix_parameters:
            return 4 * tensor.weights.parameters
        kind = "output" if tied and tensor.role == "embedding" else tensor.kind
        # Any model that was packed has rows that divide.
        matrix = Matrix(kind, tensor.layer or 0, tensor.weights.parameters, tensor.inputs or 256)
        if kind in VALUE_KINDS:
            ranked = matrix._replace(layer=value_ranks[matrix.layer])
            return resize(ranked, traits._replace(layers=len(value_ranks)))
        if kind == "ffn_down":
            matrix = matrix._replace(layer=down_ranks.get(matrix.layer, matrix.layer))
        return resize(matrix, traits)

    return [tensor._replace(weights=replace(tensor.weights, bytes=size(tensor))) for tensor in model.tensors]


def _feed_forward(tensors: list[Tensor]) -> dict[int | None, Weights]:
    """By layer: the feed-forward block, with its router and shared experts but not the routed ones."""
    sums: dict[int | None, Weights] = defaultdict(Weights)
    for tensor in tensors:
        if tensor.role == "dense" and tensor.kind.startswith(_FEED_FORWARD_KINDS):
            sums[tensor.layer] += tensor.weights
    return sums


def count_shape(architecture: str, model: Description, family: Family, resize: Resize | None) -> ModelShape:
    tensors = _resized(model, resize) if resize else model.tensors
    shape = assemble(
        architecture,
        (Sorted(tensor.role, tensor.weights, tensor.layer or 0) for tensor in tensors),
        model.layers,
        _attentions(model, family).__getitem__,
        _expert_share(model),
        model.count("context_length") or None,
        model.count("embedding_length"),
        max(model.count(HEADS, layer) for layer in range(model.layers)),
    )
    feed_forward = _feed_forward(tensors)
    layers = tuple(
        replace(layer, state_bytes=_state_bytes(model, family, index), feed_forward=feed_forward[index])
        for index, layer in enumerate(shape.layers)
    )
    return replace(shape, layers=layers, uncovered=uncovered(model, family))
