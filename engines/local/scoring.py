"""Teacher forcing: the reference writes its logits to a file once, and each lane reads them block by block.

The arithmetic uses only what numpy and torch spell alike, so it runs where the logits are.
"""

import os
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np

from gputop_llm.core.commands import Compare, Score
from gputop_llm.core.quality import WINDOW, Choices, Quality, TokenDiff, summarize
from gputop_llm.core.units import decimal
from gputop_llm.engines.engine import Engine
from gputop_llm.models.storage import Report

_CHOICES = 5
# Far below any probability that matters, and finite in FP16, so that no product is 0 x infinity.
_FLOOR = -1000.0


class Unscorable(Exception):
    """Why there is no quality figure. The lane's speed stands."""


class _Header(msgspec.Struct):
    vocabulary: int
    tokens: list[int]
    first: int
    """The position of the first prediction that counts."""
    bos: int | None = None


class _Block(NamedTuple):
    """Log-probabilities, a row per position."""

    lane: Any
    reference: Any


def _log_softmax(xp: Any, shifted: Any) -> Any:
    return shifted - xp.log(xp.exp(shifted).sum(-1))[:, None]


def _blocks(
    engine: Engine, tokens: list[int], first: int, file: BinaryIO, is_reference: bool
) -> Iterator[_Block]:
    xp = engine.arrays.module
    for logits in engine.predictions(tokens, first):
        largest = xp.amax(logits, -1)
        if not bool(xp.isfinite(largest).all()):
            raise Unscorable("Its logits are not finite.")
        # With the largest at zero, FP16 is finest where the probability is.
        shifted = xp.clip(logits - largest[:, None], _FLOOR, 0)
        lane = _log_softmax(xp, shifted)
        if is_reference:
            file.write(engine.arrays.to_half(shifted).data)
            yield _Block(lane, lane)
            continue
        stored = np.empty(tuple(logits.shape), np.float16)
        if file.readinto(stored.data) != stored.nbytes:  # type: ignore[attr-defined]
            raise Unscorable("The reference's logits were not stored whole.")
        yield _Block(lane, _log_softmax(xp, engine.arrays.from_half(stored, logits)))


def _divergence(xp: Any, block: _Block) -> tuple[list[float], list[bool]]:
    if block.lane is block.reference:
        return [0.0] * len(block.lane), [True] * len(block.lane)
    kls = xp.clip((xp.exp(block.reference) * (block.reference - block.lane)).sum(-1), 0, None)
    return kls.tolist(), (block.lane.argmax(-1) == block.reference.argmax(-1)).tolist()


def _write_header(file: BinaryIO, header: _Header, rows: int) -> None:
    disk = os.fstatvfs(file.fileno())
    needed, free = 2 * rows * header.vocabulary, disk.f_bavail * disk.f_frsize
    if needed > free:
        raise Unscorable(
            f"The reference's logits need {decimal(needed, 'B')} of disk, and {decimal(free, 'B')} is free. "
            "Use a shorter --text, or set XDG_CACHE_HOME to a larger disk."
        )
    file.write(msgspec.json.encode(header) + b"\n")


def _read_header(file: BinaryIO, engine: Engine) -> _Header:
    header = msgspec.json.decode(file.readline(), type=_Header)
    if header.vocabulary != engine.vocabulary:
        raise Unscorable(
            f"Its tokenizer differs from the reference's: {engine.vocabulary:,} tokens against "
            f"{header.vocabulary:,}."
        )
    return header


def _text_header(engine: Engine, request: Score, file: BinaryIO) -> _Header:
    if engine.info.context < WINDOW:
        raise Unscorable(f"Scoring needs a context of {WINDOW}. Raise --context.")
    tokens = engine.encode(request.text, add_special=True)
    if request.is_reference:
        if len(tokens) < WINDOW:
            raise Unscorable(
                f"The text is {len(tokens):,} tokens, and scoring needs {WINDOW}. Give --text a longer one."
            )
        has_bos = tokens[:1] == engine.encode("", add_special=True)[:1]
        header = _Header(engine.vocabulary, tokens, WINDOW // 2, tokens[0] if has_bos else None)
        _write_header(file, header, len(tokens) // WINDOW * (WINDOW - 1 - header.first))
        return header
    header = _read_header(file, engine)
    # Two engines may cut the same text a little differently; what matters is that the ids mean the same.
    if (
        tokens != header.tokens
        and engine.decode(header.tokens[header.bos is not None :]).strip() != request.text.strip()
    ):
        raise Unscorable("Its tokenizer differs from the reference's.")
    return header


def score_text(engine: Engine, request: Score, report: Report) -> Quality:
    kls, surprisals, agreements = array("f"), array("f"), array("f")
    with Path(request.file).open("wb" if request.is_reference else "rb") as file:
        header = _text_header(engine, request, file)
        windows = len(header.tokens) // WINDOW
        for number in range(windows):
            report("Scoring", number, windows)
            window = header.tokens[number * WINDOW : (number + 1) * WINDOW]
            if header.bos is not None:
                window[0] = header.bos
            targets = iter(window[header.first + 1 :])
            for block in _blocks(engine, window[:-1], header.first, file, request.is_reference):
                rows = list(range(len(block.lane)))
                surprisals.extend((-block.lane[rows, [next(targets) for _ in rows]]).tolist())
                block_kls, same = _divergence(engine.arrays.module, block)
                kls.extend(block_kls)
                agreements.extend(same)
    return summarize(kls, surprisals, agreements)


def _choices(engine: Engine, rows: Any) -> Iterator[Choices]:
    for row in engine.arrays.to_half(rows).astype(np.float32):
        best = np.argpartition(-row, _CHOICES)[:_CHOICES]
        yield tuple(
            (engine.decode([int(token)]), float(np.exp(row[token]))) for token in best[np.argsort(-row[best])]
        )


def compare_answer(engine: Engine, request: Compare, report: Report) -> tuple[TokenDiff, ...]:
    """One entry per token of the reference's last answer; none for the reference itself."""
    diffs: list[TokenDiff] = []
    report("Comparing answers")
    with Path(request.file).open("wb" if request.is_reference else "rb") as file:
        if request.is_reference:
            prompt, answer = engine.last_run
            header = _Header(engine.vocabulary, prompt + answer[:-1], len(prompt) - 1)
            _write_header(file, header, len(answer))
        else:
            header = _read_header(file, engine)
        if len(header.tokens) > engine.info.context:
            raise Unscorable("The reference's answer does not fit its context.")
        for block in _blocks(engine, header.tokens, header.first, file, request.is_reference):
            if not request.is_reference:
                kls, same = _divergence(engine.arrays.module, block)
                diffs += map(
                    TokenDiff, kls, same, _choices(engine, block.reference), _choices(engine, block.lane)
                )
    return tuple(diffs)
