"""A bench as JSON, CSV, Markdown and plain text. Programs rely on the keys: add, never rename."""

import msgspec

from gputop_llm.core.folds.bench import BenchSnapshot, measurements
from gputop_llm.core.folds.bench_row import PhaseResult, Row
from gputop_llm.core.folds.bench_winners import Winner, winners
from gputop_llm.core.sweep import Limits
from gputop_llm.core.text import one_line
from gputop_llm.reports.formats import Json, aligned, csv_text, json_text, markdown_inline, markdown_table
from gputop_llm.reports.run_json import model_json
from gputop_llm.reports.words import bench as report
from gputop_llm.reports.words.bench_check import check_json
from gputop_llm.reports.words.server_advice import bench_advice

SUFFIXES = (".json", ".csv", ".md")


def _phase(result: PhaseResult) -> Json:
    phase = result.phase
    return {
        "tok_s": result.total.value,
        "tok_s_stdev": result.total.stdev,
        "tok_s_samples": list(result.total.samples),
        "tok_s_per_stream": result.per_stream.value,
        "bound": phase.verdict.bound,
        "ceiling_fraction": phase.verdict.ceiling_fraction,
        "evidence": phase.verdict.evidence,
        "tied_with": phase.verdict.tied_with,
        "memory_fraction": phase.verdict.memory_fraction,
        "compute_fraction": phase.verdict.compute_fraction,
        "power_w": phase.conditions.power_w,
        "joules_per_token": phase.joules_per_token,
    }


def _row(row: Row) -> Json:
    return msgspec.structs.asdict(row.cell) | {
        "repeats": row.repeats,
        "prefill": _phase(row.prefill),
        "decode": _phase(row.decode),
        "ttft_s": row.ttft.median_s,
        "ttft": msgspec.structs.asdict(row.ttft),
        "time_per_token": msgspec.structs.asdict(row.per_token),
        "requests_per_s": row.requests_per_s.value,
        "goodput_per_s": row.goodput.value,
        "server_decode_tok_s": row.server_tok_s,
        "prefilled_tokens": row.prefilled_tokens,
        "generated_tokens": row.generated_tokens,
        "failed_requests": row.failed_requests,
        "estimated": row.estimated,
        "peak_memory_bytes": row.peak_memory_bytes,
        "warnings": list(row.warnings),
        "error": row.error,
    }


def _added_keys(row: Row) -> Json:
    """Newer than the first release. They end a CSV line, so that no earlier column moves."""
    return {"torch_peak_bytes": row.torch_peak_bytes}


def _curve(curve: list[Row], limits: Limits) -> Json:
    turn = report.turning_point(curve)
    largest = report.largest_within(curve, limits) if limits != Limits() else None
    cell = curve[0].cell
    return {
        "prompt_tokens": cell.prompt_tokens,
        "gen_tokens": cell.gen_tokens,
        "depth": cell.depth,
        "settings": dict(curve[0].variant),
        "compute_bound_from_batch": turn and turn.cell.batch,
        "largest_batch": largest.cell.batch if largest and not cell.rate else None,
        "highest_rate": largest and largest.cell.rate,
    }


def _winner(winner: Winner) -> Json:
    return {
        "cell": winner.row.cell.label,
        "phase": winner.phase,
        "settings": dict(winner.row.variant),
        "tok_s": winner.tok_s,
        "ratio": winner.ratio,
        "clear": winner.clear,
    }


def bench_json(bench: BenchSnapshot) -> Json:
    limits = bench.start.limits if bench.start else Limits()
    return {
        "kind": "bench",
        "model": model_json(bench.model, bench.start.load.model if bench.start else None),
        "setup": report.setup(bench),
        "limits": msgspec.structs.asdict(limits),
        "rows": [_row(row) | _added_keys(row) | {"settings": dict(row.variant)} for row in bench.rows],
        "curves": [_curve(curve, limits) for curve in report.load_curves(bench.rows)],
        "winners": [_winner(winner) for winner in winners(bench.rows)],
        "conclusion": report.conclusion(bench),
        "advice": [advice.to_json() for advice in bench_advice(bench)],
        **check_json(bench),
        "calibration": msgspec.to_builtins(measurements(bench)),
        "interrupted": bench.stopped,
        "error": bench.failure and bench.failure.message,
    }


def _flat(fields: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{name}_")
        else:
            flat[prefix + name] = " ".join(map(str, value)) if isinstance(value, list) else value
    return flat


def _csv(bench: BenchSnapshot) -> str:
    """Every line carries the set-up, so that the lines of several files can be pooled."""
    setup = {name: value for name, value in report.setup(bench).items() if name != "repeats"}
    newer = {name: setup.pop(name) for name in ("prefill_threads", "chunk", "flash_attn", "cpu_moe")}
    ends = [_added_keys(row) | newer | dict(row.variant) for row in bench.rows]
    return csv_text(
        [_flat(_row(row)) | setup | {"schema": 1} | end for row, end in zip(bench.rows, ends, strict=True)]
    )


def _tables(bench: BenchSnapshot) -> dict[str, list[list[str]]]:
    numbers = [str(position) for position in range(1, len(bench.rows) + 1)]
    parts = {title: {"#": numbers} | report.table(bench.rows, only) for title, only in report.PARTS.items()}
    return {
        title: [list(part), *map(list, zip(*part.values(), strict=True))] for title, part in parts.items()
    }


def _setup_rows(bench: BenchSnapshot) -> list[list[str]]:
    given = {name: value for name, value in report.setup(bench).items() if value or name == "driver"}
    return [[name.replace("_", " "), report.setting_text(value)] for name, value in given.items()]


def _markdown(bench: BenchSnapshot) -> str:
    def bullets(lines: list[str]) -> str:
        return "\n".join(f"- {markdown_inline(line)}" for line in lines)

    parts = [
        "# Speed check",
        bullets([*report.conclusion(bench), *report.remarks(bench)]),
        *(f"## {title}\n\n{markdown_table(rows, 0)}" for title, rows in _tables(bench).items()),
        "## Set-up",
        markdown_table([["setting", "value"], *_setup_rows(bench)], 2),
        "## What the figures include",
        markdown_table([["figure", "meaning"], *report.INCLUDES], 2),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def bench_file(bench: BenchSnapshot, suffix: str) -> str:
    if suffix == ".json":
        return json_text(bench_json(bench)) + "\n"
    return _csv(bench) if suffix == ".csv" else _markdown(bench)


def bench_text(bench: BenchSnapshot) -> str:
    lines = [one_line(report.headline(bench))]
    for title, rows in _tables(bench).items():
        lines += ["", title, *aligned(rows, 0)]
    lines += ["", *aligned([list(row) for row in report.INCLUDES], 2)]
    return "\n".join(
        [*lines, "", *map(one_line, [*report.conclusion(bench), *report.remarks(bench)])]
    ).rstrip()
