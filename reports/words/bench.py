"""A bench's results as a table, as curves and as sentences, for the screen and every export."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Literal, NamedTuple

from msgspec.structs import replace

from gputop_llm.core.folds.bench import BenchSnapshot
from gputop_llm.core.folds.bench_row import PhaseResult, Row
from gputop_llm.core.folds.bench_winners import Winner, winners
from gputop_llm.core.sweep import Cell, Limits
from gputop_llm.core.units import MISSING, clock, decimal, duration, number, percent
from gputop_llm.core.variants import TENSOR_PARALLEL, Variant, as_flags
from gputop_llm.reports.words.counts import count_caveat
from gputop_llm.reports.words.explain import short_label
from gputop_llm.reports.words.server_advice import bench_advice

INCLUDES = (
    ("prefill", "new prompt tokens of all streams / time until each has a token"),
    ("decode", "later tokens of all streams / time from the first token to the last"),
    ("stream", "one stream's decode rate; pp/stream is the same for prefill"),
    ("±", "one standard deviation over the repeats"),
    ("TTFT", "request to first token, median; includes a server's queue and network"),
    ("ITL", "time from a stream's token to its next, median"),
    ("req/s", "finished requests / the whole time; good/s counts those within limits"),
    ("memory", "the most that the process held on its devices, with the cell's cache"),
    ("torch", "ExLlamaV2 only: the most that torch's allocator held, by its count"),
    ("W, J/tok", "whole-device power during decode, idle draw included"),
    ("left out", "loading, warm-up, filling the depth, and a local engine's tokenizer"),
)


class Column(NamedTuple):
    name: str
    text: Callable[[Row], str]


def _rate(row: Row, result: PhaseResult) -> str:
    value, spread = result.total.value, result.total.spread
    mark = "~" if row.estimated and value else ""
    return mark + number(value) + ("" if spread is None else f" ±{spread:.0%}")


def _bound(result: PhaseResult) -> str:
    verdict = result.phase.verdict
    if verdict.bound == "unknown":
        return MISSING
    return f"{short_label(verdict)} {percent(verdict.ceiling_fraction)}"


def _settings(row: Row) -> str:
    values = [str("all" if value is None else value) for _, value in row.variant]
    return (" " if "gpu_split" in dict(row.variant) else ",").join(values) or MISSING


_COLUMNS = (
    Column("settings", _settings),
    Column("in", lambda row: f"{row.cell.prompt_tokens:,}"),
    Column("out", lambda row: f"{row.cell.gen_tokens:,}"),
    Column("depth", lambda row: f"{row.cell.depth:,}"),
    Column("batch", lambda row: f"{row.cell.batch:,}"),
    Column("rate", lambda row: f"{row.cell.rate:g}" if row.cell.rate else MISSING),
    Column("prefill", lambda row: _rate(row, row.prefill)),
    Column("pp/stream", lambda row: number(row.prefill.per_stream.value)),
    Column("pp bound", lambda row: _bound(row.prefill)),
    Column("decode", lambda row: _rate(row, row.decode)),
    Column("stream", lambda row: number(row.decode.per_stream.value)),
    Column("server's", lambda row: number(row.server_tok_s)),
    Column("bound", lambda row: _bound(row.decode)),
    Column("TTFT", lambda row: duration(row.ttft.median_s)),
    Column("TTFT p95", lambda row: duration(row.ttft.p95_s)),
    Column("TTFT p99", lambda row: duration(row.ttft.p99_s)),
    Column("ITL", lambda row: duration(row.per_token.median_s)),
    Column("ITL p95", lambda row: duration(row.per_token.p95_s)),
    Column("ITL p99", lambda row: duration(row.per_token.p99_s)),
    Column("req/s", lambda row: number(row.requests_per_s.value)),
    Column("good/s", lambda row: number(row.goodput.value)),
    Column("memory", lambda row: decimal(row.peak_memory_bytes, "B")),
    Column("torch", lambda row: decimal(row.torch_peak_bytes, "B")),
    Column("W", lambda row: number(row.decode.phase.conditions.power_w)),
    Column("J/tok", lambda row: number(row.decode.phase.joules_per_token)),
)
AXES = ("settings", "in", "out", "depth", "batch", "rate")
# The whole table in parts that each fit 80 columns beside the axes.
PARTS = {
    "Decode": ("decode", "stream", "server's", "bound", "req/s", "good/s"),
    "Prefill": ("prefill", "pp/stream", "pp bound"),
    "Latency": ("TTFT", "TTFT p95", "TTFT p99", "ITL", "ITL p95", "ITL p99"),
    "Cost": ("memory", "torch", "W", "J/tok"),
}
_WHEN_PRESENT = ("settings", "rate", "server's", "good/s", "torch")


def table(rows: Iterable[Row], only: Iterable[str] | None = None) -> dict[str, list[str]]:
    """By column. With `only`, those columns and the axes."""
    wanted, listed = None if only is None else (*AXES, *only), list(rows)
    texts = {c.name: [c.text(row) for row in listed] for c in _COLUMNS if wanted is None or c.name in wanted}
    return {
        name: cells for name, cells in texts.items() if name not in _WHEN_PRESENT or set(cells) - {MISSING}
    }


def curves(rows: Iterable[Row], axis: Literal["batch", "depth", "rate"]) -> list[list[Row]]:
    """The measured rows that differ only in `axis`, in its order; the longest curve first."""
    families: dict[tuple[Cell, Variant], list[Row]] = {}
    for row in rows:
        if row.decode.total.value and (axis == "depth" or bool(row.cell.rate) == (axis == "rate")):
            others = replace(row.cell, depth=0) if axis == "depth" else replace(row.cell, batch=1, rate=None)
            families.setdefault((others, row.variant), []).append(row)
    ordered = (sorted(family, key=lambda row: getattr(row.cell, axis)) for family in families.values())
    return sorted(ordered, key=len, reverse=True)


def load_curves(rows: Iterable[Row]) -> list[list[Row]]:
    return curves(rows, "rate") or curves(rows, "batch")


def turning_point(curve: list[Row]) -> Row | None:
    """The first row that is compute-bound after one that is held by something else."""
    for before, row in pairwise(curve):
        if row.decode.phase.verdict.bound == "compute" and before.decode.phase.verdict.bound in (
            "memory",
            "overhead",
        ):
            return row
    return None


def largest_within(curve: list[Row], limits: Limits) -> Row | None:
    """By the 95th percentile of the time to first token, and the mean rate of a stream."""
    met = [
        r for r in curve if not r.failed_requests and limits.met_by(r.ttft.p95_s, r.decode.per_stream.value)
    ]
    return met[-1] if met else None


def load_name(cell: Cell) -> str:
    return f"{cell.rate:g} requests/s" if cell.rate else f"batch {cell.batch}"


def _lengths(row: Row) -> str:
    return row.cell.label.rpartition(", ")[0] + (f" with {as_flags(row.variant)}" if row.variant else "")


def _about_winner(winner: Winner) -> str:
    first, second = as_flags(winner.row.variant), as_flags(winner.runner_up.variant)
    doubt = "" if winner.clear else " Noise may explain that: raise --repeat, or use `tune`."
    return (
        f"At {winner.row.cell.label}, {first} {'wins' if winner.clear else 'leads'} {winner.phase} with "
        f"{number(winner.tok_s)} tok/s, {winner.ratio:.2f}x the rate of {second}.{doubt}"
    )


def _about_load(curve: list[Row]) -> str:
    first, best = curve[0], max(curve, key=lambda row: row.decode.total.value or 0)
    if best is first:
        return f"At {_lengths(first)}, nothing decodes faster than {load_name(first.cell)}."
    gain = (best.decode.total.value or 0) / (first.decode.total.value or 1)
    sentence = (
        f"At {_lengths(first)}, {load_name(best.cell)} decodes {gain:.1f}x the tokens of "
        f"{load_name(first.cell)}, at {number(best.decode.per_stream.value)} tok/s a stream."
    )
    bounds = {row.decode.phase.verdict.bound for row in curve}
    if turn := turning_point(curve):
        return f"{sentence} It turns compute-bound at {load_name(turn.cell)}."
    return (
        f"{sentence} It stays {bounds.pop()}-bound."
        if len(bounds) == 1 and "unknown" not in bounds
        else sentence
    )


def _about_limits(curve: list[Row], limits: Limits) -> str:
    asked = " and ".join(filter(None, (
        f"a p95 TTFT of {duration(limits.max_ttft_s)}" if limits.max_ttft_s else None,
        f"{number(limits.min_tok_s)} tok/s a stream" if limits.min_tok_s else None,
    )))  # fmt: skip
    row = largest_within(curve, limits)
    if row is None:
        return f"At {_lengths(curve[0])}, not even {load_name(curve[0].cell)} meets {asked}."
    tried = ", the largest measured" if row is curve[-1] else ""
    return f"At {_lengths(row)}, the most that meets {asked} is {load_name(row.cell)}{tried}."


def conclusion(bench: BenchSnapshot) -> list[str]:
    limits, loads = bench.start.limits if bench.start else Limits(), load_curves(bench.rows)
    sweeps = [curve for curve in loads if len(curve) > 1]
    sentences = [_about_limits(curve, limits) for curve in sweeps or loads] if limits != Limits() else []
    sentences += map(_about_winner, winners(bench.rows))
    sentences += [_about_load(curve) for curve in sweeps[:3]]
    for shallow, *_, deep in [curve for curve in curves(bench.rows, "depth") if len(curve) > 1][:1]:
        kept = (deep.decode.total.value or 0) / (shallow.decode.total.value or 1)
        sentences.append(
            f"At depth {deep.cell.depth:,}, decode runs at {percent(kept)} of its rate at depth "
            f"{shallow.cell.depth:,}."
        )
    return sentences + [advice.text for advice in bench_advice(bench)]


def remarks(bench: BenchSnapshot) -> list[str]:
    """Failures, then warnings; each once, with the numbers of its cells."""
    cells: dict[str, list[str]] = {}
    for kind in (lambda row: [row.error] if row.error else [], lambda row: row.warnings):
        for position, row in enumerate(bench.rows, 1):
            for text in kind(row):
                cells.setdefault(text, []).append(str(position))
    unused_gpu = bench.model.unused_gpu if bench.model else None
    failure = bench.failure.message if bench.failure else None
    names = [f"--{name.replace('_', '-')}" for row in bench.rows[:1] for name, _ in row.variant]
    legend = f"The settings column gives {', '.join(names)}." if names else None
    general = dict.fromkeys([failure, legend, unused_gpu, count_caveat(bench.model), bench.notice])
    return [*filter(None, general), *(f"#{', '.join(numbers)}: {text}" for text, numbers in cells.items())]


def _varies_tensor_parallel(bench: BenchSnapshot) -> bool:
    return any(("gpu_split", TENSOR_PARALLEL) in row.variant for row in bench.rows)


def setup(bench: BenchSnapshot) -> dict[str, object]:
    """Whatever could make two results differ."""
    start, model = bench.start, bench.model
    load = start.load if start else None
    varied = {name: "varied" for row in bench.rows[:1] for name, _ in row.variant}
    return (
        {
            "model": model.name if model else load and load.model,
            "format": model and model.format,
            "bits_per_weight": model and model.shape and model.shape.bits_per_weight,
            "device": model and model.device_names,
            "server": model and model.server and model.server.url,
            "driver": model and model.driver,
            "engine": model and model.title,
            "engine_version": model and model.engine_version,
            "attention": model and model.attention,
            "threads": model and model.threads,
            "kv": load and load.kv,
            "tensor_parallel": load and load.tensor_parallel,
            "gpu_split": ",".join(f"{size:g}" for size in load.gpu_split)
            if load and load.gpu_split
            else None,
            "gpu_layers": load and load.gpu_layers,
            "repeats": start and start.repeats,
            "program_version": start and start.program_version,
            "date": start and start.date,
            "prefill_threads": load and load.prefill_threads,
            "chunk": load and load.chunk,
            "flash_attn": None if load is None or load.flash_attn == "auto" else load.flash_attn,
            "cpu_moe": (load and load.cpu_moe) or None,
        }
        | varied
        | ({"attention": "varied"} if "flash_attn" in varied else {})
        | ({"tensor_parallel": "varied"} if _varies_tensor_parallel(bench) else {})
    )


def setting_text(value: object) -> str:
    return MISSING if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def headline(bench: BenchSnapshot) -> str:
    model = bench.model
    if model is None:
        return bench.start.load.model if bench.start else ""
    return f"{model.name}, {model.precision}, {model.title} on {model.device_names}"


def doing(bench: BenchSnapshot) -> str:
    if bench.current is None:
        return bench.progress.stage if bench.progress else "Starting"
    return f"Cell {bench.current + 1} of {len(bench.rows)}: {bench.rows[bench.current].cell.label}"


def time_left(bench: BenchSnapshot) -> str:
    if bench.left_s is None:
        return bench.progress.amount if bench.progress else ""
    return f"~{clock(bench.left_s)} left"
