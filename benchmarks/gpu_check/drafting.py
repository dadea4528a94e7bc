"""Speculation on the GPU, in `answers`' process. A random model has no sibling, so it drafts for itself."""

import threading
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.against_plain import write_pair
from benchmarks.gpu_check.answers import Finding
from benchmarks.gpu_check.with_torch import quiet
from gputop_llm.core.commands import Load, Sampling, Settings
from gputop_llm.core.events import Speculated
from gputop_llm.core.speculation import Speculation
from gputop_llm.engines.engine import filler_tokens, shared_prefix
from gputop_llm.engines.local.loading import load_model

# A model agrees with itself except at near ties; a wrong cache or mask leaves next to nothing accepted.
_MOST_REJECTED = 0.3
_NEAR_TIE = 0.25


def _answer(load: Load, tokens: int) -> tuple[list[int], Speculation | None]:
    engine: Any = load_model(load, quiet, quiet)
    settings = Settings(tokens, Sampling(temperature=0), ignore_eos=True)
    steps = engine.generate(filler_tokens(16, engine.vocabulary), settings, False, threading.Event())
    totals = [step.totals for step in steps if isinstance(step, Speculated)]
    return engine.last_run[1], totals[-1] if totals else None


def compare(work: Path, size: str, tokenizer: Path, tokens: int) -> list[Finding]:
    model = str(write_pair(work, size, tokenizer, "exl2-mixed", 0)[0])
    plain, _ = _answer(Load(model, "exllamav2", 512, measure="never"), tokens)
    drafted, totals = _answer(
        Load(model, "exllamav2", 512, measure="never", draft=model, draft_tokens=3), tokens
    )
    assert totals
    same = shared_prefix(plain, drafted)
    margins = {call.token: call.margin for call in totals.close_calls or ()}
    # The first token comes before any pass, so drafts cannot have changed it.
    margin = 0.0 if same in (0, tokens) else margins.get(same, 1.0)
    return [
        Finding("the answer has the length asked for", "difference", abs(len(drafted) - tokens), 1),
        Finding("a model accepts its own drafts", "rejected", 1 - (totals.acceptance or 0), _MOST_REJECTED),
        Finding("greedy text equals the plain text, up to a near tie", "margin", margin, _NEAR_TIE),
    ]
