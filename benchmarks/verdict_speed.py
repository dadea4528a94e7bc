"""The targets for verdicts, and for the gains that they state."""

import statistics
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.contenders import MODEL, PROMPT, BareLoop, flags, model_file, run_json
from benchmarks.ratios import Result, against

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 24
VERDICT_TURNS = 4
GAIN_TURNS = 5
LONG_CONTEXT = 2048
_TOLERANCE = 0.25


def _measured_afresh(file: Path, threads: int, *more: str) -> Any:
    return run_json(file, "-p", PROMPT, *flags(threads, TOKENS), "--measure-roofs", "always", *more)


def _limits(decode: Any) -> set[str]:
    return {decode["bound"], decode["tied_with"]} - {None}


def _steady_label(quant: str, decodes: list[Any], asked: Any) -> Result:
    """One limit must be in every turn's label, and in that of a separate run with the long probe."""
    labels = [_limits(decode) for decode in (*decodes, asked)]
    probed = sum(decode["evidence"] == "probe" for decode in decodes)
    named = ", ".join("/".join(sorted(label)) for label in labels)
    return Result(
        f"{quant} decode's label",
        f"{named} (the last by --probe); {probed} of {len(decodes)} probed unasked",
        "one limit, all probed",
        bool(set.intersection(*labels)) and probed == len(decodes),
    )


def verdicts(threads: int, _: int) -> Iterator[Result]:
    """A roof is the best that was seen, so this compares it with the best turn."""
    files = {quant: model_file(MODEL, quant) for quant in ("F16", "Q8_0", "Q4_0")}
    turns = [
        {quant: _measured_afresh(file, threads)["decode"] for quant, file in files.items()}
        for _ in range(VERDICT_TURNS)
    ]
    roof = max(decode["bandwidth_roof_bytes_s"] for turn in turns for decode in turn.values())
    f16 = max((turn["F16"] for turn in turns), key=lambda decode: decode["bytes_s"])
    share = f16["bytes_s"] / roof
    measured = f"{f16['bound']}-bound at {share:.0%} of {roof / 1e9:.1f} GB/s"
    yield Result(
        "F16 decode", measured, "memory, 60 to 115%", f16["bound"] == "memory" and 0.6 <= share <= 1.15
    )
    for quant, file in files.items():
        asked = run_json(file, "-p", PROMPT, *flags(threads, TOKENS), "--probe")["decode"]
        yield _steady_label(quant, [turn[quant] for turn in turns], asked)

    prefill = run_json(files["F16"], "-p", " the" * 512, *flags(threads, 1))["prefill"]
    measured = f"{prefill['bound']}-bound at {prefill['ceiling_fraction']:.0%}"
    yield Result(f"prefill of {prefill['tokens']} tokens", measured, "compute", prefill["bound"] == "compute")


def _gain(name: str, stated: float | None, done: float) -> Result:
    target = f"within {_TOLERANCE:.0%}"
    if stated is None:
        return Result(name, "none stated: other work disturbed the run or its probe", target, False)
    error = stated / done - 1
    return Result(
        name, f"stated {stated:.2f}x, done {done:.2f}x ({error:+.0%})", target, abs(error) <= _TOLERANCE
    )


def _weight_gains(quant: str, threads: int) -> Iterator[Result]:
    """What one run states, against doing it in a bare loop over the library."""
    file, four_bit = model_file(SMALL_MODEL, quant), model_file(SMALL_MODEL, "Q4_0")
    stated = _measured_afresh(file, threads)["gains"]
    with closing(BareLoop(file, threads, 16)) as bare, closing(BareLoop(four_bit, threads, 16)) as smaller:
        bare.rate(), smaller.rate()
        bits = against(bare.rate, smaller.rate, GAIN_TURNS)
        batch = against(bare.rate, lambda: bare.batch_rates(4, 7)[1], GAIN_TURNS)
    yield _gain(f"{quant} to Q4_0", stated["fewer_bits"], statistics.median(bits))
    yield _gain(f"{quant}, a batch of 4", stated["batch_of_4"], statistics.median(batch))


def _context_gain(threads: int) -> Result:
    file = model_file(SMALL_MODEL, "Q4_0")
    _measured_afresh(file, threads)
    long, half = (
        run_json(file, "-p", " the" * tokens, *flags(threads, 64))
        for tokens in (LONG_CONTEXT, LONG_CONTEXT // 2 - 16)
    )
    done = half["decode"]["tok_s"] / long["decode"]["tok_s"]
    return _gain(f"Q4_0, half of {LONG_CONTEXT:,} tokens of context", long["gains"]["half_context"], done)


def gains(threads: int, _: int) -> Iterator[Result]:
    for quant in ("F16", "Q8_0"):
        yield from _weight_gains(quant, threads)
    yield _context_gain(threads)
