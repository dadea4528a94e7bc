"""One cell of a bench: its trials and the readings around them, summed up."""

from itertools import pairwise
from statistics import fmean

from msgspec import Struct

from gputop_llm.core.events import Sample
from gputop_llm.core.folds.conditions import Conditions, ConditionsTally, other_work, too_many_threads
from gputop_llm.core.folds.peaks import held_bytes, higher
from gputop_llm.core.folds.run import Phase, decode_demand, judged_phase
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.roofline.verdict import Roofline
from gputop_llm.core.speculation import Speculation, summed
from gputop_llm.core.sweep import Cell, Limits
from gputop_llm.core.trial import Mean, Percentiles, Stream, Trial
from gputop_llm.core.units import counted, number, percent
from gputop_llm.core.variants import Variant

_UNSTEADY = 0.10
# A server's template and tokenizer may miss the asked length by this much without remark.
_NEAR_ENOUGH = 0.02


class PhaseResult(Struct, frozen=True):
    phase: Phase
    total: Mean = Mean()
    per_stream: Mean = Mean()


class Row(Struct, frozen=True):
    cell: Cell
    repeats: int = 0
    prefill: PhaseResult = PhaseResult(Phase("prefill"))
    decode: PhaseResult = PhaseResult(Phase("decode"))
    ttft: Percentiles = Percentiles()
    per_token: Percentiles = Percentiles()
    requests_per_s: Mean = Mean()
    goodput: Mean = Mean()
    server_tok_s: float | None = None
    prefilled_tokens: float | None = None
    generated_tokens: float | None = None
    """Like `prefilled_tokens`, the mean of what a stream really had."""
    failed_requests: int = 0
    estimated: bool = False
    peak_memory_bytes: int | None = None
    warnings: tuple[str, ...] = ()
    disturbed: bool = False
    """Other work shared its devices."""
    error: str | None = None
    torch_peak_bytes: int | None = None
    variant: Variant = ()


def _speculation(streams: list[Stream]) -> Speculation | None:
    if not any(stream.speculation for stream in streams):
        return None
    return summed([stream.speculation or Speculation(stream.steps, 0, 0) for stream in streams])


class RowTally:
    def __init__(self, cell: Cell, limits: Limits, model: ModelInfo, pid: int | None) -> None:
        self._cell, self._limits, self._model, self._pid = cell, limits, model, pid
        self._trials: list[Trial] = []
        self._failures: list[str] = []
        self._samples: list[Sample] = []
        self._seen = {name: ConditionsTally(model, pid) for name in ("prefill", "decode", "whole")}
        self._peak: int | None = None
        self.repeats = 0
        self.torch_peak_bytes: int | None = None

    def waited(self, core_wait: float | None) -> None:
        self._seen["whole"].core_wait = core_wait

    def sampled(self, sample: Sample) -> None:
        self._samples.append(sample)
        self._peak = higher(self._peak, held_bytes(self._model, sample, self._pid))

    def measured(self, streams: tuple[Stream, ...]) -> None:
        self.repeats += 1
        failures = [s.error or "The reply was empty." for s in streams if s.error or not s.arrivals]
        self._failures += failures
        if len(failures) < len(streams):
            trial = Trial(streams)
            self._trials.append(trial)
            spans = {
                "prefill": (trial.started_t, trial.prefilled_t),
                "decode": (trial.first_token_t, trial.ended_t),
                "whole": (self._trials[0].started_t, trial.ended_t),
            }
            for before, after in pairwise(self._samples):
                for name, (start, end) in spans.items():
                    if start <= before.t and after.t <= end:
                        self._seen[name].add(before, after)
        del self._samples[:-1]

    def row(self) -> Row:
        trials, cell = self._trials, self._cell
        if not trials:
            return Row(cell, failed_requests=len(self._failures), error=next(iter(self._failures), None))
        good = [stream for trial in trials for stream in trial.good]
        timed = [stream for trial in trials for stream in trial.timed]
        prefilled = Mean.of(stream.prefilled for stream in good).value
        prefill, decode = self._prefill(good, prefilled), self._decode(good, prefilled)
        seen = self._seen["whole"].conditions()
        return Row(
            cell,
            len(trials),
            prefill,
            decode,
            Percentiles.of(stream.ttft_s for stream in timed),
            Percentiles.of(gap for stream in timed for gap in stream.gaps),
            Mean.of(trial.requests_per_s for trial in trials),
            Mean.of(trial.goodput(self._limits) for trial in trials),
            Mean.of(stream.server_tok_s for stream in good).value,
            prefilled,
            fmean(stream.generated for stream in good),
            len(self._failures),
            any(stream.estimated for stream in good),
            self._peak,
            (*self._unfair(good), *self._disturbed(seen, prefill, decode)),
            other_work(self._model, seen) is not None,
            torch_peak_bytes=self.torch_peak_bytes,
        )

    def _prefill(self, streams: list[Stream], tokens: float | None) -> PhaseResult:
        per_stream = Mean.of(trial.stream_prefill_tok_s for trial in self._trials)
        # Prompts that trickle in are read one by one: their total would only repeat the arrival rate.
        batch = 1 if self._cell.rate else round(len(streams) / len(self._trials))
        total = per_stream if self._cell.rate else Mean.of(trial.prefill_tok_s for trial in self._trials)
        if not total.value or not tokens:
            return PhaseResult(Phase("prefill"))
        each, cached = max(1, round(tokens)), round(fmean(stream.cached for stream in streams))
        demand = Roofline(self._model).prefill(each, cached, batch)
        conditions = self._seen["prefill"].conditions()
        phase = judged_phase("prefill", batch * each, batch * each / total.value, demand, conditions)
        return PhaseResult(phase, total, per_stream)

    def _decode(self, streams: list[Stream], prefilled: float | None) -> PhaseResult:
        total = Mean.of(trial.decode_tok_s for trial in self._trials)
        per_stream = Mean.of(trial.stream_tok_s for trial in self._trials)
        if not total.value or not per_stream.value:
            return PhaseResult(Phase("decode"), per_stream=per_stream)
        # A server may run fewer streams at once than it was sent.
        together = max(1, round(total.value / per_stream.value))
        steps = max(1, round(fmean(stream.steps for stream in streams)))
        cached = fmean(stream.cached for stream in streams)
        context = cached + prefilled if prefilled else self._cell.depth + self._cell.prompt_tokens
        demand = decode_demand(Roofline(self._model), context + 1, steps, together, _speculation(streams))
        conditions = self._seen["decode"].conditions()
        phase = judged_phase("decode", together * steps, together * steps / total.value, demand, conditions)
        return PhaseResult(phase, total, per_stream)

    def _unfair(self, streams: list[Stream]) -> list[str]:
        cell, warnings = self._cell, []
        if self._failures:
            failed = counted(len(self._failures), "request")
            warnings.append(f"Left out {failed} that failed. {self._failures[0]}")
        if short := [s.generated for s in streams if s.generated < cell.gen_tokens and not s.estimated]:
            warnings.append(
                f"Short replies: {len(short)} of {len(streams)} ended early, one after {min(short):,} of "
                f"{cell.gen_tokens:,} tokens."
            )
        counts = [stream.prefilled for stream in streams if stream.prefilled is not None]
        if counts and abs(fmean(counts) - cell.prompt_tokens) > _NEAR_ENOUGH * cell.prompt_tokens:
            warnings.append(
                f"The server read {fmean(counts):,.0f} new tokens a prompt, and rates count those."
            )
        if any(stream.estimated for stream in streams):
            warnings.append("The server gave no token counts, so the rates are estimated from chunks.")
        if speculation := _speculation(streams):
            warnings.append(
                f"The server speculates: {number(speculation.tokens_per_pass)} tokens a pass on these "
                "random prompts. Real text will differ."
            )
        if any(stream.buffered for stream in streams):
            warnings.append(
                "Replies came in one burst, as through a buffering proxy; their times are withheld."
            )
        return warnings

    def _disturbed(self, seen: Conditions, *results: PhaseResult) -> list[str]:
        warnings = list(filter(None, [too_many_threads(self._model, seen), other_work(self._model, seen)]))
        if seen.throttle:
            warnings.append(f"The GPU was throttled ({', '.join(seen.throttle)}).")
        spread = max(result.total.spread or 0 for result in results)
        if spread > _UNSTEADY and not self._cell.rate:
            warnings.append(
                f"The repeats vary by over {percent(_UNSTEADY)}: stop other work, or raise --repeat."
            )
        return warnings
