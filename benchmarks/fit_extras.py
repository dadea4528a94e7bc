"""Fits and judges what experts, recurrent layers and offload add. benchmarks.fit_constants runs it."""

import csv
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.optimize import least_squares

from benchmarks.published import errors_text, reach_of
from gputop_llm.core.fit.calibration import Calibration
from gputop_llm.core.fit.cards import Card, find_by_name
from gputop_llm.core.fit.estimate import CHUNK, Constants, Extras, Offloading
from gputop_llm.core.fit.footprint import Job
from gputop_llm.core.fit.prediction import Predictor, constants_for
from gputop_llm.core.fit.ranges import fitted_reaches, together
from gputop_llm.core.ram_layout import RamLayout
from gputop_llm.core.shape import ModelShape
from gputop_llm.models.built_in import Design, design_header
from gputop_llm.models.outline import local_outline, outline_of, read_outline
from gputop_llm.sensors.catalogue import cards

_HELD = 0.85
_TARGETS = {"decode": 0.10, "prefill": 0.20}
_OFFLOAD_TARGET = 0.20
# A server's row gives no length; its prompts were short.
_SHORT = 256
# No source measured its RAM. Cores read about this share of the modules' nominal rate.
_READ_SHARE = 0.75
# Nominal bytes a second. The DDR4 is taken at its CPU's rated 2933 MT/s, and an unnamed host as the DDR5.
_DDR5_4800_TWO_CHANNELS, _DDR4_2933_FOUR_CHANNELS = 76.8e9, 93.9e9
_NEAREST_FORMAT = {"UD-Q4_K_XL": "Q4_K_M"}
_MISTRAL_SMALL = Design(40, 5120, 32, 8, 128, 32768, 131072, 32768)
_START = Extras(30, 30, 30, 1e8, 20)

Table = dict[str, Constants]


class Result(NamedTuple):
    card: Card
    cards: int
    phase: str
    tokens: int
    predictor: Predictor
    layout: RamLayout | None
    ram_bandwidth: float
    tok_s: float


@cache
def _shape(folder: Path, model: str, quant: str) -> ModelShape:
    """From MODEL-QUANT.gguf in the folder, or else a built-in shape."""
    quant = _NEAREST_FORMAT.get(quant, quant)
    if quant == "F16+MXFP4":
        plain, packed = _shape(folder, model, "F16"), _shape(folder, model, "MXFP4")
        layers = zip(plain.layers, packed.layers, strict=True)
        return replace(plain, layers=tuple(replace(ours, routed=theirs.routed) for ours, theirs in layers))
    file = folder / f"{model}-{quant}.gguf"
    if file.exists():
        return local_outline(file).shape
    is_mistral = model == "mistral-small-24b"
    outline = outline_of(model, design_header(_MISTRAL_SMALL)) if is_mistral else read_outline(model)
    return outline.quantized(quant).shape


def _flag(text: str, name: str) -> int | None:
    match = re.search(rf"{name} (\d+)", text)
    return int(match[1]) if match else None


def _result(row: dict[str, str], folder: Path) -> Result:
    shape, tokens = _shape(folder, row["model"], row["quant"]), int(row["test"][2:] or _SHORT)
    # A job fills its context from empty, so this length has the test's mean depth.
    job = Job(2 * int(row["depth"]) + tokens, chunk=_flag(row["engine"], "-ub") or CHUNK)
    layout = RamLayout(
        _flag(row["offload"], "-ngl") or len(shape.layers) + 1, _flag(row["offload"], "--n-cpu-moe") or 0
    )
    nominal = _DDR4_2933_FOUR_CHANNELS if "4 channels of DDR4" in row["cpu"] else _DDR5_4800_TWO_CHANNELS
    return Result(
        find_by_name(row["gpu"], cards()),
        int(row["count"]),
        "decode" if row["test"].startswith("tg") else "prefill",
        tokens,
        Predictor(shape, row["quant"], job),
        layout if row["offload"] else None,
        _READ_SHARE * nominal,
        float(row["tok_s"]),
    )


def read_results(table: Path, folder: Path) -> list[Result]:
    """Its columns: gpu, count, cpu, model, quant, engine, offload, test (tgN or ppN), depth and tok_s."""
    with table.open(encoding="utf-8-sig", newline="") as file:
        return [_result(row, folder) for row in csv.DictReader(file)]


def ratio(row: Result, table: Table, offloading: Offloading | None = None) -> float:
    """Predicted over measured, by the product's own arithmetic."""
    constants = constants_for(row.card, "llamacpp", table)
    if row.layout and offloading:
        gpu_s, ram_s, prefill_s = row.predictor.offloaded_seconds(
            row.card, row.layout, row.ram_bandwidth, constants, Calibration(), offloading
        )
        step_s = gpu_s + ram_s
    else:
        step_s, prefill_s = row.predictor.seconds(row.card, row.cards, constants, Calibration())
    return (1 / step_s if row.phase == "decode" else row.tokens / prefill_s) / row.tok_s


def _solve(ratios: Callable[[Sequence[float]], list[float]], start: Sequence[float]) -> list[float]:
    found = least_squares(
        lambda x: np.log(ratios(x * start)),
        np.ones(len(start)),
        bounds=(0, np.inf),
        loss="soft_l1",
        f_scale=0.1,
    )
    return [float(f"{value:.3g}") for value in found.x * start]


def with_extras(rows: Sequence[Result], dense: Table) -> Table:
    """The dense constants stay as they are. A Mac borrows those of decode, and has tiles of its own."""

    def table(extras: Extras) -> Table:
        return {name: constants._replace(extras=extras) for name, constants in dense.items()}

    def ratios(chosen: Sequence[Result], extras: Extras) -> list[float]:
        constants = table(extras)
        return [ratio(row, constants) for row in chosen]

    whole = [row for row in rows if not row.layout and row.cards == 1]
    nvidia = [row for row in whole if row.card.vendor == "NVIDIA"]
    extras = Extras(*_solve(lambda x: ratios(nvidia, Extras(*x)), _START))
    apple = extras._replace(routing_flops=0)
    if on_macs := [row for row in whole if row.card.vendor == "Apple" and row.phase == "prefill"]:
        (padding,) = _solve(lambda x: ratios(on_macs, apple._replace(padding_tokens=x[0])), [30])
        apple = apple._replace(padding_tokens=padding)
    return table(extras) | {"apple": table(apple)["apple"]}


def fit_offloading(rows: Sequence[Result], table: Table) -> Offloading:
    offloaded = [row for row in rows if row.layout]
    return Offloading(*_solve(lambda x: [ratio(row, table, Offloading(*x)) for row in offloaded], [80, 0.5]))


class Judged:
    """Each result predicted by a fit that left its card out, of the dense tables too."""

    def __init__(self, rows: Sequence[Result], dense_without: Callable[[Card], Table]) -> None:
        self._rows, self._unseen = rows, {}
        for card in {row.card for row in rows}:
            others = [row for row in rows if row.card != card]
            table = with_extras(others, dense_without(card))
            offloading = fit_offloading(others, table)
            self._unseen |= {row: ratio(row, table, offloading) for row in rows if row.card == card}

    def _group(self, phase: str, offloaded: bool = False) -> list[Result]:
        return [
            row
            for row in self._rows
            if (row.phase, bool(row.layout), row.cards, row.card.vendor) == (phase, offloaded, 1, "NVIDIA")
        ]

    def reach(self, phase: str, offloaded: bool = False, without: Card | None = None) -> float:
        others = (row for row in self._group(phase, offloaded) if row.card != without)
        return reach_of([self._unseen[row] for row in others], _HELD)

    def _is_in_range(self, row: Result, table: Table) -> bool:
        """The range, too, comes from the errors of the other cards alone."""
        constants = constants_for(row.card, "llamacpp", table)._replace(
            extras_decode_range=self.reach("decode", without=row.card),
            extras_prefill_range=self.reach("prefill", without=row.card),
        )
        reach = fitted_reaches(constants, row.predictor.structure, row.card)[row.phase == "prefill"]
        if row.layout:
            reach = self.reach("decode", True, row.card)
        side = "slower" if self._unseen[row] > 1 else "faster"
        doubts = row.predictor.doubts(row.card, row.cards, False)
        factors = [getattr(doubt, side) for doubt in doubts if doubt.decode or row.phase == "prefill"]
        return bool(abs(np.log(self._unseen[row])) <= np.log(together(reach, factors)))

    def _print(self, name: str, rows: list[Result], table: Table) -> float:
        median, text = errors_text([self._unseen[row] for row in rows])
        held = np.mean([self._is_in_range(row, table) for row in rows])
        print(f"| {name} | {rows[0].phase} | {len(rows)} | {text} | | {held:.0%} |")
        return median

    def report(self, table: Table) -> bool:
        """Prints rows of the table of errors, and says whether the targets are met."""
        met = True
        for phase, target in _TARGETS.items():
            met &= self._print("experts and hybrids", self._group(phase), table) <= target
        for phase in _TARGETS:
            if split := [row for row in self._rows if row.cards > 1 and row.phase == phase]:
                self._print("experts, several cards", split, table)
            if on_macs := [row for row in self._rows if row.card.vendor == "Apple" and row.phase == phase]:
                self._print("experts, Apple", on_macs, table)
        return met & (self._print("offload", self._group("decode", True), table) <= _OFFLOAD_TARGET)


def report_fitted(rows: Sequence[Result], table: Table, offloading: Offloading) -> None:
    """The cases that rest on one machine, so that nothing can be left out."""
    prefills = [row for row in rows if row.phase == "prefill"]
    cases = {
        "Offloaded prefill": [row for row in prefills if row.layout],
        "Apple's prefill of experts": [row for row in prefills if row.card.vendor == "Apple"],
    }
    for name, own in cases.items():
        text = errors_text([ratio(row, table, offloading) for row in own])[1]
        print(f"{name}, on the {len(own)} cells that it was fitted to: {text}")
