"""The settings that bear on a server's speed, as each kind of server spells them."""

from typing import Literal, NamedTuple

from gputop_llm.core.model import ModelInfo

Knob = Literal[
    "slots", "threads", "prefill threads", "kv type", "cache size", "context", "gpu layers", "chunk",
    "pass size", "prefix cache", "keep alive", "speculation", "draft length",
]  # fmt: skip


class Setting(NamedTuple):
    spelling: str
    keys: tuple[str, ...] = ()
    """Where `Server.flags` holds it, if not under its spelling. The first that is present counts."""


_LLAMA_SERVER: dict[Knob, Setting] = {
    "slots": Setting("-np", ("--parallel",)),
    "threads": Setting("-t", ("--threads",)),
    "prefill threads": Setting("-tb", ("--threads-batch",)),
    "kv type": Setting("-ctk", ("--cache-type-k",)),
    "cache size": Setting("-c", ("--ctx-size",)),
    "context": Setting("-c", ("--ctx-size",)),
    "gpu layers": Setting("-ngl", ("--n-gpu-layers",)),
    "chunk": Setting("-ub", ("--ubatch-size",)),
    "pass size": Setting("-b", ("--batch-size",)),
    "prefix cache": Setting("--cache-ram"),
    "speculation": Setting("--spec-type"),
    "draft length": Setting("--spec-draft-n-max"),
}
_VLLM: dict[Knob, Setting] = {
    "slots": Setting("--max-num-seqs"),
    "kv type": Setting("--kv-cache-dtype"),
    "cache size": Setting("--gpu-memory-utilization"),
    "context": Setting("--max-model-len"),
    "gpu layers": Setting("--cpu-offload-gb"),
    "chunk": Setting("--max-num-batched-tokens"),
    "pass size": Setting("--max-num-batched-tokens"),
    "prefix cache": Setting("--enable-prefix-caching"),
    "speculation": Setting("--speculative-config"),
    "draft length": Setting("--speculative-config"),
}
_SGLANG: dict[Knob, Setting] = {
    "slots": Setting("--max-running-requests"),
    "kv type": Setting("--kv-cache-dtype"),
    "cache size": Setting("--mem-fraction-static"),
    "context": Setting("--context-length"),
    "gpu layers": Setting("--cpu-offload-gb"),
    "chunk": Setting("--chunked-prefill-size"),
    "pass size": Setting("--chunked-prefill-size"),
    "prefix cache": Setting("--disable-radix-cache"),
    "speculation": Setting("--speculative-algorithm"),
    "draft length": Setting("--speculative-num-draft-tokens"),
}
_OLLAMA: dict[Knob, Setting] = {
    "slots": Setting("OLLAMA_NUM_PARALLEL", ("--parallel", "OLLAMA_NUM_PARALLEL")),
    "threads": Setting("num_thread", ("--threads", "num_thread")),
    "kv type": Setting("OLLAMA_KV_CACHE_TYPE"),
    "context": Setting("num_ctx"),
    "gpu layers": Setting("num_gpu"),
    "chunk": Setting("num_batch"),
    "pass size": Setting("num_batch"),
    "keep alive": Setting("OLLAMA_KEEP_ALIVE"),
    "speculation": Setting("draft_num_predict"),
    "draft length": Setting("draft_num_predict"),
}
_BY_KIND = {"llama-server": _LLAMA_SERVER, "vllm": _VLLM, "sglang": _SGLANG, "ollama": _OLLAMA}
ENOUGH_DRAFTS = 100
"""Fewer drafted tokens than this say too little of their acceptance."""
_PREFIX_CACHE_OFF = ("--no-cache-prompt", "--no-enable-prefix-caching", "--disable-radix-cache")


class ServerSettings:
    """One server's. A kind that is not listed above has none, and so gets no advice."""

    def __init__(self, model: ModelInfo) -> None:
        self.flags = dict(model.server.flags) if model.server else {}
        # llama-swap has flags only if it starts a llama-server.
        self.kind = "llama-server" if model.engine == "llama-swap" and self.flags else model.engine
        self._settings = _BY_KIND.get(self.kind, {}) if model.server else {}

    def has(self, knob: Knob) -> bool:
        return knob in self._settings

    def spelling(self, knob: Knob) -> str:
        return self._settings[knob].spelling

    def value(self, knob: Knob) -> str | None:
        """None if it was not given, or could not be read."""
        setting = self._settings.get(knob)
        keys = (setting.keys or (setting.spelling,)) if setting else ()
        return next((self.flags[key] for key in keys if key in self.flags), None)

    def count(self, knob: Knob) -> int | None:
        return positive_count(self.value(knob) or "")

    @property
    def prefix_cache_off(self) -> str | None:
        """The flag that switches it off, if one was given."""
        return next((name for name in _PREFIX_CACHE_OFF if name in self.flags), None)


def positive_count(text: str) -> int | None:
    """The value, if it is a positive whole number. To vLLM, 8k is 8,000 and 8K is 8,192."""
    factor = {"k": 1000, "K": 1024}.get(text[-1:], 1)
    digits = text[:-1] if factor > 1 else text
    return int(digits) * factor if digits.isdecimal() and len(digits) < 9 and int(digits) else None
