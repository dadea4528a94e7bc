"""The time of a decode step under vLLM or SGLang. benchmarks/fit_serving.py fits the constants."""

import re
from typing import NamedTuple

from gputop_llm.core.fit.cards import Card
from gputop_llm.core.fit.serving_memory import capability
from gputop_llm.core.roofline.work import Work
from gputop_llm.core.shape import ModelShape


class Step(NamedTuple):
    """A step's terms in seconds, or the constants that multiply them."""

    matrices: float
    """Reading the weights, or for a large batch multiplying by them."""
    kv: float
    layer_us: float
    """Launching a layer's kernels."""
    stream_us: float
    """Scheduling a stream and sampling its token."""
    exchange_us: float
    """A layer's two sums across cards."""


FITTED = Step(matrices=1.141, kv=1.405, layer_us=75.76, stream_us=58.98, exchange_us=51.99)
FITTED_RANGE = 1.3
FITTED_STREAMS = 256
# Assumed, with no result behind them.
SHARE_OF_PEAK = 0.65
_PCIE_EXCHANGE_FACTOR, _PCIE_BYTES_S = 3, 20e9
_USUAL_FLOPS_PER_BYTE = 150


def plain_rate(card: Card) -> float:
    """Torch adds up in FP32."""
    return card.fp16_fp32_accumulate or card.fp16 or (card.bandwidth or 0) * _USUAL_FLOPS_PER_BYTE


def tensor_seconds(work: Work, card: Card, quant: str) -> float:
    """FP8 and NVFP4 multiply as they are on the cards that can. All else is unpacked to 16 bits first."""
    plain, level = plain_rate(card), capability(card)
    gain = 2 if quant == "FP8" and level >= 8.9 else 4 if quant == "NVFP4" and level >= 10 else 1
    return (work.matrix_flops / gain + work.attention_flops) / plain


def has_nvlink(card: Card, ways: int) -> bool:
    """A card in a PCIe slot has at most a bridge, which is taken to join two."""
    is_on_a_board = card.memory == "HBM" and not re.search("PCIe|NVL|A30", card.name)
    return bool(card.nvlink) and (ways <= 2 or is_on_a_board)


def link_seconds(shape: ModelShape, tokens: int, card: Card, ways: int) -> float:
    """Each layer sums its 16-bit activations twice, and each sum sends and receives nearly all of them."""
    link = card.nvlink if card.nvlink and has_nvlink(card, ways) else _PCIE_BYTES_S
    return tokens * len(shape.layers) * 8 * shape.width * (ways - 1) / ways / link


def step_terms(
    shape: ModelShape, quant: str, step: Work, streams: int, card: Card, ways: int, kv_share: float
) -> Step:
    assert card.bandwidth
    layers = len(shape.layers) * 1e-6
    computing = tensor_seconds(step, card, quant) / SHARE_OF_PEAK
    exchanges = 0 if ways == 1 else 1 if has_nvlink(card, ways) else _PCIE_EXCHANGE_FACTOR
    return Step(
        max(step.weight_bytes / card.bandwidth, computing) / ways,
        step.kv_bytes * kv_share / card.bandwidth,
        layers,
        streams * 1e-6,
        layers * exchanges,
    )
