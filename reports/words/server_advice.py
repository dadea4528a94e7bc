"""What holds a server back, the evidence, and the flag to change, in that server's own spelling."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from gputop_llm.core.folds.bench import BenchSnapshot
from gputop_llm.core.folds.server_signs import Cause, Sign, after_bench, while_watching
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.server_settings import Knob, ServerSettings
from gputop_llm.core.text import one_line
from gputop_llm.core.units import counted, duration, percent
from gputop_llm.reports.formats import Json

_LONGEST_VALUE = 40


class Change(NamedTuple):
    flag: str
    value: str | None
    """Its present value, if that is known."""
    words: str


class Advice(NamedTuple):
    cause: Cause
    evidence: str
    change: Change

    @property
    def text(self) -> str:
        return one_line(f"{self.evidence}: {self.change.words}.")

    def to_json(self) -> Json:
        flag, value, _ = self.change
        return {
            "cause": self.cause,
            "evidence": self.evidence,
            "flag": flag,
            "value": value,
            "text": self.text,
        }


def _many(count: float | None, noun: str) -> str:
    return counted(round(count or 0), noun)


def _waiting(count: float | None, kv: float | None) -> str:
    wait = f"{_many(count, 'request')} {'waits' if count == 1 else 'wait'}"
    return (
        f"{wait} while every slot is busy" if kv is None else f"{wait} while the cache is {percent(kv)} full"
    )


def _offloaded(share: float | None, _: float | None) -> str:
    return f"Only {percent(share)} of the model is in VRAM" if share else "Part of the model is on the CPU"


# Each takes a sign's `amount` and `beside`.
_EVIDENCE: dict[Cause, Callable[[float | None, float | None], str]] = {
    "offloaded": _offloaded,
    "context_unused": lambda used, room: (
        f"Requests use {used:,.0f} of the {_many(room, 'token')} in its cache"
    ),
    "too_many_threads": lambda threads, cores: f"{threads} threads share {_many(cores, 'free core')}",
    "too_many_prefill_threads": lambda threads, cores: (
        f"{threads} prefill threads share {_many(cores, 'core')}"
    ),
    "preempted": lambda count, _: f"A full cache preempted {_many(count, 'request')} in the last 30 s",
    "cache_full": _waiting,
    "context_full": lambda used, room: (
        f"A request takes {_many(used, 'token')}, and the context holds {room:,}"
    ),
    "queue": _waiting,
    "slots": lambda count, wait_s: f"{count} requests take turns, with a p95 TTFT of {duration(wait_s)}",
    "reloads": lambda count, _: f"The model was unloaded and loaded again {_many(count, 'time')}",
    "prompt_read_again": lambda again, _: f"It read again {_many(again, 'token')} that it had just been sent",
    "prefix_cache_off": lambda tokens, _: (
        f"It read {_many(tokens, 'prompt token')} with its prefix cache off"
    ),
    "small_chunks": lambda tokens, size: f"It read {_many(tokens, 'prompt token')} in passes of only {size}",
    "stalls": lambda long_s, usual_s: (
        f"New prompts stall the streams for {duration(long_s)}, where a token takes {duration(usual_s)}"
    ),
    "idle_cores": lambda threads, cores: f"It keeps {_many(threads, 'thread')} busy with {cores} cores free",
    "few_drafts_accepted": lambda share, _: f"Only {percent(share)} of the drafted tokens are accepted",
    "kv_reads": lambda share, _: f"The KV cache is {percent(share)} of the bytes of a memory-bound pass",
    "no_speculation": lambda near, streams: (
        f"Decode is at {percent(near)} of the memory roof with {_many(streams, 'stream')}"
    ),
}
_LOWERED: tuple[Cause, ...] = (
    "context_unused", "too_many_threads", "too_many_prefill_threads", "stalls", "few_drafts_accepted",
)  # fmt: skip
_SMALLER_KV = {
    "llama-server": "set -ctk q8_0 -ctv q8_0 -fa on",
    "vllm": "set --kv-cache-dtype fp8",
    "sglang": "set --kv-cache-dtype fp8_e4m3",
    "ollama": "set OLLAMA_KV_CACHE_TYPE=q8_0 and OLLAMA_FLASH_ATTENTION=1",
}
_SPECULATION = {
    "llama-server": "try --spec-type ngram-simple, or a draft model with -md",
    "ollama": "try a DRAFT in its Modelfile, with draft_num_predict",
}
# What keeps part of a model on the CPU, besides too few GPU layers, and what to do with each.
_OFFLOADING = {
    "--cpu-moe": "drop",
    "--n-cpu-moe": "lower",
    "--no-kv-offload": "drop",
    "--cpu-offload-gb": "lower",
    "--offload-group-size": "drop",
}


def _turn(verb: str, flag: str, value: str | None, rest: str = "") -> Change:
    present = f" from {value[:_LONGEST_VALUE]}" if value and verb != "drop" else ""
    return Change(flag, value, f"{verb} {flag}{present}{rest}")


def _onto_the_gpu(settings: ServerSettings) -> Change:
    flags, rest = settings.flags, ", as far as VRAM allows"
    for flag, verb in _OFFLOADING.items():
        if flags.get(flag, "0") not in ("0", "0.0"):
            return _turn(verb, flag, flags[flag], rest)
    if "=CPU" in flags.get("--override-tensor", ""):
        return _turn("drop", "-ot", flags["--override-tensor"], rest)
    return _turn("raise", settings.spelling("gpu layers"), settings.value("gpu layers"), rest)


def _keep_prefixes(settings: ServerSettings) -> Change | None:
    """None if the cache is on, or not known to be off, and there is no flag to make it keep more."""
    off = settings.prefix_cache_off
    if off == "--no-enable-prefix-caching":
        return Change("--enable-prefix-caching", "off", "set --enable-prefix-caching")
    if off:
        return _turn("drop", off, "on")
    if settings.kind == "llama-server" and settings.value("prefix cache") != "-1":
        rest = ", or set --cache-reuse if prompts differ in the middle"
        return _turn("raise", settings.spelling("prefix cache"), settings.value("prefix cache"), rest)
    return None


def _afterthought(sign: Sign, settings: ServerSettings) -> str:
    """What goes with the change on this kind of server."""
    match sign.knob, settings.kind:
        case (("threads" | "prefill threads"), _):
            # The last core is left for everything else.
            return f" to {max(1, round(sign.beside or 1) - (sign.cause == 'idle_cores'))}"
        case "slots", "llama-server":
            return ", and -c with it"
        case "cache size", "vllm":
            return ", or lower --max-model-len or --max-num-seqs"
        case (("chunk" | "pass size"), "llama-server") if sign.cause == "small_chunks":
            other: Knob = "chunk" if sign.knob == "pass size" else "pass size"
            size = settings.count(other)
            is_as_small = size and size < 4 * (sign.beside or 0)
            return f", and {settings.spelling(other)} with it" if is_as_small else ""
    return ""


def _change(sign: Sign, settings: ServerSettings, model: ModelInfo) -> Change | None:
    flag, value = settings.spelling(sign.knob), settings.value(sign.knob)
    match sign.cause:
        case "offloaded":
            return _onto_the_gpu(settings)
        case "prompt_read_again" | "prefix_cache_off":
            return _keep_prefixes(settings)
        case "kv_reads":
            return Change(flag, value, _SMALLER_KV[settings.kind])
        case "no_speculation":
            return Change(flag, value, _SPECULATION.get(settings.kind, f"try {flag}"))
        case "few_drafts_accepted" if settings.kind == "vllm":
            return Change(flag, value, f"lower num_speculative_tokens in {flag}")
        case "few_drafts_accepted" if settings.flags.get("--spec-type", "").startswith("ngram"):
            return _turn("drop", "--spec-type", settings.flags["--spec-type"])
    # llama-server's -c is for all slots together, so a slot's context is not its value.
    if sign.knob == "context" and settings.kind != "llama-server":
        value = str(model.context)
    return _turn("lower" if sign.cause in _LOWERED else "raise", flag, value, _afterthought(sign, settings))


def _advice(model: ModelInfo, signs: Iterable[Sign]) -> list[Advice]:
    settings = ServerSettings(model)
    return [
        Advice(sign.cause, _EVIDENCE[sign.cause](sign.amount, sign.beside), change)
        for sign in signs
        if (change := _change(sign, settings, model))
    ]


def watching_advice(snapshot: Snapshot) -> list[Advice]:
    model, traffic = snapshot.model, snapshot.traffic
    if model is None or traffic is None:
        return []
    return _advice(model, while_watching(model, traffic, snapshot.in_flight, snapshot.run))


def bench_advice(bench: BenchSnapshot) -> list[Advice]:
    model = bench.model
    return _advice(model, after_bench(model, bench.rows)) if model and model.server else []
