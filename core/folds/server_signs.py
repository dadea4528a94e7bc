"""What holds a server back, by its counters or by a bench. docs/servers.md lists the rules."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, get_args

from gputop_llm.core.events import Traffic
from gputop_llm.core.folds.bench_row import Row
from gputop_llm.core.folds.run import Phase, Run
from gputop_llm.core.model import CPU, ModelInfo
from gputop_llm.core.server_settings import ENOUGH_DRAFTS, Knob, ServerSettings, positive_count

Cause = Literal[
    "offloaded", "context_unused", "too_many_threads", "too_many_prefill_threads", "preempted", "cache_full",
    "context_full", "queue", "slots", "reloads", "prompt_read_again", "prefix_cache_off", "small_chunks",
    "stalls", "idle_cores", "few_drafts_accepted", "kv_reads", "no_speculation",
]  # fmt: skip
"""In the order in which they are shown: faults before chances."""

_SPARE_KV, _FULL_KV = 0.8, 0.9
_KV_SHARE = 0.3
_NEAR_ROOF = 0.5
_FEW_STREAMS = 2
_POOR_ACCEPTANCE = 0.3
_TINY_CHUNK, _AMPLE_CHUNK = 64, 2048
_LONG_PROMPT = 512
_LEAST_DEPTH = 64
_STALL_S, _STALL_FACTOR = 0.2, 10


class Sign(NamedTuple):
    cause: Cause
    knob: Knob
    amount: float | None = None
    beside: float | None = None
    """The two figures of the evidence. reports/words/server_advice.py says what they are for each cause."""


def _threads(model: ModelInfo, settings: ServerSettings, phase: Phase | None) -> Iterator[Sign]:
    cores = model.server.physical_cores if model.server else None
    if not cores or not model.cores or model.placements[0].device != CPU:
        return
    threads, prefill_threads = settings.count("threads"), settings.count("prefill threads")
    if prefill_threads and prefill_threads > model.cores:
        yield Sign("too_many_prefill_threads", "prefill threads", prefill_threads, cores)
    if not threads:
        return
    if threads > model.cores:
        yield Sign("too_many_threads", "threads", threads, cores)
    elif phase and phase.conditions.other_cpu_cores is not None:
        seen = phase.conditions
        free = min(cores, round(model.cores - max(0, phase.conditions.other_cpu_cores)))
        had = (seen.worker_cpu_pct or 0) / 100 / threads
        # A core is left for everything else, and more threads cannot lift the roof of memory.
        near_memory = (phase.verdict.memory_fraction or 0) >= _NEAR_ROOF
        if threads > max(1, free) and had < 0.8:
            yield Sign("too_many_threads", "threads", threads, max(1, free))
        elif free > 2 * threads and had >= 0.8 and not near_memory:
            yield Sign("idle_cores", "threads", threads, free)


def _placement(model: ModelInfo, context_used: float | None) -> Iterator[Sign]:
    if not (model.server and model.server.offloaded):
        return
    yield Sign("offloaded", "gpu layers", model.server.gpu_share)
    # An unused cache costs speed only where it takes the VRAM that weights could have.
    if model.shape and context_used and 8 * context_used <= model.context:
        unused_bytes = (model.context - context_used) * (model.kv_bytes_per_token or 0)
        if unused_bytes >= 0.1 * model.shape.multiplied.bytes:
            yield Sign("context_unused", "context", context_used, model.context)


def _decoding(model: ModelInfo, settings: ServerSettings, phase: Phase, streams: float) -> Iterator[Sign]:
    verdict, server = phase.verdict, model.server
    if verdict.bound != "memory" or verdict.tie or not (phase.demand and model.shape and server):
        return
    share = phase.demand.work.kv_bytes / phase.demand.work.bytes
    type_is_known = server.pids or settings.value("kv type")
    has_state = any(layer.state_bytes for layer in model.shape.layers)
    if share >= _KV_SHARE:
        if type_is_known and model.kv_element_bytes >= 2 and not has_state:
            yield Sign("kv_reads", "kv type", share)
    elif streams <= _FEW_STREAMS and not server.drafter and (verdict.ceiling_fraction or 0) >= _NEAR_ROOF:
        yield Sign("no_speculation", "speculation", verdict.ceiling_fraction, round(streams))


def _chunks(settings: ServerSettings, prompt_tokens: float, prefill: Phase | None) -> Iterator[Sign]:
    """A tiny chunk is a fault unless prefill reaches its roof; a larger one needs a verdict against it."""
    knobs: tuple[Knob, ...] = ("chunk", "pass size")
    given = [(size, knob) for knob in knobs if (size := settings.count(knob))]
    if not given:
        return
    size, knob = min(given)
    verdict = prefill.verdict if prefill else None
    at_roof = verdict and verdict.bound == "compute" and (verdict.ceiling_fraction or 0) >= _NEAR_ROOF
    too_sparse = verdict and verdict.bound == "memory" and not verdict.tie and size < _AMPLE_CHUNK
    if prompt_tokens >= 4 * size and (too_sparse or (size <= _TINY_CHUNK and not at_roof)):
        yield Sign("small_chunks", knob, prompt_tokens, size)


def _queue(traffic: Traffic, settings: ServerSettings) -> Iterator[Sign]:
    kv, running, slots = traffic.kv_fraction, traffic.running, settings.count("slots")
    if traffic.preempted:
        yield Sign("preempted", "cache size", traffic.preempted)
    elif not (traffic.waiting and running and traffic.queue_is_steady):
        return
    elif kv is not None and kv >= _FULL_KV:
        yield Sign("cache_full", "cache size", traffic.waiting, kv)
    elif kv is None or kv < _SPARE_KV:
        # With no known limit, requests may be waiting for their turn at prefill instead.
        at_limit = running >= slots if slots else kv is not None and not traffic.prefill_tok_s
        if at_limit:
            yield Sign("queue", "slots", traffic.waiting, kv)


def _acceptance(traffic: Traffic, run: Run | None) -> float | None:
    if traffic.acceptance is None and run and run.speculation:
        return run.speculation.acceptance if (run.speculation.drafted or 0) >= ENOUGH_DRAFTS else None
    return traffic.acceptance


def while_watching(model: ModelInfo, traffic: Traffic, phase: Phase | None, run: Run | None) -> list[Sign]:
    """`phase` is the batch in flight, and `run` our own latest request."""
    if traffic.error:
        return []
    settings, prompted = ServerSettings(model), traffic.prompted or 0
    signs = [
        *_placement(model, traffic.longest_context or traffic.context),
        *_threads(model, settings, phase),
        *_queue(traffic, settings),
        *_chunks(settings, prompted, None),
    ]
    if phase:
        signs += _decoding(model, settings, phase, traffic.batch or 1)
    if model.context and (traffic.longest_context or 0) >= 0.95 * model.context:
        signs.append(Sign("context_full", "context", traffic.longest_context, model.context))
    if settings.prefix_cache_off and prompted >= _LONG_PROMPT:
        signs.append(Sign("prefix_cache_off", "prefix cache", prompted))
    if traffic.reloads:
        signs.append(Sign("reloads", "keep alive", traffic.reloads))
    acceptance = _acceptance(traffic, run)
    if acceptance is not None and acceptance < _POOR_ACCEPTANCE:
        signs.append(Sign("few_drafts_accepted", "draft length", acceptance))
    speculates = traffic.speculating or bool(run and run.speculation)
    return _ranked(settings, (sign for sign in signs if not (speculates and sign.cause == "no_speculation")))


def _answer_s(row: Row) -> float | None:
    tok_s = row.decode.per_stream.value
    return (row.generated_tokens - 1) / tok_s if tok_s and row.generated_tokens else None


def _took_turns(row: Row, smaller: Row) -> bool:
    """More requests at once left the rates as they were, and added an answer's time to the wait."""
    answer_s, wait_s, usual_wait_s = _answer_s(smaller), row.ttft.p95_s, smaller.ttft.p95_s
    total, each = smaller.decode.total.value, smaller.decode.per_stream.value
    if not (answer_s and wait_s and usual_wait_s and total and each) or answer_s < usual_wait_s:
        return False
    same_total = (row.decode.total.value or 0) < 1.25 * total
    same_each = (row.decode.per_stream.value or 0) > 0.75 * each
    return same_total and same_each and wait_s - usual_wait_s >= 0.75 * answer_s


def _lacks_slots(row: Row, rows: Sequence[Row], settings: ServerSettings) -> bool:
    cell, slots, answer_s = row.cell, settings.count("slots"), _answer_s(row)
    if slots and cell.rate:
        return bool(answer_s and cell.rate * answer_s > slots and (row.ttft.p95_s or 0) > answer_s)
    if slots:
        return cell.batch > slots * (positive_count(settings.flags.get("--data-parallel-size", "")) or 1)
    # Elsewhere a full cache would look the same; Ollama's slots each have their own.
    lengths = (cell.prompt_tokens, cell.gen_tokens, cell.depth)
    return settings.kind == "ollama" and any(
        _took_turns(row, other)
        for other in rows
        if (other.cell.prompt_tokens, other.cell.gen_tokens, other.cell.depth) == lengths
        and 2 * other.cell.batch <= cell.batch
        and not cell.rate
    )


def _stalls(row: Row, settings: ServerSettings) -> Iterator[Sign]:
    """Gaps as long as reading a prompt takes, while prompts keep arriving."""
    usual_s, long_s, prefill_tok_s = row.per_token.median_s, row.per_token.p99_s, row.prefill.per_stream.value
    tokens = min(row.cell.prompt_tokens, settings.count("pass size") or row.cell.prompt_tokens)
    if not (row.cell.rate and usual_s and long_s and prefill_tok_s) or tokens < _LONG_PROMPT or row.disturbed:
        return
    if long_s >= max(_STALL_S, _STALL_FACTOR * usual_s, tokens / prefill_tok_s / 4):
        yield Sign("stalls", "pass size", long_s, usual_s)


def _of_row(model: ModelInfo, settings: ServerSettings, row: Row, rows: Sequence[Row]) -> Iterator[Sign]:
    cell, prefilled = row.cell, row.prefilled_tokens or 0
    came_short = (
        row.error or row.failed_requests or (row.generated_tokens or cell.gen_tokens) < cell.gen_tokens
    )
    if came_short and 0 < model.context < cell.length:
        yield Sign("context_full", "context", cell.length, model.context)
    if not row.repeats:
        return
    yield from _threads(model, settings, row.decode.phase)
    yield from _decoding(model, settings, row.decode.phase, cell.batch)
    yield from _chunks(settings, prefilled, row.prefill.phase)
    yield from _stalls(row, settings)
    if _lacks_slots(row, rows, settings):
        yield Sign("slots", "slots", cell.batch, row.ttft.p95_s)
    if cell.depth >= _LEAST_DEPTH and prefilled >= cell.prompt_tokens + cell.depth / 2:
        yield Sign("prompt_read_again", "prefix cache", prefilled - cell.prompt_tokens, cell.depth)


def after_bench(model: ModelInfo, rows: Sequence[Row]) -> list[Sign]:
    """Each cause once, with the evidence of the last cell that shows it."""
    settings = ServerSettings(model)
    signs = list(_placement(model, max((row.cell.length for row in rows), default=None)))
    for row in rows:
        signs += _of_row(model, settings, row, rows)
    if any(sign.cause == "stalls" for sign in signs):  # The two would pull one setting both ways.
        signs = [sign for sign in signs if sign.cause != "small_chunks"]
    return _ranked(settings, signs)


def _ranked(settings: ServerSettings, signs: Iterable[Sign]) -> list[Sign]:
    by_cause = {sign.cause: sign for sign in signs if settings.has(sign.knob)}
    return [by_cause[cause] for cause in get_args(Cause) if cause in by_cause]
