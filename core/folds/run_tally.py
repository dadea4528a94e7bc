"""One generation's events, gathered into its figures."""

from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.folds.conditions import ConditionsTally
from gputop_llm.core.folds.gaps import Gaps
from gputop_llm.core.folds.peaks import held_bytes, higher
from gputop_llm.core.folds.run import (
    Phase,
    PhaseName,
    Run,
    decode_demand,
    draft_roofline,
    judged_phase,
    with_drafting,
)
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.roofline.verdict import Demand, Roofline, SteadyVerdict
from gputop_llm.core.speculation import Speculation
from gputop_llm.core.units import number

_BURST = "The reply came in one burst, as through a buffering proxy"
# A busy server merges a chunk with the next now and then, which says nothing of its passes.
_SEVERAL_TOKENS = 1.5


class _Text:
    """A string costs 50 bytes before its first character, so tokens are joined as they pile up."""

    def __init__(self) -> None:
        self._passages: list[str] = []
        self._pieces: list[str] = []

    def add(self, text: str) -> None:
        self._pieces.append(text)
        if len(self._pieces) >= 256:
            self._passages.append("".join(self._pieces))
            self._pieces.clear()

    def __str__(self) -> str:
        return "".join([*self._passages, *self._pieces])


class _AcceptedText:
    """All the tokens of a pass but its last were drafted, so each token tells of the one before it."""

    def __init__(self) -> None:
        self.spans: list[tuple[int, int]] = []
        self._start = self._end = 0

    def add(self, token: ev.Token) -> None:
        if token.same_pass and self._end > self._start:
            joins = self.spans and self.spans[-1][1] == self._start
            self.spans.append((self.spans.pop()[0] if joins else self._start, self._end))
        self._start = self._end
        self._end += 0 if token.reasoning else len(token.text)


class RunTally:
    def __init__(
        self, number: int, model: ModelInfo, pid: int | None, prompt: str, start: ev.RunStarted
    ) -> None:
        self._number, self._model, self._prompt = number, model, prompt
        self._pid = pid
        self._peak_memory_bytes: int | None = None
        self.torch_peak_bytes: int | None = None
        self.speculation: Speculation | None = None
        self._prompt_tokens = start.prompt_tokens
        self._cached = None if model.server else 0
        self._roofline = Roofline(model)
        self._draft_roofline = draft_roofline(model)
        self._accepted = _AcceptedText()
        self._prefilling = True
        self._first_token_t: float | None = None
        self._first_count = self._timed = self._arrivals = 0
        self._exact = model.server is None
        self._counted: ev.Counted | None = None
        self._gaps = Gaps()
        self._label = SteadyVerdict()
        self._conditions = {name: ConditionsTally(model, pid) for name in ("prefill", "decode")}
        self._reasoning, self.answer = _Text(), _Text()
        self.prefill = Phase("prefill")
        self.prefilled_tokens = self.tokens = 0
        self.started_t = self.last_token_t = start.t

    def sent(self, event: ev.Sent) -> None:
        self.started_t, self._prompt_tokens, self._exact = event.t, event.prompt_tokens, event.counts_live
        self._prefilling, self.prefilled_tokens = False, event.prompt_tokens or 0

    def ended(self, event: ev.RunEnded) -> None:
        self.answer.add(event.text)
        self.torch_peak_bytes = event.torch_peak_bytes
        self._conditions["decode"].core_wait = event.core_wait

    def prefilled(self, event: ev.Prefilled) -> None:
        self._conditions["prefill"].core_wait = event.core_wait
        self._prefilling, self._cached, self.prefilled_tokens = False, event.cached, self._prompt_tokens or 0
        if event.tokens > 0:
            demand = self._roofline.prefill(event.tokens, event.cached)
            self.prefill = self._phase("prefill", event.tokens, event.seconds, demand)

    def token(self, event: ev.Token) -> None:
        if self._first_token_t is None:
            self._first_token_t, self._first_count = event.t, event.count
        elif event.count and event.same_pass:
            self._gaps.extend(event.t - self.last_token_t, event.count)
        elif event.count:
            self._gaps.add(event.t - self.started_t, event.t - self.last_token_t, event.count)
            self._arrivals += 1
        (self._reasoning if event.reasoning else self.answer).add(event.text)
        self._accepted.add(event)
        self._timed = self.tokens = self.tokens + event.count
        self.last_token_t = event.t

    def counted(self, event: ev.Counted) -> None:
        self._counted, self._prompt_tokens, self._cached = event, event.prompt_tokens, event.cached
        self._exact, self._timed, self.tokens = (
            event.generated is not None,
            event.timed,
            event.generated or self.tokens,
        )
        self.prefilled_tokens = event.prompt_tokens or 0
        self._first_count = event.first or self._first_count
        self.prefill = self._served_prefill(event)

    def _served_prefill(self, event: ev.Counted) -> Phase:
        """By the server's clock if it gives one: ours also holds its queue and the network."""
        fresh, seconds = (event.prompt_tokens or 0) - (event.cached or 0), event.prefill_s or self._ttft_s()
        if event.prompt_tokens is None or not seconds:
            return Phase(
                "prefill", note=f"{_BURST}." if event.buffered else "The server gave no count of the prompt."
            )
        if fresh <= 0:
            return Phase("prefill")
        if not event.prefill_s and (event.hidden or event.after_load):
            other = "loading the model" if event.after_load else "reasoning that the server did not send"
            return Phase("prefill", note=f"The time to first token includes {other}.")
        if event.maybe_cached:
            note = (
                f"At most {number(fresh / seconds)} tok/s: the server does not say how much was cached. "
                "`bench` avoids that."
            )
            return Phase("prefill", note=note)
        phase = self._phase("prefill", fresh, seconds, self._roofline.prefill(fresh, event.cached or 0))
        if event.prefill_s:
            return replace(phase, estimated=event.cached is None, note="Timed by the server.")
        return replace(
            phase, estimated=True, note="From the time to first token, with the queue and the network."
        )

    def sampled(self, previous: ev.Sample | None, sample: ev.Sample) -> None:
        self._peak_memory_bytes = higher(self._peak_memory_bytes, held_bytes(self._model, sample, self._pid))
        if previous and self._first_token_t is not None and previous.t >= self._first_token_t:
            self._conditions["decode"].add(previous, sample)
        elif previous and self._prefilling and previous.t >= self.started_t:
            self._conditions["prefill"].add(previous, sample)
        self._label.update(sample.t, self._decode().verdict)

    def live_decode(self) -> Phase:
        """Its label is held steady, and waits for a sample: the first few tokens are too few to judge by."""
        decode = self._decode()
        return replace(decode, verdict=self._label.steadied(decode.verdict))

    def view(self, finish_reason: ev.FinishReason | None = None) -> Run:
        # The gaps between chunks of unknown size are no gaps between tokens.
        no_gaps = self._counted and (self._counted.buffered or self._counted.first)
        run = Run(
            number=self._number,
            model=self._model,
            prompt=self._prompt,
            prompt_tokens=self._prompt_tokens,
            prefilled_tokens=self.prefilled_tokens,
            cached_tokens=self._cached,
            generated_tokens=self.tokens,
            ttft_s=self._ttft_s(),
            prefill=self.prefill,
            decode=self._decode() if finish_reason else self.live_decode(),
            spread=None if no_gaps else self._gaps.spread(),
            finish_reason=finish_reason,
            answer=str(self.answer),
            reasoning=str(self._reasoning),
            estimated=not self._exact,
            counted=self._counted,
            peak_memory_bytes=self._peak_memory_bytes,
            torch_peak_bytes=self.torch_peak_bytes,
            speculation=self.speculation,
            accepted_text=tuple(self._accepted.spans),
        )
        if finish_reason == "error" and self._model.server:
            note = "The request failed, so it is no result."
            return replace(
                run,
                ttft_s=None,
                prefill=Phase("prefill", note=note),
                decode=Phase("decode", note=note),
                spread=None,
            )
        return run

    def _ttft_s(self) -> float | None:
        if self._counted and self._counted.buffered:
            return self._counted.ttft_s
        return None if self._first_token_t is None else self._first_token_t - self.started_t

    def _decode(self) -> Phase:
        # The first token belongs to the wait for it; the rate is over the steps that follow.
        steps, seconds = self._timed - self._first_count, self.last_token_t - (self._first_token_t or 0)
        estimated = not self._exact or bool(self._counted and self._counted.first)
        note = self._chunks_note(steps)
        if self._counted and self._counted.buffered:
            if not self._counted.decode_tok_s or self.tokens < 2:
                return Phase("decode", note=f"{_BURST}, so its times are withheld.")
            steps, note = self.tokens - 1, f"{_BURST}, so this is the server's own rate."
            seconds, estimated = steps / self._counted.decode_tok_s, not self._exact
        if self._first_token_t is None or steps < 1:
            return Phase("decode")
        context = (self._prompt_tokens or 0) + (self._counted.hidden if self._counted else 0) + 1
        demand = decode_demand(self._roofline, context, steps, speculation=self.speculation)
        if demand and self._draft_roofline and self.speculation:
            demand = with_drafting(demand, self._draft_roofline, context + steps / 2, self.speculation)
        phase = self._phase("decode", steps, seconds, demand)
        return replace(phase, estimated=estimated, note=note) if note else phase

    def _chunks_note(self, steps: int) -> str | None:
        if not self._exact:
            return "Chunks stand in for tokens until the server counts them."
        sentences = []
        if self._counted and self._counted.first:
            sentences.append("The first chunk's tokens are estimated from its length.")
        if self._arrivals and steps >= _SEVERAL_TOKENS * self._arrivals and self.speculation is None:
            each = number(steps / self._arrivals)
            sentences.append(
                f"Chunks held {each} tokens each: if the server speculates, it reads less than this."
            )
        return " ".join(sentences) or None

    def _phase(self, name: PhaseName, tokens: int, seconds: float, demand: Demand | None) -> Phase:
        return judged_phase(name, tokens, seconds, demand, self._conditions[name].conditions())
