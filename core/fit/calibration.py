"""Correcting the estimator by what was measured on this machine."""

import statistics
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from gputop_llm.core.fit.cards import Card
from gputop_llm.core.fit.estimate import Constants, decode_terms, prefill_terms, weighted
from gputop_llm.core.roofline.work import Work

# Runs tell the two constants apart only if their bytes per layer differ by this much.
_DISTINCT = 1.5
# A shorter prompt is timed mostly by the pass over the weights.
_SHORTEST_PROMPT = 32

Positive = Annotated[float, Meta(gt=0, le=1e24)]


class Measurement(Struct, frozen=True):
    """One stream on one device, undisturbed."""

    device: str
    engine: str
    threads: int | None
    model: str
    layers: Annotated[int, Meta(ge=1, le=10**6)]
    bits: Annotated[float, Meta(ge=0.1, le=64)]
    step: Work
    decode_tok_s: Positive
    prompt: Work
    prompt_tokens: Annotated[int, Meta(ge=0, le=2**24)]
    prefill_tok_s: Positive | None


class Calibration(NamedTuple):
    """Factors on the times: of what scales with the bytes, of the fixed cost, and of a prefill."""

    streaming: float = 1
    fixed: float = 1
    prefill: float | None = None
    runs: int = 0


def calibrate(runs: Sequence[Measurement], constants: Constants, card: Card, bandwidth: float) -> Calibration:
    rows, prefills = [], []
    for run in runs:
        terms = decode_terms(run.step, 1, run.layers, card, bandwidth)
        fixed = constants.decode.layer_us * terms.layer_us
        # Each part as a share of the measured time, so that every run counts alike.
        rows.append(
            ((weighted(constants.decode, terms) - fixed) * run.decode_tok_s, fixed * run.decode_tok_s)
        )
        if run.prefill_tok_s and run.prompt_tokens >= _SHORTEST_PROMPT:
            own = constants.packed_prefill if run.bits < 15 else constants.plain_prefill
            seconds = weighted(
                own, prefill_terms(run.prompt, run.prompt_tokens, run.layers, run.bits, True, card, bandwidth)
            )
            prefills.append(run.prompt_tokens / run.prefill_tok_s / seconds)
    if not rows:
        return Calibration()
    prefill = statistics.median(prefills) if prefills else None
    sizes = [run.step.weight_bytes / run.layers for run in runs]
    ss, sf, ff = (sum(row[i] * row[j] for row in rows) for i, j in ((0, 0), (0, 1), (1, 1)))
    s, f, determinant = sum(row[0] for row in rows), sum(row[1] for row in rows), ss * ff - sf * sf
    if max(sizes) > _DISTINCT * min(sizes) and determinant > 0:
        streaming, fixed = (s * ff - f * sf) / determinant, (f * ss - s * sf) / determinant
        if streaming > 0:
            return Calibration(streaming if fixed > 0 else s / ss, max(0, fixed), prefill, len(runs))
    both = 1 / statistics.median(map(sum, rows))
    return Calibration(both, both, prefill, len(runs))
