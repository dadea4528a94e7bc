"""Made-up streams and scrapes in each server's format, replayed on a clock of their own."""

import json
from pathlib import Path

from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.folds.conditions import Conditions
from gputop_llm.core.folds.traffic import in_flight
from gputop_llm.core.model import ELSEWHERE, ModelInfo, Placement, Rates, Roofs, Server
from gputop_llm.core.shape import Attention, Layer, ModelShape, Weights
from gputop_llm.engines.servers.counters import parse_metrics
from gputop_llm.engines.servers.meter import Meter

CASES = Path(__file__).parents[2] / "fixtures/servers"
# A model in round figures: what a pass reads of its weights, and of the cache for each token of context.
WEIGHT_BYTES, KV_BYTES, PARAMETERS = 400e6, 40_960, 380e6
LAYERS = 10


def served_model(bandwidth, routed_bytes=0, **changes):
    dense = Weights(int(WEIGHT_BYTES / LAYERS), int(PARAMETERS / LAYERS), int(PARAMETERS / LAYERS))
    layer = Layer(dense, Weights(routed_bytes // LAYERS), Attention(KV_BYTES // 2 // LAYERS, 0))
    shape = ModelShape("llama", (layer,) * LAYERS, Weights(), expert_share=0.125 if routed_bytes else 1)
    place = Placement(ELSEWHERE, "there", tuple(range(LAYERS)), True, Roofs(given=Rates(bandwidth, 1e15)))
    info = ModelInfo("m", "Q8_0", "vllm", "1", "", 0, shape, (place,), server=Server("http://there"))
    return replace(info, **changes)


def scrapes(name):
    return [(CASES / f"{name}.{when}.prom").read_text() for when in ("before", "after")]


def traffic_of(pages, **options) -> ev.Traffic:
    """The traffic that scrapes a second apart amount to."""
    meter = Meter()
    return [meter.read(t, parse_metrics(page, "acme/chat"), **options) for t, page in enumerate(pages)][-1]


def phase_of(traffic, model):
    return in_flight(traffic, model, Conditions())


def stream_of(name):
    """Pairs of a time and a chunk."""
    lines = map(json.loads, (CASES / f"{name}.jsonl").read_text().splitlines())
    return [(line["t"], line["data"]) for line in lines]
