"""Fit the constants of core/fit/serving_speed.py to published vLLM results, and print their errors.

    python -m benchmarks.fit_serving All_results.csv lm-arena-chat.json gpqa.json

The CSV is Plots/All_results.csv of argonne-lcf/LLM-Inference-Bench, and the JSON files are in
public/data/tasks of ml-energy/leaderboard. Each card is judged by a fit that left it out.
"""

import csv
import json
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gputop_llm.core.fit.cards import Card, find_by_name
from gputop_llm.core.fit.footprint import Job
from gputop_llm.core.fit.serving import Server
from gputop_llm.core.fit.serving_speed import FITTED_RANGE, FITTED_STREAMS, Step, link_seconds
from gputop_llm.core.shape import ModelShape
from gputop_llm.models.built_in import DESIGNS, design_header
from gputop_llm.models.formats.served_sizes import served_resize
from gputop_llm.models.outline import outline_of
from gputop_llm.sensors.catalogue import cards

_CARDS = {
    "Nvidia A100 GPU": "A100 SXM 40GB",
    "Nvidia H100 GPU": "H100 SXM",
    "H100": "H100 SXM",
    "B200": "B200",
}
_FORMATS = {"bfloat16": "BF16", "fp8": "FP8", "mxfp4": "MXFP4"}
# The leaderboard gives only the mean length of a reply. The rest of a stream's mean context is assumed.
_PROMPT_TOKENS, _SHARE_OF_REPLY = 500, 0.6


class Cell(NamedTuple):
    card: str
    kinds: tuple[str, ...]
    terms: Step
    link_s: float
    step_s: float


@cache
def _shape(model_id: str, quant: str) -> ModelShape | None:
    name = next((name for name in DESIGNS if name in model_id.lower()), None)
    return outline_of(name, design_header(DESIGNS[name]), served_resize(quant)).shape if name else None


def _cell(
    source: str,
    shape: ModelShape,
    quant: str,
    card: Card,
    ways: int,
    streams: int,
    context: int,
    step_s: float,
) -> Cell:
    # A job's steps attend to half of its context, on average.
    terms = Server(shape, quant, Job(2 * context, engine="vllm")).terms(card, ways, streams)
    kinds = (
        source,
        "experts" if shape.expert_share < 1 else "dense",
        "2 to 8 cards" if ways > 1 else "1 card",
    )
    return Cell(card.name, (*kinds, card.name), terms, link_seconds(shape, streams, card, ways), step_s)


def _argonne(path: Path) -> Iterator[Cell]:
    """Its times are of whole batches, so the predicted prefill, a few percent, is taken off."""
    for row in csv.DictReader(path.read_text().splitlines()):
        if row["Framework"] != "vLLM" or row["Hardware"] not in _CARDS:
            continue
        shape, card = _shape(row["Model"], "BF16"), find_by_name(_CARDS[row["Hardware"]], cards())
        ways, length, streams = (
            int(row[key]) for key in ("Num of Hardware", "Input Output Length", "Batch Size")
        )
        if shape is None:
            continue
        job = Job(2 * length, streams, engine="vllm", tensor_parallel=True)
        predicted = Server(shape, "BF16", job).predict(card, ways)
        if predicted.prefill:  # Otherwise the streams did not all run at once.
            step_s = (float(row["Latency"]) - streams * length / predicted.prefill.tok_s) / length
            yield _cell("Argonne, 2024", shape, "BF16", card, ways, streams, length * 3 // 2, step_s)


def _leaderboard(path: Path) -> Iterator[Cell]:
    for row in json.loads(path.read_text())["configurations"]:
        quant, streams, ways = (
            _FORMATS[row["weight_precision"]],
            round(row["avg_batch_size"]),
            row["num_gpus"],
        )
        shape, card = _shape(row["model_id"], quant), find_by_name(_CARDS[row["gpu_model"]], cards())
        if shape and row["tensor_parallel"] == ways and streams <= FITTED_STREAMS:
            context = round(_PROMPT_TOKENS + _SHARE_OF_REPLY * row["avg_output_len"])
            yield _cell(
                "ML.ENERGY, 2026", shape, quant, card, ways, streams, context, row["median_itl_ms"] / 1e3
            )


def fit(cells: list[Cell]) -> Step:
    """The constants with the least absolute error in the logarithm, by reweighted least squares."""
    terms = np.array([cell.terms for cell in cells])
    link_s, step_s = np.array([(cell.link_s, cell.step_s) for cell in cells]).T
    constants = np.array([1, 1, 30, 50, 20.0])
    for _ in range(200):
        predicted = terms @ constants + link_s
        errors = np.log(step_s / predicted)
        weights = 1 / np.sqrt(np.maximum(abs(errors), 0.01))
        slopes = terms / predicted[:, None]
        constants += np.linalg.lstsq(slopes * weights[:, None], errors * weights, rcond=None)[0] / 2
    return Step(*(float(f"{constant:.4g}") for constant in constants))


def main(table: str, *tasks: str) -> None:
    cells = [*_argonne(Path(table)), *(cell for task in tasks for cell in _leaderboard(Path(task)))]
    without = {card: fit([c for c in cells if c.card != card]) for card in {cell.card for cell in cells}}
    ratios: dict[str, list[float]] = {}
    for cell in cells:
        ratio = cell.step_s / (np.dot(without[cell.card], cell.terms) + cell.link_s)
        for kind in ("all", *cell.kinds):
            ratios.setdefault(kind, []).append(ratio)
    print(f"FITTED = {fit(cells)}\n\n| Results | Cells | Error: median / p90 | In range |\n|---|--:|--:|--:|")
    for kind, each in sorted(ratios.items()):
        median, p90 = np.percentile(abs(np.array(each) - 1), [50, 90])
        inside = np.mean(abs(np.log(each)) <= np.log(FITTED_RANGE))
        print(f"| {kind} | {len(each)} | {median:.1%} / {p90:.0%} | {inside:.0%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
