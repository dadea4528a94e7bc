"""The estimator: from counted work to time. Predictions and the verdict's advice both come from here.

A time is a sum of terms, each some of the work over one rate of the card, times a constant of the engine.
docs/fit.md explains them, and benchmarks/fit_constants.py fits the constants.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gputop_llm.core.fit.cards import Card
from gputop_llm.core.roofline.verdict import Demand
from gputop_llm.core.roofline.work import Work

CHUNK = 512
# For a card whose data sheet is incomplete: what is usual, in FLOP per byte and as multiples of FP32.
_USUAL_FP32_PER_BYTE, _USUAL_FP16_PER_FP32 = 50, 4


class Decode(NamedTuple):
    weights: float = 0
    hbm_weights: float = 0
    """What HBM adds to that: few kernels keep so wide a bus full."""
    kv: float = 0
    arithmetic: float = 0
    """Unpacking and multiplying on the ordinary cores."""
    layer_us: float = 0


class Prefill(NamedTuple):
    tensor: float = 0
    arithmetic: float = 0
    scores: float = 0
    """Attention scores passing through memory, without flash attention."""
    unpacking: float = 0
    """Quantized weights expanded in memory, once per chunk."""
    layer_us: float = 0


class Extras(NamedTuple):
    """What experts and recurrent layers add: the first two to a decode step, the others to a prefill."""

    router_us: float = 0
    """Per layer with experts: the kernels that pick them and sum their outputs."""
    recurrent_us: float = 0
    padding_tokens: float = 0
    """An expert gets few tokens but is multiplied in whole tiles, as if it had this many more."""
    routing_flops: float = 0
    """Sorting, gathering and summing, per token and layer with experts, as FLOPs of the ordinary cores."""
    scan_flops: float = 0
    """Updating the recurrent state token by token, per byte of it."""


class Offloading(NamedTuple):
    handover_us: float = 0
    """A step's passing to the CPU and back."""
    copied_share: float = 1
    """Of the experts in RAM that even routing would pick, the share that a chunk copies to the GPU."""
    decode_range: float = 1


class Constants(NamedTuple):
    decode: Decode
    packed_prefill: Prefill
    plain_prefill: Prefill
    decode_range: float
    hbm_decode_range: float
    prefill_range: float
    """A range runs from the prediction divided by this to the prediction times it."""
    extras: Extras = Extras()
    extras_decode_range: float = 1
    extras_prefill_range: float = 1

    def prefill_for(self, bits: float) -> Prefill:
        return self.packed_prefill if bits < 15 else self.plain_prefill


def weighted(constants: Sequence[float], terms: Sequence[float]) -> float:
    return sum(constant * term for constant, term in zip(constants, terms, strict=True))


def fp32_rate(card: Card, bandwidth: float) -> float:
    return card.fp32 or (card.fp16 / _USUAL_FP16_PER_FP32 if card.fp16 else bandwidth * _USUAL_FP32_PER_BYTE)


def decode_terms(step: Work, batch: int, layers: float, card: Card, bandwidth: float) -> Decode:
    """One step's terms. Further streams' arithmetic moves to the tensor cores, and is the caller's."""
    weights = step.weight_bytes / bandwidth
    arithmetic = step.flops / batch / fp32_rate(card, bandwidth)
    return Decode(
        weights, weights * (card.memory == "HBM"), step.kv_bytes / bandwidth, arithmetic, layers * 1e-6
    )


def prefill_terms(
    work: Work, tokens: int, layers: float, bits: float, flash: bool, card: Card, bandwidth: float
) -> Prefill:
    fp16, packed = card.fp16 or fp32_rate(card, bandwidth), bits < 15
    tensor = work.matrix_flops / (max(card.int8 or 0, fp16) if packed else fp16) + work.attention_flops / fp16
    return Prefill(
        tensor,
        work.matrix_flops / fp32_rate(card, bandwidth),
        0 if flash else work.attention_flops / bandwidth,
        packed * work.weight_bytes * 16 / bits / bandwidth,
        layers * tokens * 1e-6,
    )


def pipeline_gain(tokens: int, cards: int, overlap: float, chunk: int = CHUNK) -> float:
    """Under a layer split, the cards can work on successive chunks of a prompt at once."""
    chunks = math.ceil(tokens / chunk)
    return 1 + overlap * (chunks * cards / (chunks + cards - 1) - 1)


def speed_up(
    seconds: float, before: Demand, memory_s: float, compute_s: float | None, slack: float = 1
) -> float | None:
    """What a measured run would gain if its roofs allowed these times instead.

    The work is taken to run at `slack` times its least time, as the engine's constant for the weights says,
    or faster if it was seen to. What that leaves of the measured time is the fixed cost, and stays.
    """
    least, new_least = before.least_s, max(memory_s, compute_s or 0)
    if not least or not new_least:
        return None
    slack = min(slack, seconds / least)
    return seconds / (slack * new_least + seconds - slack * least)
