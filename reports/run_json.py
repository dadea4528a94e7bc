"""A run as the JSON object of docs/formats.md. Programs rely on these keys: add, never rename."""

import msgspec

from gputop_llm.core.folds.memory import memory_use
from gputop_llm.core.folds.run import Phase, Run
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.model import CPU, ELSEWHERE, ModelInfo, Placement
from gputop_llm.core.roofline.work import Part
from gputop_llm.reports.breakdown import breakdown_json
from gputop_llm.reports.formats import Json
from gputop_llm.reports.gpus import gpu_json
from gputop_llm.reports.verdict_json import evidence_json, gains_json, roof_conditions_json, short_probe_json
from gputop_llm.reports.words.advice import above_roof, advice, causes
from gputop_llm.reports.words.counts import count_caveat
from gputop_llm.reports.words.explain import explain
from gputop_llm.reports.words.probe import read_probe
from gputop_llm.reports.words.speculation import speculation_json


def model_json(model: ModelInfo | None, requested: str | None) -> Json:
    shape = model.shape if model else None
    return {
        "name": model.name if model else requested,
        "engine": model and model.engine,
        "bits_per_weight": shape and shape.bits_per_weight,
        "weight_bytes_per_token": shape and round(Part(shape).decode(0).weight_bytes),
        "kv_bytes_per_token": model and model.kv_bytes_per_token,
        "state_bytes": shape and shape.state_bytes,
        "parameters": shape and shape.parameters,
        "active_parameters": shape and shape.active_parameters,
        "count_caveat": count_caveat(model),
        "format": (model and model.format) or None,
        "engine_version": model and model.engine_version,
        "engine_reason": model and model.engine_reason,
        "rounding": model and model.rounding,
        "unused_gpu": model and model.unused_gpu,
        "attention": model and model.attention,
        "context": model and model.known_context,
        "threads": model and model.threads,
        "tensor_parallel": model and model.tensor_parallel,
    }


def _phase(run: Run | None, phase: Phase) -> Json:
    demand, counters = phase.demand, phase.conditions.counters
    from_counters = {
        "bound": counters.bound,
        "dram_fraction": counters.memory_fraction,
        "math_fraction": counters.compute_fraction,
        "disagrees": phase.counters_disagree,
    }
    return {
        "tok_s": phase.tok_s,
        "bound": phase.verdict.bound,
        "ceiling_fraction": phase.verdict.ceiling_fraction,
        "ceiling_tok_s": phase.ceiling_tok_s,
        "evidence": phase.verdict.evidence,
        "roofs": demand and demand.roofs,
        "tokens": run and phase.tokens,
        "seconds": phase.seconds,
        "memory_fraction": phase.verdict.memory_fraction,
        "compute_fraction": phase.verdict.compute_fraction,
        "bytes_s": phase.bytes_s,
        "flops_s": phase.flops_s,
        "bandwidth_roof_bytes_s": demand and demand.bandwidth_roof,
        "compute_roof_flops_s": demand and demand.compute_roof,
        "counters": None if counters.bound == "unknown" else from_counters,
        "power_w": phase.conditions.power_w,
        "power_source": phase.conditions.power_source,
        "joules_per_token": phase.joules_per_token,
        "tok_s_per_watt": phase.tok_s_per_watt,
        "advice": run and advice(run, phase),
        "causes": msgspec.to_builtins(causes(run, phase)) if run else [],
        "estimated": phase.estimated,
        "note": phase.note,
        "above_roof": run and above_roof(run, phase),
        **evidence_json(phase),
    }


def _device(place: Placement, snapshot: Snapshot) -> Json:
    roofs = place.roofs
    use = next((use for use in memory_use(snapshot) if use.device == place.device), None)
    gpu = (
        next((gpu for gpu in snapshot.sample.gpus if gpu.uuid == place.device), None)
        if snapshot.sample
        else None
    )
    parts = ("weights", "kv_used", "kv_reserved", "ours_other", "others", "free")
    return {
        "kind": {CPU: "cpu", ELSEWHERE: "remote"}.get(place.device, "gpu"),
        "name": place.name,
        "uuid": None if place.device in (CPU, ELSEWHERE) else place.device,
        "layers": len(place.layers),
        "share": place.share,
        "roofs": {
            source: {"bandwidth_bytes_s": rates.bandwidth, "flops_s": rates.compute}
            for source, rates in (
                ("nominal", roofs.nominal),
                ("measured", roofs.measured),
                ("given", roofs.given),
            )
        },
        "roofs_note": roofs.note,
        "roofs_conditions": roof_conditions_json(roofs.conditions),
        "memory": use and {f"{part}_bytes": getattr(use, part) for part in parts},
        "reading": gpu and gpu_json(gpu),
    }


def _probe(snapshot: Snapshot, run: Run) -> Json | None:
    result = read_probe(snapshot.probe, run.model, run.decode.verdict.bound)
    if result is None:
        return None
    return {
        "steps": [
            {"tokens": tokens, "seconds": seconds, "roof_seconds": least}
            for tokens, seconds, least in result.steps
        ],
        "bend_tokens": result.bend,
        "predicted_bend_tokens": result.predicted_bend,
        "contradicts": result.contradicts,
        "conclusion": result.conclusion,
    }


def _server(model: ModelInfo | None, run: Run | None) -> Json | None:
    if model is None or model.server is None:
        return None
    said = run.counted if run else None
    timings = {
        key: getattr(said, key, None) for key in ("decode_tok_s", "prefill_tok_s", "prefill_s", "ttft_s")
    }
    return {
        "url": model.server.url,
        "local": not model.elsewhere,
        "buffered": said and said.buffered,
        **timings,
    }


def run_json(snapshot: Snapshot, run: Run | None, interrupted: bool, explained: bool) -> Json:
    """Every key is there even if the run never started."""
    model, spread = run.model if run else snapshot.model, run.spread if run else None
    unfinished = "cancelled" if interrupted else "error"
    failure_peak = snapshot.failure and snapshot.failure.torch_peak_bytes
    sections = explain(run) if run and explained else None
    return {
        "model": model_json(model, snapshot.requested),
        "text": run and run.answer,
        "reasoning": (run and run.reasoning) or None,
        "finish_reason": (run.finish_reason if run else None) or unfinished,
        "error": snapshot.failure and snapshot.failure.message,
        "prompt_tokens": run and run.prompt_tokens,
        "cached_tokens": run and run.cached_tokens,
        "generated_tokens": run and run.generated_tokens,
        "estimated": bool(run and run.estimated),
        "server": _server(model, run),
        "ttft_s": run and run.ttft_s,
        "prefill": _phase(run, run.prefill if run else Phase("prefill")),
        "decode": _phase(run, run.decode if run else Phase("decode")),
        "time_per_token": spread
        and {key: getattr(spread, key) for key in ("median_s", "p99_s", "worst_s", "stalls")},
        "speculation": run and speculation_json(run.speculation, run.model.draft),
        "peak_memory_bytes": run and run.peak_memory_bytes,
        "torch_peak_bytes": run.torch_peak_bytes if run and run.torch_peak_bytes else failure_peak,
        "devices": [_device(place, snapshot) for place in model.placements] if model else [],
        "explanation": sections and [{"title": title, "rows": rows} for title, rows in sections],
        "probe": run and _probe(snapshot, run),
        "short_probe": short_probe_json(model),
        "gains": gains_json(run),
        "breakdown": breakdown_json(run),
    }
