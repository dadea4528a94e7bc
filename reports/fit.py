"""Predictions as JSON. reports/fit_tables.py has them as text."""

import msgspec

from gputop_llm.core.fit.choice import Choice, Serving, as_choice
from gputop_llm.core.fit.offload import Offload
from gputop_llm.core.fit.ranges import Rate
from gputop_llm.reports.fit_tables import fit_text
from gputop_llm.reports.words import fit as words
from gputop_llm.reports.words.fit import FitReport
from gputop_llm.reports.words.fit_answer import answer, compared_pairs

__all__ = ["fit_json", "fit_text"]


def _rate_json(name: str, rate: Rate | None) -> dict[str, object]:
    return {
        f"{name}_tok_s": rate and rate.tok_s,
        f"{name}_tok_s_low": rate and rate.low,
        f"{name}_tok_s_high": rate and rate.high,
        f"{name}_bound": rate and rate.bound,
    }


def _offload_json(offload: Offload) -> dict[str, object]:
    return {
        "gpu_layers": offload.gpu_layers,
        "cpu_moe": offload.cpu_moe,
        **_rate_json("decode", offload.decode),
        **_rate_json("prefill", offload.prefill),
        "binds": offload.binds,
        "vram_bytes": round(offload.vram_bytes),
        "ram_bytes": round(offload.ram_bytes),
        "flags": offload.flags,
        "own_flags": offload.own_flags,
    }


def _serving_json(serving: Serving | None) -> dict[str, object]:
    rates = serving.by_batch if serving else ()
    return {
        "most_streams": serving and serving.most_streams,
        "cache_bytes": serving and serving.cache_bytes,
        "memory_share": serving and serving.share,
        "basis": serving and serving.basis,
        "flags": serving and serving.flags,
        "by_batch": [rate._asdict() | {"stream_tok_s": rate.stream_tok_s} for rate in rates],
    }


def _row_json(row: Choice, report: FitReport) -> dict[str, object]:
    return {
        "model": row.model or report.model,
        "gpu": row.card.name,
        "count": row.count,
        "quant": row.quant,
        "fits": row.fits,
        **_rate_json("decode", row.decode),
        **_rate_json("prefill", row.prefill),
        "ttft_s": row.ttft_s,
        "engine": row.job.engine,
        "bits_per_weight": row.bits_per_weight,
        "weights_bytes": row.footprint.weights,
        "weight_bytes_per_token": row.weight_bytes_per_token,
        "kv_bytes": row.footprint.kv,
        "buffers_bytes": row.footprint.buffers,
        "available_bytes": round(row.count * row.card.usable_bytes),
        "longest_context": row.longest_context,
        "fewest_cards": row.fewest_cards,
        "power_w": row.watts,
        "price_usd": row.price_usd,
        "price_year": row.card.price_year,
        "tok_s_per_watt": row.tok_s_per_watt,
        "tok_s_per_usd": row.tok_s_per_usd,
        "usd_per_million_tokens": row.usd_per_million(report.tariff),
        "local": row.card.is_local,
        "calibrated_by": row.calibrated_by,
        "decode_assumed": row.decode and row.decode.assumed,
        "prefill_assumed": row.prefill and row.prefill.assumed,
        "stream_tok_s": row.stream_tok_s,
        "replicas": row.replicas,
        "offload": row.offload and _offload_json(row.offload),
        "ram_needed_bytes": row.ram_needed and round(row.ram_needed),
        "free_bytes": row.free_bytes and round(row.free_bytes),
        "fits_now": row.fits_now,
        **_serving_json(row.serving),
        "notes": list(row.notes),
    }


def fit_json(report: FitReport) -> dict[str, object]:
    job, need, host, pairs = report.job, report.need, report.host, compared_pairs(report)
    model = {
        "name": report.model,
        "parameters": report.parameters,
        "active_parameters": report.active_parameters,
        "count_caveat": report.count_caveat,
    }
    return {
        "kind": "fit",
        "predicted": True,
        "answer": answer(report),
        "model": model if report.model else None,
        "context": job.context,
        "batch": job.batch,
        "kv": report.kv,
        "tensor_parallel": job.tensor_parallel,
        "budget_usd": report.budget_usd,
        "users": need.users if need else None,
        "min_tok_s": need.min_tok_s if need else None,
        "ram_bytes": round(host.ram_bytes) if host else None,
        "ram_bandwidth_gb_s": host.ram_bandwidth / 1e9 if host else None,
        "tariff": msgspec.to_builtins(report.tariff),
        "rows": [_row_json(as_choice(row), report) for row in report.rows],
        "comparison": [{"quant": pair[0].quant, "what_matters": words.what_matters(*pair)} for pair in pairs],
        "cards": [msgspec.to_builtins(row.card) for row in pairs[0]] if pairs else [],
        "notes": list(report.notes),
    }
