"""How far a model's predictions are from a reference's, with standard errors."""

import math
from collections.abc import Sequence

from msgspec import Struct

# The protocol of llama-perplexity: windows of this size, each from an empty cache, the second half scored.
WINDOW = 512
Choices = tuple[tuple[str, float], ...]
"""A model's likeliest next tokens: their text and probability."""


class Quality(Struct, frozen=True):
    tokens: int
    kl_mean: float
    kl_mean_se: float
    kl_p99: float
    kl_p99_se: float
    top1_agreement: float
    top1_agreement_se: float
    perplexity: float
    perplexity_se: float


class TokenDiff(Struct, frozen=True):
    """Two models' predictions for one token of the reference's answer."""

    kl: float
    same_top: bool
    reference: Choices
    lane: Choices


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    count = len(values)
    mean = math.fsum(values) / count
    variance = math.fsum((value - mean) ** 2 for value in values) / max(1, count - 1)
    return mean, math.sqrt(variance / count)


def summarize(kls: Sequence[float], surprisals: Sequence[float], agreements: Sequence[float]) -> Quality:
    """Each has one value per scored token."""
    ranked = sorted(kls)

    def quantile(share: float) -> float:
        return ranked[min(len(ranked), max(1, math.ceil(share * len(ranked)))) - 1]

    # The rank of a quantile is binomial; the values one standard deviation either way give its error.
    slack = math.sqrt(0.99 * 0.01 / len(ranked))
    surprisal, surprisal_se = mean_and_error(surprisals)
    perplexity = math.exp(min(surprisal, 700))
    return Quality(
        len(ranked),
        *mean_and_error(kls),
        quantile(0.99),
        (quantile(0.99 + slack) - quantile(0.99 - slack)) / 2,
        *mean_and_error(agreements),
        perplexity,
        perplexity * surprisal_se,
    )
