"""How vLLM and SGLang divide a card's memory, and which cards and splits they take.

The rules are those of vLLM 0.35 and of SGLang's server_args.py. docs/fit-serving.md lists them.
"""

import re
from collections import Counter
from typing import NamedTuple

from gputop_llm.core.fit.cards import Card
from gputop_llm.core.shape import Attention, ModelShape
from gputop_llm.core.units import GIB

SERVING_ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
BLOCK_TOKENS = {"vllm": 64, "sglang": 1}
_MIB = 2**20
# Assumed: the engines measure these as they start.
_CONTEXT_BYTES, _GRAPH_BYTES, _NCCL_BYTES = 0.6 * GIB, 0.6 * GIB, 1 * GIB
_ACTIVATION_BYTES_PER_WIDTH, _COPIES_OF_LOGITS = 32, 8
# By the GiB that a card stays under: SGLang's chunk, and its largest graph on under 4 cards and on more.
_SGLANG_SIZES = ((20, 2048, 8, 8), (35, 2048, 24, 80), (60, 4096, 32, 160), (160, 8192, 256, 512))
_CAPABILITIES = (
    (r"\bP(4|40|100)\b|GTX 10", 6.0),
    (r"V100|Titan V", 7.0),
    (r"\bT4\b|RTX 20[678]0|Quadro RTX", 7.5),
    (r"RTX 40[5-9]0|Ada|\bL(4|20|40S?)\b", 8.9),
    (r"\bG?H[128]00\b", 9.0),
    (r"RTX 50[5-9]0|RTX PRO|\bG?B(10|[23]00)\b", 10.0),
)
_AMPERE = 8.0
_LEAST_CAPABILITY = {"FP8": 7.5, "AWQ": 7.5, "NVFP4": 7.5, "MXFP4": 8.0}


class Allowance(NamedTuple):
    share: float
    """The engine's own setting."""
    bytes: float
    """What that leaves of one card for weights and cache."""


def capability(card: Card) -> float:
    """CUDA's compute capability, by the card's name. An unknown card is taken for an Ampere."""
    return next((level for names, level in _CAPABILITIES if re.search(names, card.name, re.I)), _AMPERE)


def card_obstacle(card: Card, engine: str, quant: str) -> str | None:
    title = SERVING_ENGINES[engine]
    if card.memory == "RAM" or card.vendor == "Apple":
        return f"{title} is predicted for NVIDIA's and AMD's GPUs only."
    if capability(card) < _LEAST_CAPABILITY.get(quant, 7.0):
        return f"It is too old for {quant} under {title}."
    return None


def vllm_limits(card: Card) -> tuple[int, int]:
    """The tokens and the streams of one step, by default."""
    if card.usable_bytes >= 160 * GIB:
        return 16384, 1024
    is_large = card.usable_bytes >= 70 * GIB and not re.search("A100|GB10", card.name)
    return (8192, 1024) if is_large else (2048, 256)


def _vllm_allowance(shape: ModelShape, card: Card, ways: int, share: float | None) -> Allowance:
    """It takes the whole card but a margin, and keeps its peak of activations free."""
    chunk, streams = vllm_limits(card)
    vocabulary = shape.head.matrix_parameters // (shape.width or 1)
    peak = max(
        chunk * shape.width * _ACTIVATION_BYTES_PER_WIDTH, _COPIES_OF_LOGITS * 4 * streams * vocabulary
    )
    margin = max((3 if card.vendor == "AMD" else 1) * GIB, 0.75 * peak)
    taken = min(card.usable_bytes * (share or 1), card.usable_bytes - margin)
    return Allowance(share or 1, taken - peak - _CONTEXT_BYTES - _GRAPH_BYTES - _NCCL_BYTES * (ways > 1))


def _sglang_share(card: Card, ways: int) -> float:
    memory = card.usable_bytes
    sizes = (each[1:] for each in _SGLANG_SIZES if memory < each[0] * GIB)
    chunk, graph_on_few, graph_on_many = next(sizes, (16384, 512, 512))
    reserved = (512 + 1.5 * chunk + 2 * (graph_on_few if ways < 4 else graph_on_many) + 128 * ways) * _MIB
    if memory > 60 * GIB:
        reserved = max(reserved, 10 * GIB)
    return max(0, round(1 - reserved / memory, 3))


def allowance(shape: ModelShape, card: Card, ways: int, engine: str, share: float | None) -> Allowance:
    if engine == "vllm":
        return _vllm_allowance(shape, card, ways, share)
    share = share or _sglang_share(card, ways)
    return Allowance(share, share * (card.usable_bytes - _CONTEXT_BYTES - _NCCL_BYTES * (ways > 1)))


class Cache:
    """A model's cache in blocks, and its heads as tensor parallelism deals them out."""

    def __init__(self, shape: ModelShape, engine: str, element_bytes: int) -> None:
        self._heads, self._state_bytes = shape.heads, shape.state_bytes
        self._engine, self._element_bytes = engine, element_bytes
        self._kinds = Counter(layer.attention for layer in shape.layers if layer.attention)

    def _kv_heads(self, kind: Attention) -> int:
        """The FLOPs go by the heads, and the elements by the KV heads. A latent cache counts as one."""
        return max(1, round(2 * self._heads * kind.kv_elements / kind.flops)) if kind.flops else 1

    def divides(self, ways: int) -> bool:
        """Every card needs as many heads, and either whole KV heads or a copy of one."""
        kv_heads = map(self._kv_heads, self._kinds)
        return self._heads % ways == 0 and all(n % ways == 0 or ways % n == 0 for n in kv_heads)

    def _bytes_per_token(self, kind: Attention, ways: int) -> float:
        return self._element_bytes * kind.kv_elements / min(ways, self._kv_heads(kind))

    def stream_bytes(self, context: int, ways: int) -> float:
        """What one full stream holds on each card."""
        block, held = BLOCK_TOKENS[self._engine], self._state_bytes / ways
        for kind, layers in self._kinds.items():
            # vLLM frees the blocks that have left a window.
            frees = kind.window and self._engine == "vllm"
            tokens = min(context, (kind.window or 0) + block) if frees else context
            held += kind.stores * layers * -(-tokens // block) * block * self._bytes_per_token(kind, ways)
        return held

    def read_share(self, ways: int) -> float:
        """The share of the cache that each card reads: over 1 / ways where KV heads are copied."""
        whole = self.stream_bytes(BLOCK_TOKENS["vllm"], 1)
        return self.stream_bytes(BLOCK_TOKENS["vllm"], ways) / whole if whole else 1
