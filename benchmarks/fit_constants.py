"""Fits the estimator's constants, and judges them with each GPU left out of the fit that predicts it.

Usage: python -m benchmarks.fit_constants MAY_2024.csv CURRENT.csv EXPERTS.csv MODELS [--write]
MODELS is a folder with MODEL-QUANT.gguf for the models of EXPERTS.csv; only their headers are read.
It exits with 1 if a target is missed. --write renews core/fit/speed_constants.py.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from benchmarks import fit_extras
from benchmarks.published import Row, errors_text, reach_of, read_table, shape_of
from gputop_llm.core.fit.calibration import Calibration, Measurement, calibrate
from gputop_llm.core.fit.cards import Card
from gputop_llm.core.fit.estimate import Constants, Decode, Offloading, Prefill
from gputop_llm.core.fit.footprint import Job
from gputop_llm.core.fit.prediction import Predictor, constants_for
from gputop_llm.core.fit.ranges import lacks_tensor_cores, together

# No kernel reads its weights at more than this share of the nominal bandwidth.
_BEST_EFFICIENCY = 0.96
# A range holds this share of the errors, so that it holds 80% of new measurements with a margin.
_HELD = 0.93
# These speed up with the prompt's length, unlike every other series. They are judged, but not fitted.
_ANOMALOUS = {
    ("A100 SXM 80GB", "Llama 3 8B", "F16"),
    ("L40S", "Llama 3 8B", "F16"),
    ("A40", "Llama 3 70B", "Q4_K_M"),
}
_CURRENT = ("llamacpp", "llamacpp-no-fa")
_TARGETS = {"decode": 0.07, "prefill": 0.15}

Table = dict[str, Constants]


@cache
def _predictor(model: str, quant: str, tokens: int, engine: str) -> Predictor:
    return Predictor(shape_of(model, quant), quant, Job(tokens, engine=engine))


def predictor(row: Row) -> Predictor:
    return _predictor(row.model, row.quant, row.tokens, row.engine)


def _family(row: Row) -> str:
    return "apple" if row.card.vendor == "Apple" else "current" if row.engine in _CURRENT else row.engine


def _solve(
    rows: Sequence[Row], kind: type, free: Sequence[str], given: dict[str, float] | None = None
) -> tuple:
    """Least squares on log time, with a loss that lets an odd card stay odd."""
    start = kind(**given or {})
    terms = np.array([predictor(row).terms(row.card)[kind is Prefill] for row in rows])
    shares = terms * np.array([row.tok_s / (row.tokens if kind is Prefill else 1) for row in rows])[:, None]
    chosen = shares[:, [kind._fields.index(name) for name in free]]
    scale = chosen.max(0) + 1e-30
    lowest = np.array([1 / _BEST_EFFICIENCY if name == "weights" else 0 for name in free]) * scale
    found = least_squares(
        lambda x: np.log(chosen / scale @ x + shares @ start + 1e-9),
        lowest + 0.2,
        bounds=(lowest, np.inf),
        loss="soft_l1",
        f_scale=0.1,
    ).x
    return start._replace(
        **{
            name: float(f"{value:.4g}") if value > 1e-7 else 0
            for name, value in zip(free, found / scale, strict=True)
        }
    )


def fit(rows: Sequence[Row]) -> Table:
    """Without the ranges. Where a table cannot tell a constant, it is borrowed from one that can."""

    def of(family: str, phase: str) -> list[Row]:
        usable = (row for row in rows if row.count == 1 and (_family(row), row.phase) == (family, phase))
        return [
            row for row in usable if phase == "decode" or (row.gpu, row.model, row.quant) not in _ANOMALOUS
        ]

    old = _solve(of("llamacpp-2024", "decode"), Decode, ("weights", "hbm_weights", "kv", "layer_us"))
    old_prefill = _solve(of("llamacpp-2024", "prefill"), Prefill, Prefill._fields)
    new = _solve(of("current", "decode"), Decode, ("weights", "arithmetic", "layer_us"), {"kv": old.weights})
    new_prefill = _solve(of("current", "prefill"), Prefill, ("tensor", "arithmetic", "scores", "layer_us"))
    exllama = _solve(
        of("exllamav2", "decode"),
        Decode,
        ("weights", "layer_us"),
        {"kv": new.kv, "arithmetic": new.arithmetic},
    )
    apple = _solve(of("apple", "decode"), Decode, ("weights", "kv", "arithmetic", "layer_us"))
    apple_prefill = _solve(of("apple", "prefill"), Prefill, ("tensor", "scores", "unpacking"))
    sets = {
        "llamacpp": (new, new_prefill, old_prefill),
        "llamacpp-no-fa": (new._replace(kv=old.kv), new_prefill, old_prefill),
        "llamacpp-2024": (old, old_prefill, old_prefill),
        "exllamav2": (exllama, old_prefill, old_prefill),
        "apple": (apple, apple_prefill, apple_prefill),
    }
    return {name: Constants(*constants, 1, 1, 1) for name, constants in sets.items()}


def fit_overlaps(rows: Sequence[Row], table: Table) -> dict[bool, float]:
    """By whether each card holds few layers."""

    def best(split: Sequence[Row]) -> float:
        def error(share: float) -> float:
            return sum(abs(np.log(ratio(row, table, share))) for row in split)

        return round(float(min(np.arange(0, 1.01, 0.05), key=error)), 2)

    splits = [row for row in rows if row.count > 1 and row.phase == "prefill"]
    return {
        shallow: best([row for row in splits if _is_shallow(row) == shallow]) for shallow in (True, False)
    }


def _is_shallow(row: Row) -> bool:
    return predictor(row).is_shallow(row.count)


def ratio(row: Row, table: Table, overlap: float = 0, scale: Calibration | None = None) -> float:
    """Predicted over measured, by the product's own arithmetic."""
    constants = constants_for(row.card, row.engine, table)
    step_s, prefill_s = predictor(row).seconds(
        row.card, row.count, constants, scale or Calibration(), overlap
    )
    return (1 / step_s if row.phase == "decode" else row.tokens / prefill_s) / row.tok_s


def _reach(ratios: Sequence[float]) -> float:
    return reach_of(ratios, _HELD)


def _sets_ranges(row: Row) -> bool:
    """A split, or a card without tensor cores, has a doubt of its own."""
    return row.count == 1 and not lacks_tensor_cores(row.card)


def _range_group(row: Row) -> tuple[str, str, bool]:
    return _family(row), row.phase, row.phase == "decode" and row.card.memory == "HBM"


def rule_of_thumb(row: Row) -> float:
    shape = shape_of(row.model, row.quant)
    return 0.55 * row.card.bandwidth / (shape.multiplied.bytes + shape.lookup.bytes) / row.tok_s


def judge(rows: Sequence[Row], unseen: dict[Row, float]) -> bool:
    """A row's range, too, comes from the errors of the other GPUs alone."""
    met = True
    print(
        "| Results | Phase | Cells | Error: median / p90 / worst | Rule of thumb | In range "
        "|\n|---|---|--:|--:|--:|--:|"
    )
    groups: dict[str, Callable[[Row], bool]] = {
        "current llama.cpp": lambda row: _family(row) == "current",
        "llama.cpp of May 2024": lambda row: _family(row) == "llamacpp-2024" and row.count == 1,
        "the same, 2 to 8 cards": lambda row: row.count > 1,
        "the same, Apple": lambda row: _family(row) == "apple",
        "ExLlamaV2": lambda row: row.engine == "exllamav2",
    }
    for position, (name, belongs) in enumerate(groups.items()):
        for phase, target in _TARGETS.items():
            if own := [row for row in rows if belongs(row) and row.phase == phase]:
                held = np.mean(
                    [abs(np.log(unseen[row])) <= np.log(_reach_without(row, rows, unseen)) for row in own]
                )
                median, text = errors_text([unseen[row] for row in own])
                thumb = errors_text(list(map(rule_of_thumb, own)))[1] if phase == "decode" else ""
                print(f"| {name} | {phase} | {len(own)} | {text} | {thumb} | {held:.0%} |")
                met &= position > 1 or (median <= target and held >= 0.8)
    return met


def _reach_without(row: Row, rows: Sequence[Row], unseen: dict[Row, float]) -> float:
    others = [
        unseen[each]
        for each in rows
        if _sets_ranges(each) and each.gpu != row.gpu and _range_group(each) == _range_group(row)
    ]
    doubts = predictor(row).doubts(row.card, row.count, False)
    side = "slower" if unseen[row] > 1 else "faster"
    factors = [getattr(doubt, side) for doubt in doubts if doubt.decode or row.phase == "prefill"]
    return together(_reach(others), factors)


def calibrated_ratios(rows: Sequence[Row], tables: dict[str, Table], quants: Sequence[str]) -> list[float]:
    """Each GPU's 8B runs of 512 tokens calibrate the rest of its cells."""
    decodes = [row for row in rows if (_family(row), row.phase, row.count) == ("llamacpp-2024", "decode", 1)]
    ratios = []
    for gpu in {row.gpu for row in decodes}:
        own = [row for row in decodes if row.gpu == gpu]
        seen = [row for row in own if (row.model, row.tokens) == ("Llama 3 8B", 512) and row.quant in quants]
        runs = [
            Measurement(
                gpu, "", None, "", 32, 8, predictor(row).step, row.tok_s, predictor(row).prompt, 0, None
            )
            for row in seen
        ]
        if len(runs) == len(quants):
            scale = calibrate(runs, tables[gpu]["llamacpp-2024"], own[0].card, own[0].card.bandwidth)
            ratios += [
                ratio(row, tables[gpu], scale=scale)
                for row in own
                if row.quant not in quants or row.model != "Llama 3 8B"
            ]
    print(
        f"Calibrated by 8B {' and '.join(quants)}, the GPU's other models: {errors_text(ratios)[1]} over "
        f"{len(ratios)} cells"
    )
    return ratios


def fits_wrongly(rows: Sequence[Row]) -> list[Row]:
    cells = [row for row in rows if row.card and row.card.vendor == "NVIDIA"]
    wrong = [
        row
        for row in cells
        for engine in ("llamacpp-2024", "llamacpp")
        if predictor(row._replace(engine=engine)).predict(row.card, row.count).fits != (row.tok_s is not None)
    ]
    failed = sum(row.tok_s is None for row in cells)
    print(f"Fit: {len(set(wrong))} wrong of {len(cells)} NVIDIA cells, {failed} of them out of memory")
    return wrong


def write(table: Table, overlaps: dict[bool, float], offloading: Offloading, calibrated: float) -> None:
    file = Path(__file__).parents[1] / "core/fit/speed_constants.py"
    file.write_text(
        '"""Written by benchmarks/fit_constants.py. docs/fit.md gives the evidence."""\n\n'
        "from gputop_llm.core.fit.estimate import Constants, Decode, Extras, Offloading, Prefill\n\n"
        f"CONSTANTS = {table}\nPIPELINE_OVERLAP = {overlaps[True]}\n"
        f"DEEP_PIPELINE_OVERLAP = {overlaps[False]}\nOFFLOADING = {offloading}\n"
        f"CALIBRATED_RANGE = {calibrated}\n"
    )
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", file], check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs=2, type=Path)
    parser.add_argument("experts", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    old, new = map(read_table, args.tables)
    rows = [row for row in (*old, *new) if row.card and row.tok_s]

    @cache
    def without(card: Card) -> Table:
        return fit([row for row in rows if row.card != card])

    tables = {row.gpu: without(row.card) for row in rows}
    overlaps = {
        gpu: fit_overlaps([row for row in rows if row.gpu != gpu], tables[gpu])
        for gpu in {row.gpu for row in rows if row.count > 1}
    }
    unseen = {
        row: ratio(row, tables[row.gpu], overlaps[row.gpu][_is_shallow(row)] if row.count > 1 else 0)
        for row in rows
    }
    met = judge(rows, unseen)

    def reach(*group: object) -> float | None:
        ratios = [unseen[row] for row in rows if _sets_ranges(row) and _range_group(row) == group]
        return _reach(ratios) if ratios else None

    table = fit(rows)
    for name, constants in table.items():
        family = "current" if name in _CURRENT else name
        table[name] = constants._replace(
            decode_range=reach(family, "decode", False),
            hbm_decode_range=reach(family, "decode", True) or reach("current", "decode", True),
            prefill_range=reach(family, "prefill", False) or reach("llamacpp-2024", "prefill", False),
        )
    results = fit_extras.read_results(args.experts, args.models)
    judged = fit_extras.Judged(results, without)
    met &= judged.report(table)
    ranges = {"extras_decode_range": judged.reach("decode"), "extras_prefill_range": judged.reach("prefill")}
    table = {name: each._replace(**ranges) for name, each in fit_extras.with_extras(results, table).items()}
    offloading = fit_extras.fit_offloading(results, table)._replace(decode_range=judged.reach("decode", True))
    fit_extras.report_fitted(results, table, offloading)
    seen = (["Q4_K_M"], ["Q4_K_M", "F16"])
    calibrated = _reach([each for quants in seen for each in calibrated_ratios(rows, tables, quants)])
    met &= not fits_wrongly(old)
    if args.write:
        write(table, fit_overlaps(rows, table), offloading, calibrated)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
