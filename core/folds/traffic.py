"""What a server's own counters say of everyone's requests, and the verdict on the batch in flight."""

from msgspec.structs import replace

from gputop_llm.core.events import Traffic
from gputop_llm.core.folds.conditions import Conditions
from gputop_llm.core.folds.run import Phase, judged_phase
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.roofline.verdict import Demand, Roofline
from gputop_llm.core.roofline.work import Work
from gputop_llm.core.units import counted, duration, number, percent, whole


def _both(first: Demand | None, second: Demand | None) -> Demand | None:
    if first is None or second is None:
        return first or second
    memory = first.memory_s and second.memory_s and first.memory_s + second.memory_s
    compute = first.compute_s and second.compute_s and first.compute_s + second.compute_s
    return Demand(first.work + second.work, memory, compute, first.roofs)


def _decoding(traffic: Traffic, model: ModelInfo, streams: int) -> Demand | None:
    """One second of passes. Data-parallel groups split the streams, and each reads its own weights."""
    roofline, context = Roofline(model), traffic.context or 0
    kept = traffic.tokens_per_pass or 1
    positions = max(kept, 1 + (traffic.drafted_per_pass or 0))
    has_experts = model.shape is not None and model.shape.expert_share < 1
    shares_weights = traffic.shared_layers == "feed-forward" or (traffic.shared_layers and has_experts)
    copies = min(max(1, traffic.copies), streams)
    batch = streams if shares_weights else round(streams / copies)
    step = roofline.decode(context, 1, batch, positions)
    if step and model.shape and shares_weights and has_experts:
        # All but the routed experts is read by every group.
        dense = model.shape.head.bytes + sum(layer.dense.bytes for layer in model.shape.layers)
        work = step.work + Work(weight_bytes=(copies - 1) * dense)
        memory_s = step.memory_s and step.memory_s * work.bytes / step.work.bytes
        step = replace(step, work=work, memory_s=memory_s)
    return step and step.times((traffic.decode_tok_s or 0) / kept / batch)


def lacks_passes(traffic: Traffic) -> bool:
    """Tokens say nothing of the work of a server that speculates."""
    return traffic.speculating and traffic.tokens_per_pass is None


def in_flight(traffic: Traffic, model: ModelInfo, conditions: Conditions) -> Phase | None:
    """One second of the server's work. None unless it was busy throughout, or idle time would dilute it."""
    decoded, prefilled = round(traffic.decode_tok_s or 0), traffic.prefill_tok_s
    if not traffic.batch or not decoded or traffic.estimated or lacks_passes(traffic):
        return None
    demand = _decoding(traffic, model, max(1, round(traffic.batch)))
    # Prompts share their passes with the decoding streams, so their work is counted by the whole chunk.
    chunk = Roofline(model).prefill(model.prefill_chunk) if prefilled else None
    demand = _both(demand, chunk.times(prefilled / model.prefill_chunk) if chunk and prefilled else None)
    return judged_phase("decode", decoded, 1.0, demand, conditions)


def figures(traffic: Traffic) -> list[tuple[str, str]]:
    mark = "~" if traffic.estimated and traffic.decode_tok_s else ""
    drafts = [("per pass", f"{number(traffic.tokens_per_pass)} tokens")] if traffic.speculating else []
    return [
        ("decode", f"{mark}{number(traffic.decode_tok_s)} tok/s"),
        ("prefill", f"{number(traffic.prefill_tok_s)} tok/s"),
        ("running", whole(traffic.running)),
        ("waiting", whole(traffic.waiting)),
        ("KV", percent(traffic.kv_fraction)),
        ("TTFT", duration(traffic.ttft_s)),
        ("ITL", duration(traffic.itl_s)),
        *drafts,
    ]


def batch_text(traffic: Traffic) -> str:
    streams, context = counted(max(1, round(traffic.batch or 1)), "stream"), "KV reads left out"
    if traffic.context:
        source = ", going by recent requests" if traffic.context_estimated else ""
        context = f"about {traffic.context:,.0f} tokens of context each{source}"
    groups = f" in {traffic.copies} groups" if traffic.copies > 1 else ""
    drafts = " Making the drafts is not counted." if traffic.speculating else ""
    return f"{streams} in flight{groups}, {context}.{drafts}"
