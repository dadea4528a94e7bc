"""One generation: its events in, its figures out."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gputop_llm.core.conditions import Conditions, ConditionsTally
from gputop_llm.core.events import FinishReason, Prefilled, RunStarted, Sample, Token
from gputop_llm.core.gaps import Gaps, Spread
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.verdict import Demand, Roofline, SteadyLabel, Verdict, from_counting

PhaseName = Literal["prefill", "decode"]
# A string costs 50 bytes before its first character, so tokens are joined in runs of this many.
_LOOSE_PIECES = 256


class Phase(Struct, frozen=True):
    name: PhaseName
    tokens: int = 0
    seconds: float | None = None
    demand: Demand | None = None
    verdict: Verdict = Verdict()
    conditions: Conditions = Conditions()

    @property
    def tok_s(self) -> float | None:
        return self.per_second(self.tokens) if self.tokens else None

    @property
    def ceiling_tok_s(self) -> float | None:
        least = self.demand.least_s if self.demand and self.verdict.evidence == "counted" else None
        return self.tokens / least if least else None

    @property
    def bytes_s(self) -> float | None:
        return self.per_second(self.demand.work.bytes) if self.demand else None

    @property
    def flops_s(self) -> float | None:
        return self.per_second(self.demand.work.flops) if self.demand else None

    @property
    def joules_per_token(self) -> float | None:
        power = self.conditions.power_w
        return power / self.tok_s if power and self.tok_s else None

    @property
    def tok_s_per_watt(self) -> float | None:
        return 1 / self.joules_per_token if self.joules_per_token else None

    @property
    def counters_disagree(self) -> bool:
        counters = self.conditions.counters.bound
        return self.verdict.evidence == "counted" and counters not in ("unknown", self.verdict.bound)

    def per_second(self, amount: float) -> float | None:
        return amount / self.seconds if self.seconds and self.seconds > 0 else None


def judged_phase(
    name: PhaseName, tokens: int, seconds: float, demand: Demand | None, conditions: Conditions
) -> Phase:
    verdict = from_counting(demand, seconds)
    if verdict.bound == "unknown" and conditions.counters.bound != "unknown":
        verdict = conditions.counters
    return Phase(name, tokens, seconds, demand, verdict, conditions)


class Run(Struct, frozen=True):
    number: int
    model: ModelInfo
    prompt: str
    prompt_tokens: int
    prefilled_tokens: int
    cached_tokens: int
    generated_tokens: int
    ttft_s: float | None
    prefill: Phase
    decode: Phase
    spread: Spread | None
    finish_reason: FinishReason | None
    answer: str

    @property
    def context_used(self) -> int:
        return self.prompt_tokens + self.generated_tokens


class RunTally:
    def __init__(
        self, number: int, model: ModelInfo, pid: int | None, prompt: str, start: RunStarted
    ) -> None:
        self._number, self._model, self._prompt, self._start = number, model, prompt, start
        self._roofline = Roofline(model)
        self._prefilled: Prefilled | None = None
        self._first_token_t: float | None = None
        self._gaps = Gaps()
        self._label = SteadyLabel()
        self._conditions = {name: ConditionsTally(model, pid) for name in ("prefill", "decode")}
        self.prefill = Phase("prefill")
        self.prefilled_tokens = 0
        self.tokens = 0
        self._passages: list[str] = []
        self._pieces: list[str] = []
        self.started_t = self.last_token_t = start.t

    def prefilled(self, event: Prefilled) -> None:
        self._prefilled = event
        self.prefilled_tokens = self._start.prompt_tokens
        if event.tokens > 0:
            demand = self._roofline.prefill(event.tokens, event.cached)
            self.prefill = self._phase("prefill", event.tokens, event.seconds, demand)

    def token(self, event: Token) -> None:
        if self._first_token_t is None:
            self._first_token_t = event.t
        else:
            self._gaps.add(event.t - self._start.t, event.t - self.last_token_t)
        self.add_text(event.text)
        self.tokens += 1
        self.last_token_t = event.t

    def sampled(self, previous: Sample | None, sample: Sample) -> None:
        if previous and self._first_token_t is not None and previous.t >= self._first_token_t:
            self._conditions["decode"].add(previous, sample)
        elif previous and self._prefilled is None and previous.t >= self._start.t:
            self._conditions["prefill"].add(previous, sample)
        self._label.update(sample.t, self._decode().verdict.bound)

    def live_decode(self) -> Phase:
        """Its label is held steady, and waits for a sample: the first few tokens are too few to judge by."""
        decode = self._decode()
        return replace(decode, verdict=replace(decode.verdict, bound=self._label.bound))

    def add_text(self, text: str) -> None:
        self._pieces.append(text)
        if len(self._pieces) >= _LOOSE_PIECES:
            self._passages.append("".join(self._pieces))
            self._pieces.clear()

    def view(self, finish_reason: FinishReason | None = None) -> Run:
        decode = self._decode() if finish_reason else self.live_decode()
        return Run(
            number=self._number,
            model=self._model,
            prompt=self._prompt,
            prompt_tokens=self._start.prompt_tokens,
            prefilled_tokens=self.prefilled_tokens,
            cached_tokens=self._prefilled.cached if self._prefilled else 0,
            generated_tokens=self.tokens,
            ttft_s=None if self._first_token_t is None else self._first_token_t - self._start.t,
            prefill=self.prefill,
            decode=decode,
            spread=self._gaps.spread(),
            finish_reason=finish_reason,
            answer="".join([*self._passages, *self._pieces]),
        )

    def _decode(self) -> Phase:
        # The first token belongs to the wait for it; the rate is over the steps that follow.
        steps = self.tokens - 1
        if self._first_token_t is None or steps < 1:
            return Phase("decode")
        demand = self._roofline.decode(self._start.prompt_tokens + 1, steps)
        return self._phase("decode", steps, self.last_token_t - self._first_token_t, demand)

    def _phase(self, name: PhaseName, tokens: int, seconds: float, demand: Demand | None) -> Phase:
        return judged_phase(name, tokens, seconds, demand, self._conditions[name].conditions())
