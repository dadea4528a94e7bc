"""`fit` for vLLM and SGLang. The measured figures are from the sources that docs/fit-serving.md cites."""

import pytest

import gputop_llm
from gputop_llm.core.errors import BadInput
from gputop_llm.core.units import GIB

pytestmark = pytest.mark.usefixtures("own_state")


@pytest.fixture
def own_state(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def served(model, gpu, engine="vllm", **options):
    (row,) = gputop_llm.fit(model, gpu=gpu, engine=engine, **options).rows
    return row


@pytest.mark.parametrize(
    ("model", "gpu", "streams", "context", "step_ms"),
    [
        ("llama-3.1-8b", "H100 SXM", 8, 733, 7.3),
        ("llama-3.1-8b", "H100 SXM", 64, 733, 11.5),
        ("llama-3.3-70b", "4x H100 SXM", 64, 745, 22.3),
        ("qwen3-30b-a3b", "H100 SXM", 32, 1056, 22.6),
    ],
)
def test_the_range_holds_published_results(model, gpu, streams, context, step_ms):
    row = served(model, gpu, batch=streams, context=2 * context)
    assert row.decode_tok_s_low < streams * 1000 / step_ms < row.decode_tok_s_high
    assert row.basis == "fitted" and not row.decode_assumed and row.prefill_assumed


@pytest.mark.parametrize(("engine", "share", "logged_gib"), [("vllm", 0.9, 8.11), ("sglang", 0.93, 16.46)])
def test_the_cache_is_near_what_the_engines_logged(engine, share, logged_gib):
    """The logs are in vllm-project/vllm#21348."""
    row = served("qwen3-235b-a22b", "4x H100 SXM", engine, quant="FP8", memory_share=share)
    assert row.cache_bytes / 4 / GIB == pytest.approx(logged_gib, abs=2)


def test_sglangs_own_share_of_a_4090():
    assert served("qwen3-8b", "4090", "sglang").memory_share == 0.847


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("model", ["qwen3-32b", "gpt-oss-120b", "qwen3.5-27b", "glm-4.7-flash"])
def test_most_streams_fit_and_one_more_does_not(model, engine):
    most = served(model, "2x H100 SXM", engine, context="32k").most_streams
    rows = [served(model, "2x H100 SXM", engine, context="32k", batch=n) for n in (most, most + 1)]
    assert [row.fits for row in rows] == [True, False] and rows[0].longest_context >= 32768
    for row in rows:
        assert row.fits == (row.weights_bytes + row.kv_bytes + row.buffers_bytes <= row.available_bytes)
    totals, each = zip(*((rate.total_tok_s, rate.stream_tok_s) for rate in rows[0].by_batch), strict=True)
    assert list(totals) == sorted(totals) and list(each) == sorted(each, reverse=True)
    assert totals[-1] == pytest.approx(rows[0].decode_tok_s)


def test_the_cache_comes_in_blocks_and_fp8_halves_it():
    token = 2 * 32 * 8 * 128
    assert served("llama-3.1-8b", "L40S", context=1000).kv_bytes == 1024 * token * 2
    assert served("llama-3.1-8b", "L40S", "sglang", context=1000).kv_bytes == 1000 * token * 2
    halved = served("llama-3.1-8b", "L40S", context=1000, kv="fp8")
    assert halved.kv_bytes == 1024 * token and "--kv-cache-dtype fp8" in halved.flags


def test_tensor_parallelism_needs_a_divisor_and_copies_kv_heads():
    three = served("llama-3.3-70b", "3x H100 SXM")
    assert not three.fits and three.most_streams == 0 and "among 2, 4, 8" in three.notes[0]
    assert "--pipeline-parallel-size 3" in served("llama-3.3-70b", "3x H100 SXM", split="layer").flags
    one, four, eight = (served("qwen3-30b-a3b", f"{n}x H100 SXM").kv_bytes for n in (1, 4, 8))
    assert (four, eight) == (one, 2 * one)
    assert served("glm-4.7-flash", "4x H100 SXM").kv_bytes == 4 * served("glm-4.7-flash", "H100 SXM").kv_bytes


@pytest.mark.parametrize(
    ("model", "quant", "gigabytes"),
    [("qwen3-8b", "nvfp4", 5.152 + 1.245), ("qwen3-8b", "FP8", 9.44), ("gpt-oss-20b", "MXFP4", 13.76)],
)
def test_sizes_are_those_of_the_checkpoints(model, quant, gigabytes):
    assert served(model, "B200", quant=quant).weights_bytes == pytest.approx(gigabytes * 1e9, rel=0.005)


@pytest.mark.parametrize(
    "options", [{"engine": "sglang"}, {"quant": "AWQ"}, {"quant": "GPTQ"}, {"kv": "fp8"}, {"gpu": "4090"}]
)
def test_what_has_no_published_result_says_roofline_only(options):
    result = gputop_llm.fit("qwen3-8b", **{"gpu": "H100 SXM", "engine": "vllm"} | options)
    assert result.rows[0].basis == "roofline only" and "roofline only" in result.answer


def test_cards_that_the_engine_does_not_run_on():
    rows = gputop_llm.fit("qwen3-4b", quant="AWQ", gpu=["P40", "M2 Ultra", "T4"]).rows
    assert [(row.engine, row.fits) for row in rows] == [("vllm", False), ("vllm", False), ("vllm", True)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"engine": "vllm", "quant": "Q4_K_M"}, "vllm does not run Q4_K_M"),
        ({"engine": "llamacpp", "quant": "FP8"}, "give vllm or sglang"),
        ({"engine": "sglang", "kv": "q4"}, "no q4 cache"),
        ({"quant": "Q4_K_M", "kv": "fp8"}, "is for vllm and sglang"),
    ],
)
def test_formats_that_an_engine_lacks_are_refused(options, words):
    with pytest.raises(BadInput, match=words):
        gputop_llm.fit("qwen3-8b", gpu="4090", **options)
