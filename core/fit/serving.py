"""One model under vLLM or SGLang: the streams that a set of cards holds, and their rates."""

import copy
import math
from bisect import bisect_right
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from gputop_llm.core.fit import serving_speed as speed
from gputop_llm.core.fit.cards import Card
from gputop_llm.core.fit.choice import BatchRate, Choice, Serving
from gputop_llm.core.fit.estimate import weighted
from gputop_llm.core.fit.footprint import MOST_CARDS, Footprint, Job
from gputop_llm.core.fit.ranges import Rate
from gputop_llm.core.fit.serving_memory import SERVING_ENGINES, Cache, allowance, card_obstacle, vllm_limits
from gputop_llm.core.roofline.verdict import Demand, from_counting
from gputop_llm.core.roofline.work import Part, Work
from gputop_llm.core.shape import ModelShape

_CHUNK = 2048
_LONGEST_CONTEXT = 2**24
_UNFITTED_RANGE = 1.6
_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_FLAGS = {
    "vllm": ("--max-model-len", "--tensor-parallel-size", "--pipeline-parallel-size", "--kv-cache-dtype fp8",
             "--gpu-memory-utilization"),
    "sglang": ("--context-length", "--tp-size", "--pp-size", "--kv-cache-dtype fp8_e4m3",
               "--mem-fraction-static"),
}  # fmt: skip


class ServingOptions(NamedTuple):
    fp8_cache: bool = False
    share: float | None = None
    """Of each card's memory; None for the engine's default."""


_DEFAULTS = ServingOptions()


class Server:
    """Several cards are joined by tensor parallelism if the job says so, and otherwise as a pipeline."""

    def __init__(self, shape: ModelShape, quant: str, job: Job, options: ServingOptions = _DEFAULTS) -> None:
        self._shape, self._quant, self._job, self._options = shape, quant, job, options
        # These engines keep the embedding table on the cards too.
        self._weights, self._bits = shape.multiplied.bytes + shape.lookup.bytes, shape.bits_per_weight
        element_bytes = 1 if options.fp8_cache else 2
        self._cache = Cache(shape, job.engine, element_bytes)
        self._part = Part(shape, kv_element_bytes=element_bytes)
        self._step, self._read_share = cache(self._count_step), cache(self._cache.read_share)
        self._prompt = cache(self._count_prompt)
        self._counts = [n for n in range(1, MOST_CARDS + 1) if self.can_split(n)]

    def at_batch(self, batch: int) -> "Server":
        other = copy.copy(self)
        other._job = replace(self._job, batch=batch)
        return other

    def _count_step(self, streams: int) -> Work:
        return self._part.decode(1, self._job.context, streams).times(1 / self._job.context)

    def _count_prompt(self, streams: int) -> Work:
        return self._part.prefill(self._job.context, chunk=_CHUNK, batch=streams)

    def _ways(self, count: int) -> int:
        return count if self._job.tensor_parallel else 1

    def can_split(self, count: int) -> bool:
        return self._cache.divides(count) if self._job.tensor_parallel else count <= len(self._shape.layers)

    def _obstacle(self, card: Card, count: int) -> str | None:
        if len({each.vendor for each in card.members}) > 1:
            return f"{SERVING_ENGINES[self._job.engine]} drives the cards of one vendor at a time."
        for each in card.members or [card]:
            if obstacle := card_obstacle(each, self._job.engine, self._quant):
                return obstacle
        if count > 1 and card.shares_ram:
            return "These do not pool their memory as cards do."
        if count in self._counts:
            return None
        if not self._job.tensor_parallel:
            return "There are more cards than layers."
        counts = ", ".join(map(str, self._counts[1:5]))
        others = f"They divide among {counts} cards; " if counts else ""
        return (
            f"Tensor parallelism cannot divide {self._shape.heads} heads and their KV heads among {count} "
            f"cards. {others}--split layer gives a pipeline."
        )

    def _cache_bytes(self, card: Card, count: int) -> float:
        """What each card has left for the cache."""
        taken = allowance(self._shape, card, count, self._job.engine, self._options.share)
        return taken.bytes - self._weights / count

    def _stream_bytes(self, context: int, count: int) -> float:
        ways = self._ways(count)
        return max(1, self._cache.stream_bytes(context, ways) * ways / count)

    def most_streams(self, card: Card, count: int) -> int:
        if self._obstacle(card, count):
            return 0
        room = self._cache_bytes(_weakest(card), count)
        return max(0, int(room // self._stream_bytes(self._job.context, count)))

    def terms(self, card: Card, ways: int, streams: int) -> speed.Step:
        step, kv_share = self._step(streams), self._read_share(ways)
        return speed.step_terms(self._shape, self._quant, step, streams, card, ways, kv_share)

    def _step_s(self, card: Card, count: int, streams: int) -> float:
        """A pipeline passes a share of the streams through each card in turn."""
        ways = self._ways(count)
        streams = math.ceil(streams * ways / count)
        link_s = speed.link_seconds(self._shape, streams, card, ways)
        return weighted(speed.FITTED, self.terms(card, ways, streams)) + link_s

    def stream_tok_s(self, card: Card, count: int, streams: int) -> float | None:
        """The rate of each of so many streams; None if they do not fit."""
        fits = card.bandwidth and streams <= self.most_streams(card, count)
        return 1 / self._step_s(_weakest(card), count, streams) if fits else None

    def _unfitted(self, card: Card, count: int) -> list[str]:
        """What no published result covers."""
        job = self._job
        cases = {
            SERVING_ENGINES[job.engine]: job.engine != "vllm",
            self._quant: self._quant not in ("BF16", "F16", "FP8", "MXFP4"),
            "an FP8 cache": self._options.fp8_cache,
            "recurrent layers": self._shape.state_bytes,
            "cards other than the A100, H100 and their successors": not _is_like_the_fitted(card),
            "a pipeline": count > 1 and not job.tensor_parallel,
            "tensor parallelism over PCIe": self._ways(count) > 1 and not speed.has_nvlink(card, count),
            f"over {speed.FITTED_STREAMS} streams": job.batch > speed.FITTED_STREAMS,
        }
        return [what for what, applies in cases.items() if applies]

    def _rates(self, card: Card, count: int, assumed: bool) -> tuple[Rate, Rate | None]:
        job, ways = self._job, self._ways(count)
        step_s, step = self._step_s(card, count, job.batch), self._step(math.ceil(job.batch * ways / count))
        decode = self._rate(job.batch, step_s, step, card, ways, assumed)
        if not card.fp16:
            return decode, None
        together = max(1, min(job.batch, _CHUNK // job.context))  # Short prompts share a chunk.
        prompt, tokens = self._prompt(together), together * job.context
        computing = speed.tensor_seconds(prompt, card, self._quant) / speed.SHARE_OF_PEAK
        reading = speed.FITTED.matrices * prompt.bytes / (card.bandwidth or math.inf)
        seconds = max(computing, reading) / ways + speed.link_seconds(self._shape, tokens, card, ways)
        seconds += weighted(speed.FITTED, self.terms(card, ways, 1)._replace(matrices=0, kv=0))
        return decode, self._rate(tokens, seconds, prompt, card, ways, assumed=True)

    def _rate(self, tokens: int, seconds: float, work: Work, card: Card, ways: int, assumed: bool) -> Rate:
        memory_s = work.bytes / ways / (card.bandwidth or math.inf)
        compute_s = speed.tensor_seconds(work, card, self._quant) / ways
        bound = from_counting(Demand(work, memory_s, compute_s, "nominal"), seconds).bound
        tok_s, reach = tokens / seconds, _UNFITTED_RANGE if assumed else speed.FITTED_RANGE
        roof = max(tok_s, tokens / max(memory_s, compute_s))
        return Rate(tok_s, tok_s / reach, min(roof, tok_s * reach), bound, assumed=assumed)

    def _longest_context(self, card: Card, count: int) -> int | None:
        contexts = range(1, (self._shape.trained_context or _LONGEST_CONTEXT) + 1)
        room = self._cache_bytes(card, count) / self._job.batch
        if room <= 0:
            return None
        return bisect_right(contexts, room, key=lambda context: self._stream_bytes(context, count)) or None

    def _fewest_cards(self, card: Card) -> int | None:
        return next((n for n in self._counts if self.most_streams(card, n) >= self._job.batch), None)

    def _flags(self, card: Card, count: int) -> str:
        job, options = self._job, self._options
        context, tensor, pipeline, fp8, share = _FLAGS[job.engine]
        flags = {
            f"{context} {job.context}": True,
            f"{tensor if job.tensor_parallel else pipeline} {count}": count > 1,
            fp8: options.fp8_cache,
            f"{share} {options.share}": options.share,
            f"--max-num-seqs {job.batch}": job.engine == "vllm" and job.batch > vllm_limits(card)[1],
        }
        return " ".join(flag for flag, applies in flags.items() if applies)

    def _by_batch(self, card: Card, count: int, most: int) -> tuple[BatchRate, ...]:
        most = min(most, max(_BATCHES[-1], self._job.batch))
        batches = sorted(n for n in {*_BATCHES, self._job.batch, most} if 0 < n <= most and card.bandwidth)
        return tuple(BatchRate(n, n / self._step_s(card, count, n)) for n in batches)

    def predict(self, card: Card, count: int = 1) -> Choice:
        job, each = self._job, _weakest(card)
        obstacle, most = self._obstacle(card, count), self.most_streams(card, count)
        taken = allowance(self._shape, each, count, job.engine, self._options.share)
        kv = round(job.batch * count * self._stream_bytes(job.context, count))
        unfitted = self._unfitted(each, count)
        notes = [obstacle] if obstacle else []
        if most and unfitted:
            notes.append(f"Roofline only: no published result covers {', or '.join(unfitted)}.")
        fits = job.batch <= most
        decode, prefill = (
            self._rates(each, count, bool(unfitted)) if fits and each.bandwidth else (None, None)
        )
        serving = Serving(
            most,
            0 if obstacle else max(0, round(count * self._cache_bytes(each, count))),
            taken.share,
            "roofline only" if unfitted else "fitted",
            self._flags(each, count),
            self._by_batch(each, count, most),
        )
        return Choice(
            card, count, self._quant, job, self._bits,
            Footprint(self._weights, kv, round(count * (card.usable_bytes - taken.bytes))), fits,
            None if obstacle else self._longest_context(each, count),
            None if card.members else self._fewest_cards(card),
            self._step(job.batch).bytes, decode, prefill, notes=tuple(notes),
            weight_bytes_per_token=round(self._step(1).weight_bytes), obstacle=obstacle, serving=serving,
        )  # fmt: skip


def _is_like_the_fitted(card: Card) -> bool:
    return card.vendor == "NVIDIA" and card.memory == "HBM" and (card.mig_slices or 0) >= 7


def _weakest(card: Card) -> Card:
    """These engines give every card an equal part, so a mixed set is as good as the least of each figure."""
    if not card.members:
        return card
    smallest = min(card.members, key=lambda member: member.usable_bytes)
    figures = ("bandwidth", "fp16", "fp16_fp32_accumulate")
    least = {name: min(getattr(member, name) or 0 for member in card.members) or None for name in figures}
    return replace(smallest, nvlink=0, **least)
