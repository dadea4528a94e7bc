"""Reading tables of published results, which the project does not ship."""

import csv
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gputop_llm.core.errors import BadInput
from gputop_llm.core.fit.cards import Card, find_by_name
from gputop_llm.core.model import ModelInfo, Placement, Rates, Roofs
from gputop_llm.core.shape import ModelShape
from gputop_llm.models.built_in import DESIGNS, Design, built_in_name, design_header
from gputop_llm.models.outline import outline_of
from gputop_llm.sensors.catalogue import cards

_OTHER_DESIGNS = {
    "Llama 7B": DESIGNS["llama-2-7b"],
    "Llama 13B": DESIGNS["llama-2-13b"],
    "Llama 33B": Design(60, 6656, 52, 52, 128, 17920, 32000, 2048),
    "OpenLLaMA 3B": Design(26, 3200, 32, 32, 100, 8640, 32000, 2048),
    "CodeLlama 34B": Design(48, 8192, 64, 8, 128, 22016, 32000, 16384),
    "TinyLlama 1.1B": Design(22, 2048, 32, 4, 64, 5632, 32000, 2048),
}
_ENGINES = {
    None: "llamacpp-2024",
    "llama.cpp": "llamacpp-no-fa",
    "llama.cpp-fa": "llamacpp",
    "exllamav2": "exllamav2",
}
# ExLlamaV2's table gives no length; its speed test starts from a nearly empty context.
_SHORT = 128


class Row(NamedTuple):
    gpu: str
    card: Card | None
    """None for a device that the catalogue lacks."""
    count: int
    engine: str
    model: str
    quant: str
    phase: str
    tokens: int
    tok_s: float | None
    """None for out of memory."""


@cache
def shape_of(model: str, quant: str) -> ModelShape:
    design = _OTHER_DESIGNS.get(model) or DESIGNS[built_in_name(model) or model]
    return outline_of(model, design_header(design)).quantized(quant).shape


def _card(name: str) -> Card | None:
    try:
        return find_by_name(name, cards())
    except BadInput:
        return None


def read_table(table: Path) -> list[Row]:
    """Its columns: gpu, count, model, quant, test (tg or pp), tokens, tok_s, and engine unless it is of May
    2024.
    """
    with table.open(encoding="utf-8-sig", newline="") as file:
        return [
            Row(
                row["gpu"], _card(row["gpu"]), int(row["count"]), _ENGINES[row.get("engine")], row["model"],
                re.sub(r" g\d+.*", "", row["quant"]), "decode" if row["test"] == "tg" else "prefill",
                int(row["tokens"] or _SHORT), None if row["tok_s"] == "oom" else float(row["tok_s"]),
            )
            for row in csv.DictReader(file)
        ]  # fmt: skip


def errors_text(ratios: Sequence[float]) -> tuple[float, str]:
    """The median error of predicted over measured, and the text `median / p90 / worst`."""
    errors = np.abs(np.array(ratios) - 1)
    median = float(np.median(errors))
    return median, f"{median:.1%} / {np.quantile(errors, 0.9):.0%} / {errors.max():.0%}"


def reach_of(ratios: Sequence[float], held: float) -> float:
    """The factor, down and up, that holds this share of the ratios."""
    return round(float(np.exp(np.quantile(np.abs(np.log(ratios)), held, method="higher"))), 2)


def on_card(shape: ModelShape, name: str) -> ModelInfo:
    """The whole model on one device. One that the catalogue lacks has no roofs."""
    card = _card(name)
    place = Placement(
        name, name, tuple(range(len(shape.layers))), True, Roofs(card.rates if card else Rates())
    )
    return ModelInfo("model", "GGUF", "llamacpp", "", "", 8192, shape, (place,))
