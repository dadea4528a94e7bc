"""Well-known models by name, so that `fit` needs no network. The sizes are from each one's config.json."""

import re

from gputop_llm.models.designs import Design, Latent, design_header

__all__ = ["BEST_KNOWN", "DESIGNS", "Design", "built_in_name", "design_header"]

_GPT_OSS = Design(24, 2880, 64, 8, 64, 2880, 201088, 131072, 32, 4, False, 128, "gpt-oss", "MXFP4")
_GEMMA_3 = Design(62, 5376, 32, 16, 128, 21504, 262144, 131072, tied=True, window=1024, architecture="gemma3")
_QWEN_35 = Design(32, 4096, 16, 4, 256, 12288, 248320, 262144, architecture="qwen35", delta_heads=32)
_QWEN_35_MOE = Design(
    40, 2048, 16, 2, 256, 512, 248320, 262144, 256, 8,
    architecture="qwen35moe", shared_mlp=512, delta_heads=32,
)  # fmt: skip
DESIGNS = {
    "llama-2-7b": Design(32, 4096, 32, 32, 128, 11008, 32000, 4096),
    "llama-2-13b": Design(40, 5120, 40, 40, 128, 13824, 32000, 4096),
    "llama-2-70b": Design(80, 8192, 64, 8, 128, 28672, 32000, 4096),
    "llama-3-8b": Design(32, 4096, 32, 8, 128, 14336, 128256, 8192),
    "llama-3-70b": Design(80, 8192, 64, 8, 128, 28672, 128256, 8192),
    "llama-3.1-8b": Design(32, 4096, 32, 8, 128, 14336, 128256, 131072),
    "llama-3.1-70b": Design(80, 8192, 64, 8, 128, 28672, 128256, 131072),
    "llama-3.1-405b": Design(126, 16384, 128, 8, 128, 53248, 128256, 131072),
    "llama-3.2-3b": Design(28, 3072, 24, 8, 128, 8192, 128256, 131072, tied=True),
    "llama-3.3-70b": Design(80, 8192, 64, 8, 128, 28672, 128256, 131072),
    "llama-4-scout": Design(
        48, 5120, 40, 8, 128, 8192, 202048, 10485760, 16, 1,
        window=8192, architecture="llama4", shared_mlp=8192,
    ),
    "gemma-3-12b": _GEMMA_3._replace(layers=48, width=3840, heads=16, kv_heads=8, head_size=256, mlp=15360),
    "gemma-3-27b": _GEMMA_3,
    "gemma-4-26b-a4b": Design(
        30, 2816, 16, 8, 256, 704, 262144, 262144, 128, 8,
        tied=True, window=1024, architecture="gemma4", shared_mlp=2112, global_kv_heads=2,
    ),
    "gemma-4-31b": Design(
        60, 5376, 32, 16, 256, 21504, 262144, 262144,
        tied=True, window=1024, architecture="gemma4", global_kv_heads=4,
    ),
    "qwen3-4b": Design(36, 2560, 32, 8, 128, 9728, 151936, 40960, tied=True),
    "qwen3-8b": Design(36, 4096, 32, 8, 128, 12288, 151936, 40960),
    "qwen3-14b": Design(40, 5120, 40, 8, 128, 17408, 151936, 40960),
    "qwen3-32b": Design(64, 5120, 64, 8, 128, 25600, 151936, 40960),
    "qwen3-30b-a3b": Design(48, 2048, 32, 4, 128, 768, 151936, 40960, 128, 8),
    "qwen3-235b-a22b": Design(94, 4096, 64, 4, 128, 1536, 151936, 40960, 128, 8),
    "qwen3-next-80b-a3b": _QWEN_35_MOE._replace(
        layers=48, vocabulary=151936, experts=512, experts_used=10, architecture="qwen3next"
    ),
    "qwen3.5-9b": _QWEN_35,
    "qwen3.5-27b": _QWEN_35._replace(layers=64, width=5120, heads=24, mlp=17408, delta_heads=48),
    "qwen3.5-35b-a3b": _QWEN_35_MOE,
    "qwen3.5-122b-a10b": _QWEN_35_MOE._replace(
        layers=48, width=3072, heads=32, mlp=1024, shared_mlp=1024, delta_heads=64
    ),
    "mistral-7b": Design(32, 4096, 32, 8, 128, 14336, 32768, 32768),
    "mistral-small-24b": Design(40, 5120, 32, 8, 128, 32768, 131072, 131072),
    "mixtral-8x7b": Design(32, 4096, 32, 8, 128, 14336, 32000, 32768, 8, 2),
    "phi-4": Design(40, 5120, 40, 10, 128, 17920, 100352, 16384),
    "gpt-oss-20b": _GPT_OSS,
    "gpt-oss-120b": _GPT_OSS._replace(layers=36, experts=128),
    "nemotron-3-nano-30b-a3b": Design(
        52, 2688, 32, 2, 128, 1856, 131072, 262144, 128, 6, architecture="nemotron_h_moe", shared_mlp=3712,
        pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    ),
    "glm-4.7-flash": Design(
        47, 2048, 20, 1, 192, 1536, 154880, 202752, 64, 4, architecture="deepseek2", shared_mlp=1536,
        dense_layers=1, dense_mlp=10240, latent=Latent(768, 512, 64, 256),
    ),
    "deepseek-v3.1": Design(
        61, 7168, 128, 1, 128, 2048, 129280, 163840, 256, 8, architecture="deepseek2", shared_mlp=2048,
        dense_layers=3, dense_mlp=18432, latent=Latent(1536, 512, 64, 128), released_as="FP8",
    ),
}  # fmt: skip
BEST_KNOWN = (
    "llama-3.2-3b", "llama-3.1-8b", "qwen3.5-9b", "gemma-3-12b", "qwen3-14b", "gpt-oss-20b",
    "mistral-small-24b", "gemma-4-26b-a4b", "qwen3.5-27b", "glm-4.7-flash", "qwen3-30b-a3b", "gemma-4-31b",
    "nemotron-3-nano-30b-a3b", "qwen3-32b", "qwen3.5-35b-a3b", "llama-3.3-70b", "qwen3-next-80b-a3b",
    "gpt-oss-120b", "qwen3.5-122b-a10b", "qwen3-235b-a22b", "deepseek-v3.1",
)  # fmt: skip
"""What `fit` tries on a card when it is given no model, from the smallest."""


def built_in_name(typed: str) -> str | None:
    def key(name: str) -> str:
        return re.sub(r"[\s_-]", "", name.lower())

    return next((name for name in DESIGNS if key(name) == key(typed)), None)
