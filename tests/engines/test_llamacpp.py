"""The real llama.cpp, on real and random models."""

import json
import resource

import llama_cpp
import pytest
from transformers import AutoTokenizer

from benchmarks.gpu_check.bench import settled, wait_until
from gputop_llm.core.commands import Settings
from gputop_llm.core.model import CPU
from gputop_llm.engines.llamacpp.files import gguf_file
from gputop_llm.engines.llamacpp.gpu_roofs import measure_backend
from gputop_llm.engines.llamacpp.placement import read_placements
from gputop_llm.models.conversion.gguf_vocab import LLAMA3_SPLIT
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.formats.gguf_header import read_gguf
from gputop_llm.models.formats.gguf_shape import gguf_shape
from gputop_llm.models.locate import Located
from tests.support import GREEDY, SMOL, answer, cli, loaded, mean_kl, reference_logits, run, variant

TEXT = "In 1440, Gutenberg's press   printed 12345 pages.\n\n\tdef f(x): return x**2  # naïve 🦙 DON'T " * 3


def converted(folder, quant=None):
    return gguf_file(Located("test", folder, ModelFolder(folder), quant), lambda *args: None)


def divergence(folder):
    tokens = AutoTokenizer.from_pretrained(folder).encode(TEXT)
    model = llama_cpp.Llama(str(converted(folder)), logits_all=True, verbose=False)
    assert model.tokenize(TEXT.encode(), special=True) == tokens
    model.eval(tokens)
    return mean_kl(reference_logits(folder, tokens), model.scores[: len(tokens)])


@pytest.mark.slow
def test_the_converted_smollm2_matches_transformers(smol):
    assert divergence(smol) < 1e-3


def test_llama3s_tokenizer_and_rope_scaling_match_transformers(toy, tmp_path):
    tokenizer = json.loads((toy() / "tokenizer.json").read_text())
    tokenizer["model"]["ignore_merges"] = True
    tokenizer["pre_tokenizer"]["pretokenizers"] = [
        {"type": "Split", "pattern": {"Regex": LLAMA3_SPLIT}, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False},
    ]
    bos, sequence = (
        {"SpecialToken": {"id": "<|im_start|>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    )
    special = {"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}}
    template = {
        "type": "TemplateProcessing",
        "single": [bos, sequence],
        "pair": [bos, sequence],
        "special_tokens": special,
    }
    tokenizer["post_processor"] = {"type": "Sequence", "processors": [template]}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
    }
    scaling = {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }
    files = {"tokenizer.json": tokenizer, "tokenizer_config.json": settings}
    assert divergence(variant(toy(), tmp_path / "llama3", files=files, rope_scaling=scaling)) < 1e-4


@pytest.mark.parametrize(
    ("quant", "size", "bits"),
    [
        ("F16", 269_100_288, 16.0),
        ("Q8_0", 143_025_408, 8.51),
        ("Q4_K_M", 103_668_480, 6.17),
        ("Q4_0", 89_941_248, 5.35),
        ("Q2_K", 86_416_128, 5.14),
    ],
)
def test_smollm2_check_values(smol, quant, size, bits):
    shape = gguf_shape(read_gguf(converted(smol, quant)))
    assert (shape.multiplied.bytes, shape.parameters, 2 * shape.kv_elements_per_token) == (
        size,
        134_515_008,
        23_040,
    )
    assert shape.bits_per_weight == pytest.approx(bits, abs=0.006)


@pytest.mark.slow
def test_a_hub_id_answers_and_is_converted_only_once(smol):
    arguments = ["run", SMOL, "-p", "What is the capital of France?", "--greedy", "--measure-roofs", "never"]
    first, second = cli(*arguments), cli(*arguments)
    assert "Paris" in first.stdout and first.stdout == second.stdout
    assert "Converting" not in second.stderr
    assert (
        "llama.cpp (ExLlamaV2 needs a GPU, and none was found)" in second.stderr and "(stop)" in second.stderr
    )


@pytest.mark.slow
def test_a_follow_up_reuses_the_cache_and_a_rerun_gives_the_same_answer_without_it(smol):
    with loaded(smol, Settings(24, GREEDY)) as session:
        answer(session, "My name is Ada. Say hello.")
        follow_up = answer(session, "What is my name?")
        session.rerun()
        rerun = settled(session)
        session.clear()
        fresh = answer(session, "What is my name?")
    assert "Ada" in follow_up.turns[-1].answer and "Ada" not in fresh.turns[-1].answer
    assert follow_up.run.cached_tokens > 30 and (rerun.run.cached_tokens, fresh.run.cached_tokens) == (0, 0)
    assert [turn.answer[:12] for turn in rerun.turns] == [turn.answer[:12] for turn in follow_up.turns]


def test_a_prefill_can_be_cancelled_and_what_was_asked_meanwhile_runs_after_it(smol):
    with loaded(smol, context=4096) as session:
        session.ask(" the" * 4000)
        assert wait_until(lambda: session.snapshot().run, 30)
        session.clear()
        snapshot = answer(session, "Hello")
    assert [(each.finish_reason, each.generated_tokens > 0) for each in snapshot.runs] == [
        ("cancelled", False),
        ("length", True),
    ]
    assert [turn.prompt for turn in snapshot.turns] == ["Hello"]


@pytest.mark.slow
def test_a_seed_repeats_and_another_differs(toy):
    texts = [run(toy(), "--seed", seed, "--repeat-penalty", 1.1)["text"] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_a_long_prompt_is_refused_and_the_model_stays_loaded(toy):
    with loaded(toy(), Settings(100, GREEDY, ignore_eos=True, raw=True), context=64) as session:
        refused, filled = answer(session, " the" * 64), answer(session, " the" * 60)
    assert (
        refused.failure.bad_input
        and "64 tokens" in refused.failure.message
        and "--context" in refused.failure.message
    )
    assert (filled.run.generated_tokens, filled.run.finish_reason) == (
        4,
        "length",
    ) and "filled the context" in filled.notice


def test_a_quantized_cache_is_counted(smol):
    assert run(smol, "--kv", "q8")["model"]["kv_bytes_per_token"] == 23_040 * 17 // 32


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "it is a GPT2LMHeadModel"),
        ({"rope_scaling": {"type": "yarn"}}, "RoPE scaling (yarn)"),
        ({"files": {"tokenizer.json": {"model": {"type": "Unigram"}}}}, "only those of SmolLM and Llama 3"),
        ({"files": {"config.json": b"{"}}, "not valid JSON"),
        ({"files": {"model.safetensors": b"version https://git-lfs"}}, "git lfs pull"),
        (
            {
                "files": {
                    "model.safetensors.index.json": {
                        "weight_map": {"a": "model.safetensors", "b": "two.safetensors"}
                    }
                }
            },
            "lacks two.safetensors",
        ),
        ({"without": ["model.safetensors"]}, "no .safetensors file"),
        ({"num_hidden_layers": 3}, "llama.cpp cannot load"),
        ({"max_position_embeddings": 128}, "trained for 128 tokens"),
        (
            {"files": {"chat_template.jinja": b"{{ ''.__class__.__mro__[1].__subclasses__() }}"}},
            "chat template failed",
        ),
    ],
)
def test_a_bad_folder_gets_one_message(toy, tmp_path, changes, words):
    assert words in run(variant(toy(), tmp_path / "bad", **changes), status=2)["error"]


def test_a_truncated_gguf(toy, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(converted(toy()).read_bytes()[:-1000])
    assert "is truncated" in run(tmp_path / "cut.gguf", status=2)["error"]


@pytest.mark.parametrize("step", ["convert", "quantize"])
def test_a_full_disk_leaves_no_half_written_file(toy, tmp_path, monkeypatch, step):
    model = toy() if step == "convert" else f"{converted(toy())}:Q8_0"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    done = cli(
        "run", model, "-p", "Hi", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, 2**22))
    )
    assert done.returncode == 1 and "space" in done.stderr
    assert [path.suffix for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size] == []


def test_placement_is_read_from_the_log():
    log = [
        "llama_prepare_model_devices: using device CUDA0 (NVIDIA RTX (tm) 4090) (0000:1A:00.0) - 23000 "
        "MiB free\n",
        "llama_prepare_model_devices: using device MTL0 (Apple M3) (unknown id) - 9000 MiB free\n",
        *(
            f"load_tensors: layer {n:3} assigned to device {name}, is_swa = 0\n"
            for n, name in enumerate(["CPU", "CUDA0", "CUDA0", "MTL0"])
        ),
    ]
    found = [(p.device, p.name, p.layers, p.head) for p in read_placements(log, 3, "Xeon").values()]
    assert found == [
        (CPU, "Xeon", (0,), False),
        ("0000:1a:00.0", "NVIDIA RTX (tm) 4090", (1, 2), False),
        ("MTL0", "Apple M3", (), True),
    ]


def test_the_ggml_roof_kernels_run():
    rates = measure_backend("CPU", stream_bytes=2**22, side=64)
    assert rates.bandwidth > 0 and rates.compute > 0
    with pytest.raises(RuntimeError):
        measure_backend("no such device")
