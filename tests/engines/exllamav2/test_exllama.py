"""The real exllamav2 package in our real worker, on CPU torch, with stand-ins for its CUDA extension."""

import json
import pickle

import numpy as np
import pytest
from transformers import AutoTokenizer

from benchmarks.gpu_check.bench import settled, wait_until
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Settings
from tests.support import GREEDY, answer, loaded, mean_kl, reference_logits, run, variant

QUESTION = "What is the capital of France? Answer in one sentence."


@pytest.fixture
def samples(cuda, tmp_path):
    """The sampler's last calls: the logits it was given, its settings and its choice."""
    file = tmp_path / "samples"
    cuda.setenv("STANDIN_SAMPLES", str(file))

    def last(count):
        calls = []
        with file.open("rb") as stream:
            while stream.peek(1):
                calls.append(pickle.load(stream))
        return calls[-count:]

    return last


@pytest.fixture
def divergence(samples):
    """Mean KL between transformers and the logits that the worker really sampled from."""

    def measure(model, *arguments, reference=None, prompt=QUESTION):
        result = run(model, "--greedy", *arguments, prompt=prompt)
        reference, calls = reference or model, samples(result["generated_tokens"])
        chat = [{"role": "user", "content": prompt}]
        tokens = AutoTokenizer.from_pretrained(reference).apply_chat_template(
            chat, add_generation_prompt=True
        )["input_ids"]
        assert result["prompt_tokens"] == len(tokens)
        expected = reference_logits(reference, tokens + [call["token"] for call in calls[:-1]])[
            len(tokens) - 1 :
        ]
        return mean_kl(expected, np.stack([call["logits"] for call in calls])), result

    return measure


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["unpaged torch", "paged flash-attn"])
def test_smollm2_matches_transformers(smol, divergence, request, attention):
    if "flash" in attention:
        request.getfixturevalue("flash")
    kl, result = divergence(smol, "--context", 256, "--max-tokens", 24)
    assert kl < 1e-3
    assert (result["model"]["engine"], result["model"]["attention"]) == ("exllamav2", attention)
    assert ("Paris" in result["text"], result["finish_reason"]) == (True, "stop")


@pytest.mark.slow
def test_the_comparison_fails_without_the_mask_fix(smol, cuda, divergence):
    cuda.setenv("STANDIN_SABOTAGE", "restore_causal_mask,check_causality")
    assert divergence(smol, "--context", 256)[0] > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("model", [pytest.param("real", marks=pytest.mark.slow), "random"])
def test_the_causality_test_refuses_a_model_without_the_mask_fix(smol, toy, cuda, model):
    cuda.setenv("STANDIN_SABOTAGE", "restore_causal_mask")
    assert (
        "causality test failed"
        in run(smol if model == "real" else toy(), "--context", 256, status=1)["error"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "bits"), [("exl2", 4), ("gptq", 4)])
def test_packed_models_match_their_dequantized_weights(toy, divergence, kind, bits):
    kl, result = divergence(toy(kind, bits), reference=toy(kind, bits, dequantized=True))
    assert kl < 1e-4 and result["model"]["format"] == kind.upper()


@pytest.mark.slow
def test_a_prompt_of_several_chunks_stays_causal(toy, tmp_path, divergence):
    model = variant(toy(), tmp_path / "long", max_position_embeddings=4096)
    kl, result = divergence(model, "--context", 2560, prompt=" ".join(map(str, range(600))))
    assert kl < 1e-4 and result["prompt_tokens"] > 2048


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "layers"), [(["--gpu-split", "0.0032,1"], [1, 1]), (["--tensor-parallel"], [2, 2])]
)
def test_splits_give_the_same_logits_and_name_their_gpus_by_uuid(toy, cuda, divergence, flags, layers):
    cuda.setenv("STANDIN_GPUS", "a100,rtx4090,h100")
    cuda.setenv("STANDIN_CUDA_GPUS", "2")
    kl, result = divergence(toy("exl2", 8), *flags, reference=toy("exl2", 8, dequantized=True))
    assert kl < 1e-4
    assert [device["reading"]["index"] for device in result["devices"]] == [2, 1]
    assert [device["layers"] for device in result["devices"]] == layers
    added = result["decode"]["bandwidth_roof_bytes_s"] == pytest.approx(3352e9 + 1008e9)
    assert added == ("--tensor-parallel" in flags)


@pytest.mark.slow
def test_a_transformers_5_config_in_a_folder_with_brackets(toy, tmp_path, divergence):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    model = variant(toy(), tmp_path / "my [new] model", rope_theta=..., rope_parameters=rope)
    assert divergence(model)[0] < 1e-4


@pytest.mark.slow
def test_sampling_settings_reach_the_sampler(toy, samples):
    run(toy(), "--temperature", 1.5, "--top-k", 7, "--top-p", 0.5, "--min-p", 0.25)
    call = samples(1)[0]
    assert [call[key] for key in ("temperature", "top_k", "top_p", "min_p")] == [1.5, 7, 0.5, 0.25]


@pytest.mark.slow
def test_every_stop_token_stops_and_split_characters_are_counted(toy, smol, cuda, tmp_path):
    tokenizer, script = AutoTokenizer.from_pretrained(smol), tmp_path / "script"
    cuda.setenv("STANDIN_SCRIPT", str(script))
    text, word = tokenizer.encode("Hi 🦙!"), tokenizer.encode(" end")[0]
    assert len(text) > 4
    files = {"generation_config.json": {"eos_token_id": [4, word]}}
    with loaded(
        variant(toy(), tmp_path / "stops", files=files, eos_token_id=[0, 3]), Settings(20, GREEDY)
    ) as session:
        for stop in (0, 2, 3, 4, word):
            script.write_text(" ".join(map(str, [*text, stop])))
            snapshot = answer(session, "Hello")
            assert (snapshot.turns[-1].answer, snapshot.run.finish_reason) == ("Hi 🦙!", "stop")
            assert snapshot.run.generated_tokens == len(text) + 1


@pytest.mark.slow
@pytest.mark.parametrize("paged", [False, True])
def test_only_a_follow_up_reuses_the_cache_and_cancel_leaves_the_worker_usable(toy, cuda, request, paged):
    if paged:
        request.getfixturevalue("flash")
    events = []
    with loaded(toy(), Settings(2000, GREEDY, ignore_eos=True), events, context=1024) as session:

        def cancelled(start):
            start()
            assert wait_until(
                lambda: (r := session.snapshot().run) and not r.finish_reason and r.generated_tokens, 30
            )
            session.stop()
            return settled(session).run

        first = cancelled(lambda: session.ask(" the" * 300))
        follow_up, rerun = cancelled(lambda: session.ask("More")), cancelled(session.rerun)
    assert [each.finish_reason for each in (first, follow_up, rerun)] == ["cancelled"] * 3
    assert (first.cached_tokens, rerun.cached_tokens) == (0, 0) and follow_up.cached_tokens >= 256
    assert follow_up.prefill.tokens == follow_up.prompt_tokens - 1 - follow_up.cached_tokens
    assert 0 < first.prefill.seconds < first.ttft_s
    stages = [event.stage for event in events if isinstance(event, ev.Progress)]
    assert stages.index("Loading weights") < stages.index("Testing causality") < stages.index("Warming up")


@pytest.mark.slow
def test_a_quantized_model_is_warmed_past_graph_capture(toy, samples):
    run(toy("exl2", 4))
    assert len(samples(10**6)) >= 210 + 8


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", [("STANDIN_CAPABILITY", "7"), ("STANDIN_FLASH_ERROR", "undefined symbol")]
)
def test_an_old_gpu_or_a_broken_flash_attn_falls_back(toy, cuda, flash, setting):
    cuda.setenv(*setting)
    assert run(toy())["model"]["attention"] == "unpaged torch"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "flags", "words"),
    [
        ({"architectures": ["FutureForCausalLM"]}, [], "does not know the architecture FutureForCausalLM"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4}}, [], "RoPE scaling"),
        ({"num_hidden_layers": 3}, [], "Could not find"),
        ({"without": ["tokenizer.json"]}, [], "no tokenizer.json"),
        ({}, ["--gpu-split", "0.0001"], "does not fit the sizes in --gpu-split"),
        ({}, ["--gpu-split", "1,1"], "CUDA sees 1 GPU"),
        ({}, ["--tensor-parallel"], "only for EXL2"),
    ],
)
def test_what_the_library_would_get_wrong_is_refused(toy, cuda, tmp_path, changes, flags, words):
    assert words in run(variant(toy(), tmp_path / "bad", **changes), *flags, status=2)["error"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_running_out_of_memory_is_one_message_and_ends_the_worker(toy, cuda, tmp_path, fault):
    cuda.setenv("STANDIN_FAULT", str(tmp_path / "fault"))
    with loaded(toy()) as session:
        (tmp_path / "fault").write_text(fault)
        snapshot = answer(session, "Hello")
    assert snapshot.status == "empty" and snapshot.failure.message.startswith(
        "Out of GPU memory. Use a smaller"
    )


@pytest.mark.slow
def test_an_extension_for_another_torch(toy, cuda):
    cuda.setenv("STANDIN_EXTENSION_ERROR", "undefined symbol: _ZN3c10")
    assert "prebuilt extension does not load" in run(toy(), status=1)["error"]


def test_without_cuda_a_packed_model_says_what_is_missing(toy):
    error = run(toy("exl2", 4), status=1)["error"]
    assert error.startswith("EXL2 models need ExLlamaV2, but torch")


@pytest.mark.slow
def test_a_gpu_that_torch_cannot_use_falls_back_to_llama_cpp_and_says_why(toy, cuda):
    cuda.setenv("STANDIN_CUDA_GPUS", "0")
    model = run(toy())["model"]
    assert (model["engine"], model["engine_reason"]) == (
        "llamacpp",
        "ExLlamaV2 cannot run: torch sees no GPU",
    )


@pytest.mark.slow
def test_roofs_are_never_measured_on_a_shared_gpu_unless_asked_and_are_then_cached(toy, cuda, tmp_path):
    def roofs(mode):
        (device,) = run(toy(), "--measure-roofs", mode)["devices"]
        assert device["roofs"]["nominal"]["bandwidth_bytes_s"] == 3352e9
        return device["roofs"]["measured"]["bandwidth_bytes_s"], device["roofs_note"]

    assert roofs("auto")[0] is None  # Busy before we came, with work that the driver does not list.
    cuda.setenv("STANDIN_BUSY", "0")
    cuda.setenv("STANDIN_OTHER_PID", "1")
    rate, note = roofs("auto")
    assert rate is None and "another process" in note
    assert roofs("always")[0] > 0 and not list(tmp_path.glob("cache/**/roofs/*.json"))
    cuda.delenv("STANDIN_OTHER_PID")
    measured = roofs("auto")
    cuda.setenv("STANDIN_OTHER_PID", "1")
    assert roofs("auto") == measured
    (stored,) = tmp_path.glob("cache/**/roofs/*.json")
    assert json.loads(stored.read_text())["version"] == 1
