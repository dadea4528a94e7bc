"""Feeds published single-GPU llama.cpp results to the verdict, and lists each one that breaks the rule
"decode is memory-bound, prefill is compute-bound".

Usage: python -m benchmarks.published_verdicts TABLE.csv, with the columns gpu, count, model, quant, test
(tg or pp), tokens and tok_s.
"""

import csv
import sys
from collections import Counter
from pathlib import Path

from benchmarks.reference_shapes import llama3_shape
from gputop_llm.core.model import ModelInfo, Placement, Rates, Roofs
from gputop_llm.core.shape import ModelShape
from gputop_llm.core.units import percent
from gputop_llm.core.verdict import Roofline, Verdict, from_counting
from gputop_llm.sensors.catalogue import cards

_OUR_NAMES = {
    "RTX 3080": "RTX 3080 10GB", "H100 PCIe 80GB": "H100 PCIe", "M1 Max": "M1 Max 32-core",
    "M2 Ultra": "M2 Ultra 76-core", "M3 Max": "M3 Max 40-core",
}  # fmt: skip
_EXPECTED = {"tg": ("decode", "memory"), "pp": ("prefill", "compute")}


def on_card(shape: ModelShape, card: str) -> ModelInfo:
    """The whole model on one device of the table. A device that it lacks has no roofs."""
    rates = next((known.rates for known in cards() if known.name == card), Rates())
    place = Placement(card, card, tuple(range(len(shape.layers))), True, Roofs(nominal=rates))
    return ModelInfo("model", "GGUF", "llamacpp", "", "", 8192, shape, (place,))


def judge(row: dict[str, str]) -> Verdict:
    roofline = Roofline(
        on_card(llama3_shape(row["model"], row["quant"]), _OUR_NAMES.get(row["gpu"], row["gpu"]))
    )
    tokens = int(row["tokens"])
    demand = roofline.decode(1, tokens) if row["test"] == "tg" else roofline.prefill(tokens)
    return from_counting(demand, tokens / float(row["tok_s"]))


def main(table: Path) -> None:
    with table.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["count"] == "1" and row["tok_s"] != "oom"]
    for test, (phase, expected) in _EXPECTED.items():
        judged = [(row, judge(row)) for row in rows if row["test"] == test]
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
                print(
                    f"  {row['gpu']}, {row['model']} {row['quant']}, {row['tokens']} tokens: "
                    f"{verdict.bound} ({why})"
                )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
