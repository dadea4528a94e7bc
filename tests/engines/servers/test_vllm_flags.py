"""Spellings and values that vLLM 0.35.0 accepts."""

import pytest

from gputop_llm.engines.servers.flags import from_words
from gputop_llm.engines.servers.kinds import dialect_of

VLLM = dialect_of("vllm")


def flags(*words):
    return from_words(VLLM.known_flags, words)


@pytest.mark.parametrize(("text", "tokens"), [("8k", 8000), ("8K", 8192), ("512", 512), ("k", None)])
def test_a_count_may_have_a_suffix(text, tokens):
    assert VLLM.prefill_chunk(flags("--max_num_batched_tokens", text)) == tokens


@pytest.mark.parametrize(
    ("kind", "bits"),
    [("turboquant_k8v4", 6), ("int4_per_token_head", 4), ("octave_k3v3", 3), ("bfloat16", 16)],
)
def test_the_size_of_a_cache_type(kind, bits):
    assert VLLM.kv_element_bytes(flags("--kv-cache-dtype", kind)) * 8 == bits


def test_layers_that_are_prefetched_are_off_the_gpu():
    assert [VLLM.offloads(flags("--offload-group-size", size), 32) for size in "08"] == [False, True]
