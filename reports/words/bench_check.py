"""A bench against limits of its own, with no baseline."""

from gputop_llm.core.folds.bench import BenchSnapshot
from gputop_llm.core.folds.bench_row import Row
from gputop_llm.core.sweep import Limits
from gputop_llm.core.text import one_line
from gputop_llm.core.units import counted
from gputop_llm.reports.formats import Json


def _shortfalls(row: Row, limits: Limits) -> list[str]:
    """What was not measured meets no limit."""
    if row.error or not row.repeats:
        return ["not measured"]
    found = [f"{counted(row.failed_requests, 'request')} failed"] if row.failed_requests else []
    ttft_s, tok_s = row.ttft.p95_s, row.decode.per_stream.value
    if not Limits(max_ttft_s=limits.max_ttft_s).met_by(ttft_s, tok_s):
        over = f"--max-ttft {limits.max_ttft_s:g}"
        found.append(
            f"no time for {over}" if ttft_s is None else f"a p95 TTFT of {ttft_s:.4g} s is over {over}"
        )
    if not Limits(min_tok_s=limits.min_tok_s).met_by(ttft_s, tok_s):
        under = f"--min-tok-s {limits.min_tok_s:g}"
        found.append(
            f"no rate for {under}" if tok_s is None else f"{tok_s:.5g} tok/s a stream is under {under}"
        )
    return found


def misses(bench: BenchSnapshot) -> list[str]:
    """A line for each cell that does not meet the limits."""
    if bench.start is None or bench.start.limits == Limits():
        return []
    if not bench.rows:
        return ["No cell was measured."]
    cells = ((row.cell.label, _shortfalls(row, bench.start.limits)) for row in bench.rows)
    return [f"{label}: {'; '.join(found)}." for label, found in cells if found]


def check_json(bench: BenchSnapshot) -> Json:
    has_limits = bench.start is not None and bench.start.limits != Limits()
    missed = misses(bench)
    return {"passed": not missed if has_limits else None, "misses": missed}


def check_text(bench: BenchSnapshot) -> str:
    missed = misses(bench)
    if not missed:
        return "PASS: every cell meets the limits."
    heading = f"FAIL: the limits are missed in {len(missed)} of {counted(len(bench.rows), 'cell')}."
    return "\n".join([heading, *(f"  {one_line(line)}" for line in missed)])
