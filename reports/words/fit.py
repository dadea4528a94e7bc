"""Predictions in words, for the terminal and the screen. Every predicted figure carries a `~`."""

from collections.abc import Callable

from msgspec import Struct

from gputop_llm.core.fit.cards import Card
from gputop_llm.core.fit.footprint import Job
from gputop_llm.core.fit.prediction import Prediction, Rate, RunningCosts
from gputop_llm.core.units import GIB, MISSING, counted, decimal, gib, rough, whole


class FitReport(Struct, frozen=True):
    model: str
    parameters: int
    job: Job
    tariff: RunningCosts
    rows: tuple[Prediction, ...]
    notes: tuple[str, ...] = ()
    active_parameters: int | None = None
    count_caveat: str | None = None
    """What no counting rule covers. It is the first of the notes too."""

    @property
    def ranked(self) -> list[Prediction]:
        """The fastest first, then those that do not fit, the nearest first."""
        return sorted(
            self.rows,
            key=lambda row: (not row.fits, -row.decode.tok_s if row.decode else 0, row.fewest_cards or 99),
        )

    def label(self, row: Prediction) -> str:
        several = len({each.quant for each in self.rows}) > 1
        label = f"{row.label}*" if row.card.is_local else row.label
        return f"{label} {row.quant}" if several else label


def about(value: float | None) -> str:
    return MISSING if value is None else f"~{rough(value)}"


def rate_text(rate: Rate | None) -> str:
    return about(rate.tok_s if rate else None)


def range_text(rate: Rate | None) -> str:
    return f"{rough(rate.low)}-{rough(rate.high)}" if rate else MISSING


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
    job, quants = report.job, ", ".join(dict.fromkeys(row.quant for row in report.rows))
    engines = ", ".join(dict.fromkeys(row.job.engine for row in report.rows))
    return f"{report.model} {quants}, context {job.context:,}, batch {job.batch}, KV {job.kv}, {engines}"


def memory_text(row: Prediction) -> str:
    use = row.footprint
    return (
        f"~{gib(use.total)} of {gib(row.count * row.card.usable_bytes)} GiB: weights {gib(use.weights)}, "
        f"KV cache {gib(use.kv)}, buffers ~{gib(use.buffers)}"
    )


def misfit_text(row: Prediction) -> str:
    ways = [f"{row.fewest_cards} cards"] if row.fewest_cards else []
    ways += [f"context {row.longest_context:,}"] if row.longest_context else []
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


def _lead(first: Prediction, second: Prediction, phase: str) -> tuple[Prediction, Prediction, str] | None:
    """The faster, the slower, and by how much, in words."""
    if getattr(first, phase) is None or getattr(second, phase) is None:
        return None
    slow, fast = sorted((first, second), key=lambda row: getattr(row, phase).tok_s)
    quick, other = getattr(fast, phase), getattr(slow, phase)
    if quick.tok_s < 1.1 * other.tok_s:
        return fast, slow, "about the same on both"
    unsure = ", though the ranges overlap" if quick.low < other.high else ""
    return fast, slow, f"~{quick.tok_s / other.tok_s:.1f}x faster on {fast.label}{unsure}"


def _times(first: float | None, second: float | None, what: str) -> str:
    return f" It has {first / second:.1f}x the {what} per card." if first and second else ""


def what_matters(first: Prediction, second: Prediction) -> list[str]:
    sentences = [
        f"Memory decides: the job takes ~{gib(row.footprint.total)} GiB, and {row.label} {misfit_text(row)}."
        for row in (first, second)
        if not row.fits
    ]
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
    return rows + [("note", note) for note in row_notes(row)]


def row_notes(row: Prediction) -> list[str]:
    if not row.calibrated_by:
        return list(row.notes)
    return [f"Calibrated by {counted(row.calibrated_by, 'measurement')} on this machine.", *row.notes]
