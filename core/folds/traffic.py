"""What a server's own counters say of everyone's requests, and the verdict on the batch in flight."""

from gputop_llm.core.events import Traffic
from gputop_llm.core.folds.conditions import Conditions
from gputop_llm.core.folds.run import Phase, judged_phase
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.roofline.verdict import Demand, Roofline
from gputop_llm.core.units import counted, duration, number, percent, whole


def _both(first: Demand | None, second: Demand | None) -> Demand | None:
    if first is None or second is None:
        return first or second
    memory = first.memory_s and second.memory_s and first.memory_s + second.memory_s
    compute = first.compute_s and second.compute_s and first.compute_s + second.compute_s
    return Demand(first.work + second.work, memory, compute, first.roofs)


def in_flight(traffic: Traffic, model: ModelInfo, conditions: Conditions) -> Phase | None:
    """One second of the server's work. None unless it was busy throughout, or idle time would dilute it."""
    decoded, prefilled = round(traffic.decode_tok_s or 0), traffic.prefill_tok_s
    if not traffic.batch or not decoded or traffic.estimated:
        return None
    batch, roofline = max(1, round(traffic.batch)), Roofline(model)
    step = roofline.decode(traffic.context or 0, 1, batch)
    demand = step and step.times((traffic.decode_tok_s or 0) / batch)
    # Prompts share their passes with the decoding streams, so their work is counted by the whole chunk.
    chunk = roofline.prefill(model.prefill_chunk) if prefilled else None
    demand = _both(demand, chunk.times(prefilled / model.prefill_chunk) if chunk and prefilled else None)
    return judged_phase("decode", decoded, 1.0, demand, conditions)


def figures(traffic: Traffic) -> list[tuple[str, str]]:
    mark = "~" if traffic.estimated and traffic.decode_tok_s else ""
    return [
        ("decode", f"{mark}{number(traffic.decode_tok_s)} tok/s"),
        ("prefill", f"{number(traffic.prefill_tok_s)} tok/s"),
        ("running", whole(traffic.running)),
        ("waiting", whole(traffic.waiting)),
        ("KV", percent(traffic.kv_fraction)),
        ("TTFT", duration(traffic.ttft_s)),
        ("ITL", duration(traffic.itl_s)),
    ]


def batch_text(traffic: Traffic) -> str:
    context = (
        f"about {traffic.context:,.0f} tokens of context each" if traffic.context else "KV reads left out"
    )
    return f"{counted(max(1, round(traffic.batch or 1)), 'stream')} in flight, {context}."
