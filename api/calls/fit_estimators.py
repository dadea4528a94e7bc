"""One interface to the two predictors: that of llama.cpp and ExLlamaV2, and that of the serving engines."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property

from msgspec.structs import replace

from gputop_llm.calls.fit_models import Candidate
from gputop_llm.core.commands import DEFAULT_CONTEXT
from gputop_llm.core.fit.calibration import Measurement
from gputop_llm.core.fit.cards import Card
from gputop_llm.core.fit.choice import Choice, as_choice
from gputop_llm.core.fit.footprint import Job
from gputop_llm.core.fit.offload import Host
from gputop_llm.core.fit.prediction import Predictor
from gputop_llm.core.fit.serving import Server, ServingOptions
from gputop_llm.core.fit.serving_memory import SERVING_ENGINES
from gputop_llm.requests.fit import FitQuestion

Runs = Callable[[Card, str], Sequence[Measurement]]
"""The measurements on a card with an engine."""


class Ram:
    """The RAM that takes what a card cannot hold. This machine's is measured only once it is needed."""

    def __init__(self, question: FitQuestion) -> None:
        self._question = question
        self.host: Host | None = None

    def find(self) -> Host | None:
        size, bandwidth = self._question.ram_bytes, self._question.ram_bandwidth
        if self.host is None and size != 0:
            from gputop_llm.engines.local.host_memory import this_host

            self.host = this_host(size, bandwidth and bandwidth * 1e9)
        return self.host


def job_for(question: FitQuestion, candidate: Candidate) -> Job:
    trained = candidate.outline.shape.trained_context or DEFAULT_CONTEXT
    split = question.split or ("tensor" if candidate.engine in SERVING_ENGINES else "layer")
    return Job(
        question.context or min(DEFAULT_CONTEXT, trained),
        question.users or question.batch,
        "f16" if question.kv == "fp8" else question.kv,
        candidate.engine,
        tensor_parallel=split == "tensor",
        chunk=question.chunk,
    )


class Estimates:
    """A candidate's predictions on any cards, at any batch."""

    def __init__(self, question: FitQuestion, candidate: Candidate, runs: Runs, ram: Ram) -> None:
        self.outline, self.job = candidate.outline, job_for(question, candidate)
        self._runs, self._ram = runs, ram
        self._options = ServingOptions(question.kv == "fp8", question.memory_share)
        self._predictor = cache(self._new_predictor)

    def _new_predictor(self, batch: int) -> Predictor:
        return Predictor(self.outline.shape, self.outline.format, replace(self.job, batch=batch))

    @cached_property
    def _server(self) -> Server | None:
        if self.job.engine not in SERVING_ENGINES:
            return None
        return Server(self.outline.shape, self.outline.format, self.job, self._options)

    def predict(self, card: Card, count: int, batch: int) -> Choice:
        if self._server:
            return self._server.at_batch(batch).predict(card, count)
        predictor, runs, host = self._predictor(batch), self._runs(card, self.job.engine), self._ram.host
        row = predictor.predict(card, count, runs, host)
        may_offload = not row.fits and not card.shares_ram and self.job.engine != "exllamav2"
        if may_offload and host is None and self._ram.find():
            row = predictor.predict(card, count, runs, self._ram.host)
        return as_choice(row)

    def stream_tok_s(self, card: Card, count: int, batch: int) -> float | None:
        if self._server:
            return self._server.stream_tok_s(card, count, batch)
        decode = self._predictor(batch).predict(card, count, self._runs(card, self.job.engine)).decode
        return decode.tok_s / batch if decode else None
