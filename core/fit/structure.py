"""What experts and recurrent layers cost beyond their bytes and FLOPs, and the times that include it."""

from typing import Annotated

from msgspec import Meta, Struct

from gputop_llm.core.fit.cards import Card
from gputop_llm.core.fit.estimate import CHUNK, Constants, Extras, fp32_rate, prefill_terms, weighted
from gputop_llm.core.roofline.work import Work
from gputop_llm.core.shape import ModelShape

_Amount = Annotated[float, Meta(ge=0, le=1e24)]


class Structure(Struct, frozen=True):
    layers: _Amount
    """A layer that is only a mixer or only an MLP counts as half."""
    expert_layers: _Amount = 0
    recurrent_layers: _Amount = 0
    expert_share: Annotated[float, Meta(ge=0, le=1)] = 1
    routed_parameters: _Amount = 0
    routed_bytes: _Amount = 0
    state_bytes: _Amount = 0

    @classmethod
    def of(cls, shape: ModelShape) -> "Structure":
        layers = shape.layers
        recurrent = sum(layer.state_bytes > 0 for layer in layers)
        halves = sum(not layer.attention and not layer.state_bytes for layer in layers)
        if halves and recurrent:
            halves = len(layers)  # Where a hybrid's MLPs are layers of their own, so are its mixers.
        return cls(
            len(layers) - halves / 2,
            sum(layer.routed.bytes > 0 for layer in layers),
            recurrent,
            shape.expert_share,
            sum(layer.routed.matrix_parameters for layer in layers),
            sum(layer.routed.bytes for layer in layers),
            shape.state_bytes,
        )

    @property
    def is_plain(self) -> bool:
        """Neither a mixture of experts nor a hybrid."""
        return not self.expert_layers and not self.recurrent_layers

    def expert_passes(self, tokens: int, chunk: int) -> float:
        """How often a prompt passes over all the stored experts: once a chunk, if that picks them all."""
        whole, rest = divmod(tokens, chunk)
        unpicked = 1 - self.expert_share
        return whole * (1 - unpicked**chunk) + 1 - unpicked**rest


class Prompt(Struct, frozen=True):
    """A prefill's work, and what decides how its kernels run."""

    work: Work
    tokens: int
    bits: float
    flash: bool = True
    chunk: int = CHUNK


def fixed_s(structure: Structure, constants: Constants) -> float:
    """The part of a decode step that no bandwidth shortens: starting and finishing its small kernels."""
    extras = constants.extras
    return 1e-6 * (
        constants.decode.layer_us * structure.layers
        + extras.router_us * structure.expert_layers
        + extras.recurrent_us * structure.recurrent_layers
    )


def _extra_terms(
    prompt: Prompt, structure: Structure, constants: Constants, card: Card, bandwidth: float
) -> Extras:
    passes = structure.expert_passes(prompt.tokens, prompt.chunk)
    one_token_each = Work(matrix_flops=2 * structure.routed_parameters * passes)
    padding = prefill_terms(one_token_each, 0, 0, prompt.bits, True, card, bandwidth)
    per_token = prompt.tokens / fp32_rate(card, bandwidth)
    return Extras(
        padding_tokens=weighted(constants.prefill_for(prompt.bits), padding),
        routing_flops=structure.expert_layers * per_token,
        scan_flops=structure.state_bytes * per_token,
    )


def prefill_s(
    prompt: Prompt, structure: Structure, constants: Constants, card: Card, bandwidth: float
) -> float:
    # The experts' kernels read them packed, so only the other weights are ever expanded.
    routed = structure.routed_bytes * structure.expert_passes(prompt.tokens, prompt.chunk)
    work = prompt.work + Work(-min(routed, prompt.work.weight_bytes))
    terms = prefill_terms(work, prompt.tokens, structure.layers, prompt.bits, prompt.flash, card, bandwidth)
    seconds = weighted(constants.prefill_for(prompt.bits), terms)
    if card.memory == "HBM" and not structure.expert_layers:
        # With much bandwidth and few ordinary cores, expanding the weights as in 2024 can be the faster way.
        seconds = min(seconds, weighted(constants.plain_prefill, terms))
    if structure.is_plain:
        return seconds
    return seconds + weighted(constants.extras, _extra_terms(prompt, structure, constants, card, bandwidth))
