"""One model on one choice of cards: whether it fits, how fast it would run, and what that would cost."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gputop_llm.core.commands import KV_ELEMENT_BYTES
from gputop_llm.core.fit import speed_constants as fitted
from gputop_llm.core.fit.calibration import Calibration, Measurement, calibrate
from gputop_llm.core.fit.cards import Card
from gputop_llm.core.fit.estimate import (
    CHUNK,
    Constants,
    Decode,
    Prefill,
    decode_terms,
    pipeline_gain,
    prefill_terms,
    weighted,
)
from gputop_llm.core.fit.footprint import Footprint, Job, Sizer
from gputop_llm.core.model import EXLLAMA_EXPANSION_BYTES
from gputop_llm.core.roofline.verdict import Bound, Demand, from_counting
from gputop_llm.core.roofline.work import Part, Work
from gputop_llm.core.shape import ModelShape

# Assumed, not fitted: a layer's two exchanges between cards, and the bus that a prompt's activations cross.
_EXCHANGES_S = {True: 40e-6, False: 100e-6}
_PCIE_BYTES_S = 20e9
_HOURS_A_YEAR = 8766
# A CPU has no published fit. These are only the form that its own measurements then scale.
_CPU = Constants(Decode(1, 0, 1, 0, 10), Prefill(arithmetic=1), Prefill(arithmetic=1), 1.5, 1.5, 1.6)
_CPU_BANDWIDTH = 50e9


class Rate(Struct, frozen=True):
    """Predicted tokens a second, over all streams."""

    tok_s: float
    low: float
    high: float
    bound: Bound


class Doubt(NamedTuple):
    """Thin evidence: how much further each range reaches, down and up, and why."""

    slower: float
    faster: float
    why: str
    decode: bool = True


class RunningCosts(Struct, frozen=True):
    usd_per_kwh: float = 0.15
    years: float = 3


class Prediction(Struct, frozen=True):
    card: Card
    count: int
    quant: str
    job: Job
    bits_per_weight: float | None
    footprint: Footprint
    fits: bool
    longest_context: int | None
    fewest_cards: int | None
    step_bytes: float
    decode: Rate | None = None
    prefill: Rate | None = None
    calibrated_by: int = 0
    notes: tuple[str, ...] = ()
    weight_bytes_per_token: int | None = None

    @property
    def label(self) -> str:
        return f"{self.count}x {self.card.name}" if self.count > 1 else self.card.name

    @property
    def ttft_s(self) -> float | None:
        """The time to the first token, for a prompt that fills the context."""
        return self.job.batch * self.job.context / self.prefill.tok_s if self.prefill else None

    @property
    def watts(self) -> float | None:
        return self.card.tdp_w and self.count * self.card.tdp_w

    @property
    def price_usd(self) -> float | None:
        return None if self.card.price_usd is None else self.count * self.card.price_usd

    @property
    def tok_s_per_watt(self) -> float | None:
        return self.decode.tok_s / self.watts if self.decode and self.watts else None

    @property
    def tok_s_per_usd(self) -> float | None:
        return self.decode.tok_s / self.price_usd if self.decode and self.price_usd else None

    def usd_per_million(self, tariff: RunningCosts) -> float | None:
        """The cost of a million generated tokens, busy around the clock. A rent includes electricity."""
        if self.card.hourly_usd is not None:
            hourly = self.count * self.card.hourly_usd
        elif self.price_usd is not None and self.watts:
            hourly = self.price_usd / (tariff.years * _HOURS_A_YEAR) + self.watts / 1000 * tariff.usd_per_kwh
        else:
            return None
        return hourly / (3600 * self.decode.tok_s) * 1e6 if self.decode else None


def constants_for(card: Card, engine: str, table: Mapping[str, Constants] = fitted.CONSTANTS) -> Constants:
    return _CPU if card.memory == "RAM" else table["apple" if card.vendor == "Apple" else engine]


class Predictor:
    """One quantization of a model doing one job. The work is counted once, as the verdict counts it."""

    def __init__(self, shape: ModelShape, quant: str, job: Job) -> None:
        self._shape, self._quant, self._job, self._sizer = shape, quant, job, Sizer(shape)
        self._bits, self._layers = shape.bits_per_weight or 16, len(shape.layers)
        expands = job.engine == "exllamav2" and job.kv != "f16"
        part = Part(shape, kv_element_bytes=KV_ELEMENT_BYTES[job.kv] + expands * EXLLAMA_EXPANSION_BYTES)
        self.step = part.decode(1, job.context, job.batch).times(1 / job.context)
        self._token_bytes = round(part.decode(0).weight_bytes)
        self.prompt = part.prefill(job.context, chunk=CHUNK, batch=job.batch)

    def terms(self, card: Card) -> tuple[Decode, Prefill]:
        job, bandwidth = self._job, card.bandwidth or _CPU_BANDWIDTH
        return (
            decode_terms(self.step, job.batch, self._layers, card, bandwidth),
            prefill_terms(
                self.prompt, job.batch * job.context, self._layers, self._bits, job.flash, card, bandwidth
            ),
        )

    def seconds(
        self,
        card: Card,
        count: int,
        constants: Constants,
        scale: Calibration,
        overlap: float = fitted.PIPELINE_OVERLAP,
    ) -> tuple[float, float]:
        """The predicted times of one decode step and of the whole prefill."""
        job, (decode, prefill) = self._job, self.terms(card)
        tokens = job.batch * job.context
        reading = weighted(constants.prefill_for(self._bits), prefill) * (scale.prefill or 1)
        fixed = constants.decode.layer_us * decode.layer_us
        # A step of many streams is a small prefill, and takes whichever of the two is longer.
        streaming = max(
            (weighted(constants.decode, decode) - fixed) * scale.streaming, (job.batch - 1) * reading / tokens
        )
        fixed *= scale.fixed
        if job.tensor_parallel and count > 1:
            link = card.nvlink or _PCIE_BYTES_S
            # Each layer sums its FP16 activations twice, and each sum sends and receives nearly all of them.
            exchanged = self._layers * 8 * self._shape.width * (count - 1) / count / link
            latency = self._layers * _EXCHANGES_S[bool(card.nvlink)]
            step = streaming / count + fixed + latency + job.batch * exchanged
            return step, max(step, reading / count + tokens * exchanged)
        overlapped = pipeline_gain(tokens, count, overlap) if job.engine != "exllamav2" else 1
        return streaming + fixed, max(streaming + fixed, reading / overlapped)

    def doubts(self, card: Card, count: int, calibrated: bool) -> list[Doubt]:
        job, foreign = self._job, not calibrated and card.memory != "RAM"
        current = job.engine in ("llamacpp", "llamacpp-no-fa") and card.vendor != "Apple"
        cases = (
            (foreign and card.vendor == "Apple", Doubt(1, 1.2, "Apple rests on three chips in May 2024")),
            (
                foreign and card.vendor not in ("NVIDIA", "Apple"),
                Doubt(2, 1.1, "no result of this vendor is behind it"),
            ),
            (foreign and not card.fp16, Doubt(1.2, 1.2, "the card's FLOP rates are not known")),
            (
                foreign and job.engine == "exllamav2",
                Doubt(1.15, 1.1, "ExLlamaV2's decode rests on two cards"),
            ),
            (
                foreign and job.engine == "exllamav2",
                Doubt(1.3, 1.3, "its prefill is borrowed from llama.cpp", False),
            ),
            (
                foreign and current and self._bits >= 15,
                Doubt(1.1, 1.05, "current builds were fitted on 4-bit weights"),
            ),
            (self._bits < 4, Doubt(1.2, 1, "formats under 4 bits unpack more slowly")),
            (
                job.flash and self.step.kv_bytes > self.step.weight_bytes / 4,
                Doubt(1.25, 1.05, "long contexts were not fitted"),
            ),
            (self._shape.expert_share < 1, Doubt(1.6, 1.1, "no mixture of experts was fitted")),
            (job.batch > 1, Doubt(1.5, 1.15, "no batch was fitted")),
            (count > 1 and job.tensor_parallel, Doubt(1.6, 1.3, "tensor parallelism is assumed, not fitted")),
            (count > 1 and not job.tensor_parallel, Doubt(1.15, 1, "a split depends on the bus")),
            (count > 1 and not job.tensor_parallel, Doubt(1.15, 1.3, "its prefill more so", False)),
        )
        return [doubt for applies, doubt in cases if applies]

    def predict(self, card: Card, count: int = 1, measured: Sequence[Measurement] = ()) -> Prediction:
        return replace(self._predict(card, count, measured), weight_bytes_per_token=self._token_bytes)

    def _predict(self, card: Card, count: int, measured: Sequence[Measurement]) -> Prediction:
        job, sizer, shares = self._job, self._sizer, card.shares_ram
        footprint, room = sizer.footprint(job, count, shares), count * card.usable_bytes
        obstacle = _obstacle(card, count, job)
        fits = footprint.total <= room and not obstacle
        facts = (
            card, count, self._quant, job, self._shape.bits_per_weight, footprint, fits,
            None if obstacle else sizer.longest_context(job, count, room, shares),
            None if _obstacle(card, 1, job) else sizer.fewest_cards(job, card.usable_bytes, shares),
            self.step.bytes,
        )  # fmt: skip
        if not fits:
            return Prediction(*facts, notes=(obstacle,) if obstacle else ())
        if job.engine == "exllamav2" and self._bits >= 15:
            card = card.with_fp32_sums  # Its unquantized products are torch's.
        constants = constants_for(card, job.engine)
        scale = calibrate(measured, constants, card, card.bandwidth or _CPU_BANDWIDTH)
        if not scale.runs and not card.bandwidth:
            return Prediction(
                *facts, notes=("No speed until `gputop-llm bench` has measured some model on it.",)
            )
        step_s, prefill_s = self.seconds(card, count, constants, scale)
        doubts = self.doubts(card, count, bool(scale.runs))
        decode_range = constants.hbm_decode_range if card.memory == "HBM" else constants.decode_range
        if scale.runs and card.memory != "RAM":
            decode_range = fitted.CALIBRATED_RANGE
        ways = count if job.tensor_parallel else 1
        decode = _rate(
            job.batch, step_s, self.step, card, ways, decode_range, [d for d in doubts if d.decode]
        )
        prefill = _rate(
            job.batch * job.context, prefill_s, self.prompt, card, ways, constants.prefill_range, doubts
        )
        notes = [f"Wider range: {'; '.join(doubt.why for doubt in doubts)}."] if doubts else []
        if count > 1 and not job.tensor_parallel:
            notes.insert(0, "A layer split adds memory, not decode speed: the cards take turns.")
        return Prediction(
            *facts, decode, prefill if card.fp16 or scale.prefill else None, scale.runs, tuple(notes)
        )


def _obstacle(card: Card, count: int, job: Job) -> str | None:
    if job.engine == "exllamav2" and (card.vendor == "Apple" or card.memory == "RAM"):
        return "ExLlamaV2 does not run on it."
    return "These do not pool their memory as cards do." if count > 1 and card.shares_ram else None


def _rate(
    tokens: int, seconds: float, work: Work, card: Card, ways: int, reach: float, doubts: list[Doubt]
) -> Rate:
    least = [
        amount / (ways * rate) if rate else None
        for amount, rate in ((work.bytes, card.bandwidth), (work.flops, card.fp16))
    ]
    tok_s, bound = tokens / seconds, from_counting(Demand(work, least[0], least[1], "nominal"), seconds).bound
    high = tok_s * reach * math.prod(doubt.faster for doubt in doubts)
    # However unsure, nothing reads its bytes faster than the bus.
    high = min(high, max(tok_s, tokens / least[0])) if least[0] and bound == "memory" else high
    return Rate(tok_s, tok_s / reach / math.prod(doubt.slower for doubt in doubts), high, bound)
