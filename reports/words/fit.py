"""Predictions in words, for the terminal and the screen. Every predicted figure carries a `~`."""

import math
from collections.abc import Callable
from functools import cached_property

from msgspec import Struct

from gputop_llm.core.fit.cards import Card
from gputop_llm.core.fit.choice import Choice, as_choice
from gputop_llm.core.fit.footprint import Job
from gputop_llm.core.fit.offload import Host, Offload
from gputop_llm.core.fit.prediction import Prediction, RunningCosts
from gputop_llm.core.fit.ranges import Rate
from gputop_llm.core.fit.shopping import Need
from gputop_llm.core.units import GIB, MISSING, counted, decimal, gib, rough, whole


class FitReport(Struct, frozen=True, dict=True):
    model: str
    """Empty if the question was which models run."""
    parameters: int
    job: Job
    tariff: RunningCosts
    rows: tuple[Prediction, ...]
    notes: tuple[str, ...] = ()
    active_parameters: int | None = None
    count_caveat: str | None = None
    """What no counting rule covers. It is the first of the notes too."""
    fp8_cache: bool = False
    budget_usd: float | None = None
    need: Need | None = None
    by_rent: bool = False
    """Whether the cheapest is the one with the lowest rent."""
    host: Host | None = None
    cards: tuple[Card, ...] = ()
    """The kinds that were asked about, whether or not a row came of them."""

    @property
    def kv(self) -> str:
        return "fp8" if self.fp8_cache else self.job.kv

    @property
    def is_search(self) -> bool:
        """Whether the rows were chosen, and not each asked for."""
        return not self.model or self.budget_usd is not None or self.need is not None

    @cached_property
    def _ranks_by_rent(self) -> bool:
        return self.by_rent and any(row.card.hourly_usd is not None for row in self.rows)

    def cost(self, row: Prediction) -> float | None:
        if not self._ranks_by_rent:
            return row.price_usd
        return None if row.card.hourly_usd is None else row.count * row.card.hourly_usd

    def _rank(self, row: Prediction) -> tuple[float, ...]:
        rate = best_decode(row)
        by_speed = (not row.fits, -rate.tok_s if rate else 0)
        if self.need and self.model:
            cost = self.cost(row)
            return math.inf if cost is None else cost, row.count, *by_speed
        return *by_speed, row.fewest_cards or 99, row.count

    @cached_property
    def ranked(self) -> list[Choice]:
        """The fastest first, or for a need the cheapest. Then those that do not fit, the nearest first."""
        return sorted(map(as_choice, self.rows), key=self._rank)

    @cached_property
    def quants(self) -> list[str]:
        return list(dict.fromkeys(row.quant for row in self.rows))

    @cached_property
    def card_labels(self) -> list[str]:
        return list(dict.fromkeys(row.label for row in self.rows))

    def label(self, row: Prediction) -> str:
        cards = f"{row.label}*" if row.card.is_local else row.label
        if model := as_choice(row).model:
            return f"{model} {row.quant}" + (f" on {cards}" if len(self.card_labels) > 1 else "")
        return f"{cards} {row.quant}" if len(self.quants) > 1 else cards


def best_decode(row: Prediction) -> Rate | None:
    """The rate as it fits, or else with a part in RAM."""
    return row.offload.decode if row.offload else row.decode


def about(value: float | None) -> str:
    return MISSING if value is None else f"~{rough(value)}"


def rate_text(rate: Rate | None) -> str:
    return about(rate.tok_s if rate else None)


def range_text(rate: Rate | None) -> str:
    return f"{rough(rate.low)}-{rough(rate.high)}" if rate else MISSING


def per_stream(row: Prediction) -> Rate | None:
    rate, streams = best_decode(row), row.job.batch
    return rate and Rate(rate.tok_s / streams, rate.low / streams, rate.high / streams, rate.bound)


def bar_text(rate: Rate, top: float, width: int, marks: str) -> str:
    """A bar drawn with three `marks`: for what lies below the range, the range, and the prediction."""
    low, middle, high = (
        min(width, max(1, round(width * end / top))) for end in (rate.low, rate.tok_s, rate.high)
    )
    bar = marks[0] * low + marks[1] * (high - low)
    return bar[: middle - 1] + marks[2] + bar[middle:]


def _cost_text(row: Prediction, tariff: RunningCosts) -> str:
    per_million = row.usd_per_million(tariff)
    parts = (
        f"{about(row.tok_s_per_watt)} tok/s per W" if row.tok_s_per_watt else None,
        f"{about(row.tok_s_per_usd)} per $" if row.tok_s_per_usd else None,
        f"{about(per_million)} $/Mtok at {price_text(row)}" if per_million else "no price known",
    )
    return ", ".join(filter(None, parts))


def ttft_text(row: Prediction) -> str:
    return MISSING if row.ttft_s is None else f"~{rough(row.ttft_s)} s"


def price_text(row: Prediction) -> str:
    card = row.card
    if card.hourly_usd is not None:
        return f"${row.count * card.hourly_usd:,.2f}/h"
    return MISSING if row.price_usd is None else f"${row.price_usd:,.0f} ({card.price_year or 'yours'})"


def job_text(report: FitReport) -> str:
    job = report.job
    subject = " ".join([report.model, ", ".join(report.quants)]) if report.model else "well-known models"
    engines = ", ".join(dict.fromkeys(row.job.engine for row in report.rows)) or job.engine
    return f"{subject.strip()}, context {job.context:,}, batch {job.batch}, KV {report.kv}, {engines}"


def host_text(host: Host) -> str:
    return f"Offload counts on {gib(host.ram_bytes)} GiB of RAM, read at {host.ram_bandwidth / 1e9:.0f} GB/s."


def _first_layers(count: int) -> str:
    return "the first layer" if count == 1 else f"the first {count} layers"


def placement_text(offload: Offload) -> str:
    if offload.cpu_moe:
        return f"the experts of {_first_layers(offload.cpu_moe)} in RAM"
    return f"{counted(offload.gpu_layers, 'layer')} on the GPU and the rest in RAM"


def _offload_text(offload: Offload) -> str:
    return (
        f"{rate_text(offload.decode)} tok/s ({range_text(offload.decode)}), prefill "
        f"{rate_text(offload.prefill)}, with {placement_text(offload)} ({gib(offload.ram_bytes)} GiB); "
        f"{'RAM' if offload.binds == 'ram' else 'the GPU'} binds"
    )


def free_text(row: Prediction) -> str | None:
    if row.free_bytes is None:
        return None
    too_little = ", too little for this" if row.lacks_room_now else ""
    return f"{gib(row.free_bytes)} GiB is free now{too_little}."


def copies_text(row: Choice) -> str:
    each = counted(row.count // row.replicas, "card")
    return (
        f"{row.replicas} copies of the model, each on {each}" if row.replicas > 1 else "one copy of the model"
    )


def memory_text(row: Prediction) -> str:
    use = row.footprint
    return (
        f"~{gib(use.total)} of {gib(row.count * row.card.usable_bytes)} GiB: weights {gib(use.weights)}, "
        f"KV cache {gib(use.kv)}, buffers ~{gib(use.buffers)}"
    )


def misfit_text(row: Prediction) -> str:
    if row.obstacle:
        return "cannot run it"
    ways = [counted(row.fewest_cards, "card")] if row.fewest_cards else []
    ways += [f"context {row.longest_context:,}"] if row.longest_context else []
    ways += [f"{math.ceil(row.ram_needed / GIB):,} GiB of RAM"] if row.ram_needed else []
    return f"needs {' or '.join(ways)}" if ways else "does not fit"


def tariff_text(tariff: RunningCosts) -> str:
    return (
        f"Costs are of generated tokens, busy around the clock for {tariff.years:g} years at rated power and "
        f"${tariff.usd_per_kwh:g}/kWh. A year marks a launch price."
    )


def _per_card(text: Callable[[Card], str]) -> Callable[[Prediction], str]:
    return lambda row: text(row.card)


_SPECS: dict[str, Callable[[Prediction], str]] = {
    "memory": lambda row: (
        f"{f'{row.count} x ' if row.count > 1 else ''}{row.card.memory_bytes / GIB:.0f} GB {row.card.memory}"
    ),
    "bandwidth": _per_card(lambda card: whole(card.bandwidth and card.bandwidth / 1e9, " GB/s")),
    "SMs": _per_card(lambda card: whole(card.sms)),
    "L2 cache": _per_card(lambda card: MISSING if card.l2_bytes is None else f"{card.l2_bytes / 2**20:g} MB"),
    "FP32": _per_card(lambda card: decimal(card.fp32, "FLOP/s")),
    "FP16": _per_card(lambda card: decimal(card.fp16, "FLOP/s")),
    "FP16, FP32 sums": _per_card(lambda card: decimal(card.fp16_fp32_accumulate, "FLOP/s")),
    "INT8": _per_card(lambda card: decimal(card.int8, "OP/s")),
    "power": _per_card(lambda card: whole(card.tdp_w, " W")),
    "NVLink": _per_card(lambda card: "no" if card.nvlink == 0 else decimal(card.nvlink, "B/s")),
    "MIG": _per_card(lambda card: "no" if card.mig_slices == 0 else whole(card.mig_slices, " slices")),
    "decode": lambda row: f"{rate_text(row.decode)} tok/s" if row.fits else misfit_text(row),
    "prefill": lambda row: f"{rate_text(row.prefill)} tok/s" if row.fits else MISSING,
}


def side_by_side(first: Prediction, second: Prediction) -> list[list[str]]:
    return [
        ["each card", first.label, second.label],
        *([name, text(first), text(second)] for name, text in _SPECS.items()),
    ]


def _holds(rate: Rate, other: Rate) -> bool:
    return rate.low <= other.tok_s <= rate.high


def _lead(first: Prediction, second: Prediction, phase: str) -> tuple[Prediction, Prediction, str] | None:
    """The faster, the slower, and by how much, in words. An assumed term names no winner."""
    if getattr(first, phase) is None or getattr(second, phase) is None:
        return None
    slow, fast = sorted((first, second), key=lambda row: getattr(row, phase).tok_s)
    quick, other = getattr(fast, phase), getattr(slow, phase)
    if quick.assumed or other.assumed:
        return fast, slow, "not ranked, since it rests on an assumed term"
    if quick.tok_s < 1.1 * other.tok_s:
        return fast, slow, "about the same on both"
    if _holds(quick, other) and _holds(other, quick):
        return fast, slow, "too close to call"
    unsure = ", though the ranges overlap" if quick.low < other.high else ""
    return fast, slow, f"~{quick.tok_s / other.tok_s:.1f}x faster on {fast.label}{unsure}"


def lead_text(first: Prediction, second: Prediction, phase: str) -> str | None:
    lead = _lead(first, second, phase)
    return lead[2] if lead else None


def _times(first: float | None, second: float | None, what: str) -> str:
    return f" It has {first / second:.1f}x the {what} per card." if first and second else ""


def _why_not(row: Prediction) -> str:
    if row.obstacle:
        return f"{row.label} cannot run it. {row.obstacle}"
    size = row.footprint.total - (row.footprint.buffers if as_choice(row).serving else 0)
    return f"Memory decides: the job takes ~{gib(size)} GiB, and {row.label} {misfit_text(row)}."


def what_matters(first: Prediction, second: Prediction) -> list[str]:
    sentences = [_why_not(row) for row in (first, second) if not row.fits]
    if lead := _lead(first, second, "decode"):
        fast, slow, words = lead
        bounds = {row.decode.bound for row in (fast, slow) if row.decode}
        if bounds == {"compute"}:
            why = "At this batch, FLOP/s matter most." + _times(fast.card.fp16, slow.card.fp16, "FP16 rate")
        else:
            why = f"Each step reads {decimal(fast.step_bytes, 'B')}, so bandwidth matters most."
            why += " Fixed costs per layer limit what it gives." if "overhead" in bounds else ""
            why += _times(fast.card.bandwidth, slow.card.bandwidth, "bandwidth")
        sentences.append(f"Decode is {words}. {why}".replace("It has", f"{fast.card.name} has"))
    if lead := _lead(first, second, "prefill"):
        sentences.append(f"Prefill is {lead[2]}: FLOP/s and SMs matter there.")
    splits = any(row.count > 1 for row in (first, second))
    if splits and first.job.tensor_parallel:
        sentences.append(
            "NVLink matters: under tensor parallelism the cards exchange results twice in every layer."
        )
    elif splits:
        sentences.append("A layer split adds memory, not decode speed, and hardly uses NVLink.")
    caches = [row.card.l2_bytes or 0 for row in (first, second)]
    unused = ["L2 cache"] * (4 * max(caches) < first.step_bytes) + ["NVLink"] * (not splits)
    return [
        *sentences,
        f"{', '.join(unused)}{' and ' if unused else ''}MIG, which divides a card among jobs, will not "
        "change this job's speed.",
    ]


def details(row: Prediction, tariff: RunningCosts) -> list[tuple[str, str]]:
    rows = [
        ("memory", memory_text(row)),
        ("room", f"context up to {whole(row.longest_context)}; fewest cards {whole(row.fewest_cards)}"),
    ]
    if row.decode:
        prefill = f"{rate_text(row.prefill)} tok/s ({range_text(row.prefill)})"
        bound = row.prefill.bound if row.prefill else "unknown"
        rows.append(("prefill", f"{prefill}, {bound}; a full prompt in {ttft_text(row)}"))
        rows.append(("cost", _cost_text(row, tariff)))
    return _how_to_run(as_choice(row)) + rows + [("note", note) for note in row_notes(row)]


def _how_to_run(row: Choice) -> list[tuple[str, str]]:
    rows = []
    if row.offload:
        rows += [("offload", _offload_text(row.offload)), ("flags", row.offload.flags)]
    if row.job.batch > 1 and row.decode:
        rows.append(("each", f"{about(row.stream_tok_s)} tok/s, from {copies_text(row)}"))
    if row.serving and row.serving.most_streams:
        rates = (f"{each.streams:,}: {about(each.stream_tok_s)}" for each in row.serving.by_batch)
        rows.append(("streams", f"up to ~{row.serving.most_streams:,}; tok/s each at {', '.join(rates)}"))
        rows.append(("flags", row.serving.flags))
    return rows


def row_notes(row: Prediction) -> list[str]:
    calibrated = f"Calibrated by {counted(row.calibrated_by, 'measurement')} on this machine."
    return list(filter(None, [free_text(row), calibrated if row.calibrated_by else None, *row.notes]))
