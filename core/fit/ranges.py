"""A predicted rate's range: the errors on cards left out, widened where the evidence is thin."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from gputop_llm.core.fit.cards import Card
from gputop_llm.core.fit.estimate import Constants
from gputop_llm.core.fit.footprint import Job
from gputop_llm.core.fit.structure import Structure
from gputop_llm.core.roofline.verdict import Bound, Demand, from_counting
from gputop_llm.core.roofline.work import Work

# An overlap of this size could turn a comparison round.
_DECISIVE_GAIN = 2


class Rate(Struct, frozen=True):
    """Predicted tokens a second, over all streams."""

    tok_s: float
    low: float
    high: float
    bound: Bound
    assumed: bool = False
    """A term that no measurement supports decides it, so it cannot win a comparison."""


class Doubt(NamedTuple):
    """Thin evidence: how much further each range reaches, down and up, and why."""

    slower: float
    faster: float
    why: str
    decode: bool = True
    assumed: bool = False
    """No result at all is behind the figure."""


def together(reach: float, factors: Iterable[float]) -> float:
    """Independent errors seldom all fall the same way, so their logarithms add in quadrature."""
    return math.exp(math.hypot(math.log(reach), *map(math.log, factors)))


def fitted_reaches(constants: Constants, structure: Structure, card: Card) -> tuple[float, float]:
    """How far the ranges of decode and of prefill reach before any doubt."""
    decode = constants.hbm_decode_range if card.memory == "HBM" else constants.decode_range
    if structure.is_plain:
        return decode, constants.prefill_range
    return max(decode, constants.extras_decode_range), max(
        constants.prefill_range, constants.extras_prefill_range
    )


def lacks_tensor_cores(card: Card) -> bool:
    """Such a card adds up FP16 products no faster than FP32 ones."""
    return card.vendor == "NVIDIA" and 0 < (card.fp16_fp32_accumulate or 0) <= (card.fp32 or 0)


def card_doubts(card: Card, job: Job, bits: float) -> list[Doubt]:
    """Those that a measurement on the card itself would settle."""
    apple, exllama = card.vendor == "Apple", job.engine == "exllamav2"
    other_vendor = card.vendor not in ("NVIDIA", "Apple")
    current = job.engine in ("llamacpp", "llamacpp-no-fa") and not apple
    cases = (
        (apple, Doubt(1, 1.2, "Apple rests on three chips in May 2024")),
        (other_vendor, Doubt(2.2, 1.2, "no result of this vendor is behind it", assumed=True)),
        (not card.fp16, Doubt(1.35, 1.35, "the card's FLOP rates are not known")),
        (lacks_tensor_cores(card), Doubt(1.6, 1, "cards without tensor cores decode more slowly")),
        (exllama, Doubt(1.25, 1.2, "ExLlamaV2's decode rests on two cards")),
        (exllama, Doubt(1.6, 1.6, "its prefill is borrowed from llama.cpp", False)),
        (current and bits >= 15, Doubt(1.2, 1.1, "current builds were fitted on quantized weights")),
    )
    return [doubt for applies, doubt in cases if applies]


def job_doubts(job: Job, structure: Structure, bits: float, step: Work) -> list[Doubt]:
    deep = job.flash and structure.is_plain and step.kv_bytes > step.weight_bytes / 4
    borrowed = not structure.is_plain and job.engine in ("llamacpp-2024", "exllamav2")
    cases = (
        (bits < 4, Doubt(1.35, 1, "formats under 4 bits unpack more slowly")),
        (deep, Doubt(1.35, 1.1, "long contexts were not fitted")),
        (borrowed, Doubt(1.6, 1.2, "experts and hybrids were fitted on current llama.cpp only")),
        (job.batch > 1, Doubt(1.65, 1.25, "no batch was fitted")),
    )
    return [doubt for applies, doubt in cases if applies]


def split_doubts(job: Job, uncredited_gain: float) -> list[Doubt]:
    """`uncredited_gain` is what overlapping a prompt's chunks gave in 2024, beyond what is predicted."""
    if job.tensor_parallel:
        return [Doubt(1.75, 1.45, "tensor parallelism is assumed, not fitted", assumed=True)]
    return [
        Doubt(1.2, 1, "a split depends on the bus"),
        Doubt(
            1.4, max(1.15, uncredited_gain), "its prefill more so", False, uncredited_gain >= _DECISIVE_GAIN
        ),
    ]


def ranged_rate(
    tokens: int, seconds: float, work: Work, card: Card, ways: int, reach: float, doubts: list[Doubt]
) -> Rate:
    """`ways` cards work at once."""
    least = [
        amount / (ways * rate) if rate else None
        for amount, rate in ((work.bytes, card.bandwidth), (work.flops, card.fp16))
    ]
    tok_s, bound = tokens / seconds, from_counting(Demand(work, least[0], least[1], "nominal"), seconds).bound
    high = tok_s * together(reach, (doubt.faster for doubt in doubts))
    # However unsure, nothing reads its bytes faster than the bus.
    high = min(high, max(tok_s, tokens / least[0])) if least[0] and bound == "memory" else high
    low = tok_s / together(reach, (doubt.slower for doubt in doubts))
    return Rate(tok_s, low, high, bound, any(doubt.assumed for doubt in doubts))
