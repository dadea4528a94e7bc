"""Correcting the estimator by what was measured on this machine."""

import statistics
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from gputop_llm.core.fit.cards import Card
from gputop_llm.core.fit.estimate import CHUNK, Constants, decode_terms, weighted
from gputop_llm.core.fit.structure import Prompt, Structure, fixed_s, prefill_s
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
    repeats: Annotated[int, Meta(ge=1)] | None = None
    """None in a file of the first release."""
    structure: Structure | None = None
    """None in an older file, whose model then counts as dense."""
    chunk: Annotated[int, Meta(ge=1)] = CHUNK


class Calibration(NamedTuple):
    """Factors on the times: of what scales with the bytes, of the fixed cost, and of a prefill."""

    streaming: float = 1
    fixed: float = 1
    prefill: float | None = None
    runs: int = 0


def _time_shares(run: Measurement, constants: Constants, card: Card, bandwidth: float) -> tuple[float, float]:
    """The predicted streaming and fixed times, as shares of the measured time so that runs count alike."""
    fixed = fixed_s(run.structure or Structure(run.layers), constants)
    streaming = weighted(constants.decode, decode_terms(run.step, 1, 0, card, bandwidth))
    return streaming * run.decode_tok_s, fixed * run.decode_tok_s


def _prefill_factor(
    runs: Sequence[Measurement], constants: Constants, card: Card, bandwidth: float
) -> float | None:
    """The median of measured over predicted prefill time, or None if no prompt was long enough."""
    factors = []
    for run in runs:
        if run.prefill_tok_s and run.prompt_tokens >= _SHORTEST_PROMPT:
            prompt = Prompt(run.prompt, run.prompt_tokens, run.bits, chunk=run.chunk)
            structure = run.structure or Structure(run.layers)
            predicted_s = prefill_s(prompt, structure, constants, card, bandwidth)
            factors.append(run.prompt_tokens / run.prefill_tok_s / predicted_s)
    return statistics.median(factors) if factors else None


def _least_squares(shares: list[tuple[float, float]]) -> tuple[float, float] | None:
    """The streaming and fixed factors that bring each run's shares closest to a sum of 1."""
    ss, sf, ff = (sum(row[i] * row[j] for row in shares) for i, j in ((0, 0), (0, 1), (1, 1)))
    s, f = (sum(column) for column in zip(*shares, strict=True))
    determinant = ss * ff - sf * sf
    if determinant <= 0:
        return None
    streaming, fixed = (s * ff - f * sf) / determinant, (f * ss - s * sf) / determinant
    if streaming <= 0:
        return None
    return (streaming, fixed) if fixed > 0 else (s / ss, 0)


def calibrate(runs: Sequence[Measurement], constants: Constants, card: Card, bandwidth: float) -> Calibration:
    """Fit two decode factors if the runs can tell them apart, and otherwise one for both."""
    if not runs:
        return Calibration()
    shares = [_time_shares(run, constants, card, bandwidth) for run in runs]
    sizes = [run.step.weight_bytes / run.layers for run in runs]
    separate = _least_squares(shares) if max(sizes) > _DISTINCT * min(sizes) else None
    common = 1 / statistics.median(map(sum, shares))
    streaming, fixed = separate or (common, common)
    return Calibration(streaming, fixed, _prefill_factor(runs, constants, card, bandwidth), len(runs))
