"""Feeds published single-GPU llama.cpp results to the verdict, and lists each one that breaks the rule
"decode is memory-bound, prefill is compute-bound".

Usage: python -m benchmarks.published_verdicts TABLE.csv, with the columns gpu, count, model, quant, test
(tg or pp), tokens and tok_s.
"""

import sys
from collections import Counter
from pathlib import Path

from benchmarks.published import Row, on_card, read_table, shape_of
from gputop_llm.core.roofline.verdict import Roofline, Verdict, from_counting
from gputop_llm.core.units import percent

_EXPECTED = {"decode": "memory", "prefill": "compute"}


def judge(row: Row) -> Verdict:
    roofline = Roofline(on_card(shape_of(row.model, row.quant), row.gpu))
    demand = roofline.decode(1, row.tokens) if row.phase == "decode" else roofline.prefill(row.tokens)
    return from_counting(demand, row.tokens / row.tok_s)


def main(table: Path) -> None:
    rows = [row for row in read_table(table) if row.count == 1 and row.tok_s]
    for phase, expected in _EXPECTED.items():
        judged = [(row, judge(row)) for row in rows if row.phase == phase]
        counts = Counter(verdict.bound for _, verdict in judged)
        print(
            f"{phase}: {len(judged)} rows, " + ", ".join(f"{n} {bound}" for bound, n in counts.most_common())
        )
        for row, verdict in judged:
            if verdict.bound != expected:
                shares = (
                    f"memory {percent(verdict.memory_fraction)}, compute {percent(verdict.compute_fraction)}"
                )
                why = shares if verdict.evidence else "not in the device table"
                print(f"  {row.gpu}, {row.model} {row.quant}, {row.tokens} tokens: {verdict.bound} ({why})")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
