"""Races of real engines."""

import json
import signal
import subprocess
import tracemalloc
import xml.etree.ElementTree as ET
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoTokenizer

from benchmarks.against_llama_perplexity import TEXT
from benchmarks.gpu_check.bench import wait_until
from benchmarks.terminal import Terminal
from gputop_llm.cli.flags import keywords
from gputop_llm.cli.race import arguments as race_arguments
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load, Score, Settings
from gputop_llm.engines.llamacpp.adapter import LlamaEngine
from gputop_llm.engines.local.scoring import score_text
from gputop_llm.models.conversion.derived import derived_folder
from gputop_llm.models.storage import lock_of
from gputop_llm.requests.race import Lanes, plan_race, short_names
from gputop_llm.runtime.race import RacePlan, RaceSession
from tests.cli.test_cli import has_the_promised_keys
from tests.engines.test_llamacpp import converted
from tests.support import GREEDY, PROGRAM, cli, cli_json, ends_soon, reference_logits, variant

QUICK = ["--max-tokens", "12", "--context", "512", "--measure-roofs", "never"]


def race(*arguments, status=0):
    return cli_json("race", *arguments, *QUICK, status=status)


@pytest.fixture
def one_window(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT.read_text()[:2700], encoding="utf-16")
    return ["--text", tmp_path / "text.txt"]


@pytest.mark.slow
def test_smollm2_scores_as_llama_perplexity_does_and_a_model_matches_itself(smol):
    result = race(smol, "--quants", "F16,F16,Q4_0")
    reference, itself, damaged = lanes = result["lanes"]
    assert all(map(has_the_promised_keys, lanes)) and [lane["label"] for lane in lanes] == [
        "F16",
        "F16 #2",
        "Q4_0",
    ]
    assert itself["quality"]["kl_mean"] < 1e-6 and itself["quality"]["top1_agreement"] == 1
    assert (itself["departs_at_token"], itself["text"]) == (None, reference["text"])
    # From `python -m benchmarks.against_llama_perplexity`, with conda-forge's build.
    quality = damaged["quality"]
    assert (quality["kl_mean"], quality["perplexity"]) == pytest.approx((0.2722, 15.07), rel=0.1)
    assert quality["top1_agreement"] == pytest.approx(0.7189, abs=0.02) and quality["tokens"] == 3 * 255
    assert reference["memory_bytes"] > reference["size_bytes"] == 269_100_288

    assert len(damaged["reference_answer"]) == reference["generated_tokens"]
    assert [diff["reference"][0][0] for diff in itself["reference_answer"]] == [
        token["text"] for token in reference["tokens"]
    ]


@pytest.mark.slow
def test_exllama_scores_packed_models_as_transformers_does_and_across_engines(toy, cuda, one_window):
    lanes = race(toy(), toy("exl2", 8), toy("exl2", 4), f"{toy()}:F16", *one_window)["lanes"]
    assert [lane["model"]["engine"] for lane in lanes] == ["exllamav2"] * 3 + ["llamacpp"]
    tokens = AutoTokenizer.from_pretrained(toy()).encode(TEXT.read_text()[:2700])[:512]

    def log_probabilities(folder):
        return reference_logits(folder, tokens)[256:511].log_softmax(-1)

    expected = log_probabilities(toy())
    for lane, bits in zip(lanes[1:3], (8, 4), strict=True):
        found, quality = log_probabilities(toy("exl2", bits, dequantized=True)), lane["quality"]
        kls, surprisals = (
            (expected.exp() * (expected - found)).sum(-1),
            -found[torch.arange(255), tokens[257:]],
        )
        assert quality["kl_mean"] == pytest.approx(float(kls.mean()), rel=0.05)
        assert quality["kl_mean_se"] == pytest.approx(float(kls.std()) / 255**0.5, rel=0.1)
        assert quality["kl_p99"] == pytest.approx(float(kls.sort().values[252]), rel=0.1)
        assert quality["perplexity"] == pytest.approx(float(surprisals.mean().exp()), rel=0.01)
        assert quality["top1_agreement"] == pytest.approx(
            float((expected.argmax(-1) == found.argmax(-1)).float().mean()), abs=0.02
        )
    assert lanes[3]["quality"]["kl_mean"] < 1e-4


@pytest.mark.slow
def test_smollm2_rounded_to_4_bits_on_the_fused_path_is_about_as_good_as_q4_0(
    smol, cuda, one_window, tmp_path
):
    cuda.setenv("STANDIN_CALLS", str(tmp_path / "calls"))
    reference, rounded, gguf = lanes = race(smol, "--quants", "F16,4.0bpw,Q4_0", *one_window)["lanes"]
    assert [lane["model"]["engine"] for lane in lanes] == ["exllamav2", "exllamav2", "llamacpp"]
    assert {"q_attn_forward_1", "q_attn_forward_2", "q_mlp_forward_"} <= set(
        (tmp_path / "calls").read_text().split()
    )
    assert reference["quality"]["kl_floor"] < 1e-5 and rounded["rounding"] == "round-to-nearest"
    assert 0.05 < rounded["quality"]["kl_mean"] <= 1.5 * gguf["quality"]["kl_mean"]


@pytest.mark.slow
def test_kernels_that_vary_give_a_floor_and_each_width_is_made_once(toy, cuda, one_window):
    cuda.setenv("STANDIN_JITTER", "0.01")
    reference, itself = race(toy(), "--quants", "6.0bpw,6bpw", *one_window)["lanes"]
    assert reference["quality"]["kl_floor"] > 1e-5
    assert reference["quality"]["kl_floor"] == pytest.approx(itself["quality"]["kl_mean"], rel=0.3)
    (made,) = cli_json("cache")["files"]
    assert made["name"].endswith("6.0bpw-rtn1.exl2") and made["bytes"] > reference["size_bytes"]
    assert "Removed 1 file" in cli("cache", "clear").stdout and not any(
        map(Path.is_dir, derived_folder().iterdir())
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--quants", "f16,4.0bpw,Q4_0"], [("m", "exllamav2"), ("m:4.0bpw", None), ("m:Q4_0", None)]),
        (["--quants", "F16,Q4_0"], [("m:F16", None), ("m:Q4_0", None)]),
    ],
)
def test_the_f16_lane_follows_exl2_lanes_onto_exllama(arguments, expected):
    plan = plan_race(
        Lanes(**keywords(race_arguments().parse_args(["m", *arguments]), Lanes)), Load(""), Settings()
    )
    assert [(load.model, load.engine) for load in plan.loads] == expected


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["llamacpp", "exllamav2"])
def test_cache_precision_as_lanes(toy, one_window, request, engine):
    if engine == "exllamav2":
        request.getfixturevalue("cuda")
    lanes = race(toy(), "--kv", "FP16,q8,q4", "--engine", engine, *one_window)["lanes"]
    assert [lane["model"]["kv_bytes_per_token"] for lane in lanes] == [512, 272, 144]
    none, slight, heavy = (lane["quality"]["kl_mean"] for lane in lanes)
    assert none == 0 < slight < heavy / 10


@pytest.mark.slow
def test_a_lane_that_runs_out_of_memory_shows_its_reason_and_the_others_finish(toy, cuda, tmp_path):
    vast = variant(
        toy(), tmp_path / "vast", num_key_value_heads=2**21, num_attention_heads=2**21, head_dim=32
    )
    result = race(toy(), vast, "./nowhere", toy("exl2", 4), "--no-quality", status=1)
    assert [lane["finish_reason"] for lane in result["lanes"]] == ["length", "error", "error", "length"]
    assert any(sentence.startswith("vast failed. Out of GPU memory") for sentence in result["conclusion"])


@pytest.mark.slow
def test_speed_is_shown_with_the_reason_when_quality_is_missing(toy, tmp_path, one_window):
    tokenizer = json.loads((toy() / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["Ġthe"], vocabulary["Ġa"] = vocabulary["Ġa"], vocabulary["Ġthe"]
    other = variant(toy(), tmp_path / "other", files={"tokenizer.json": tokenizer})
    (tmp_path / "short.txt").write_text("Too short.")
    for arguments, status, words in (
        ((toy(), other, *one_window), 0, "tokenizer differs"),
        ((toy(), other, "--text", tmp_path / "short.txt"), 0, "scoring needs 512"),
        (("./nowhere", other), 1, "reference gave no logits"),
    ):
        lane = race(*arguments, status=status)["lanes"][1]
        assert (
            lane["decode"]["tok_s"] > 0
            and lane["quality"]["kl_mean"] is None
            and words in lane["quality"]["missing"]
        )


@pytest.mark.slow
def test_lanes_never_overlap_and_a_second_race_scores_only_the_new_answer(toy):
    loads = tuple(Load(model, context=512, measure="never") for model in (str(toy()), f"{toy()}:Q4_0"))
    stages, overlaps, pids = [], [], []

    def listen(event):
        if isinstance(event, ev.Loaded):
            overlaps.extend(filter(psutil.pid_exists, pids))
            pids.append(event.worker_pid)
        stages.append(getattr(event, "stage", None))

    session = RaceSession(
        RacePlan(("a", "b"), loads, Settings(4, GREEDY), TEXT.read_text()[:2700]), listener=listen
    )
    for number, prompt in enumerate(("One", "Two"), 1):
        session.race(prompt)
        assert wait_until(lambda n=number: (now := session.snapshot()).number == n and not now.running, 120)
    session.close()
    session.wait()
    assert (len(pids), overlaps, stages.count("Scoring"), stages.count("Comparing answers")) == (4, [], 2, 4)
    assert session.snapshot().lanes[1].quality.kl_mean > 0 and len(session.snapshot().lanes[1].diffs) == 4


@pytest.mark.slow
def test_scoring_memory_is_bounded_for_a_large_vocabulary(tmp_path):
    block = np.random.default_rng(0).standard_normal((16, 256_000), np.float32)
    engine = SimpleNamespace(
        vocabulary=256_000,
        info=SimpleNamespace(context=512),
        arrays=LlamaEngine.arrays,
        encode=lambda text, add_special: list(range(len(text))),
        predictions=lambda tokens, first: (
            block[: len(tokens) - row] for row in range(first, len(tokens), 16)
        ),
    )
    tracemalloc.start()
    for is_reference in (True, False):
        quality = score_text(
            engine, Score("x" * 1100, str(tmp_path / "logits"), is_reference), lambda *_: None
        )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert quality.tokens == 510 and quality.kl_mean < 1e-5
    assert peak < 160 * 2**20 < (tmp_path / "logits").stat().st_size


@pytest.mark.slow
def test_exports_and_plain_output(toy, tmp_path):
    names = [tmp_path / f"result.{suffix}" for suffix in ("json", "md", "svg")]
    arguments = [
        "race",
        toy(),
        "--quants",
        "F16,Q4_0",
        "--no-quality",
        *QUICK,
        *(f"--export={name}" for name in names),
    ]
    done = cli(*arguments)
    saved = json.loads(names[0].read_text())
    assert saved["schema"] == 1 and saved["conclusion"][0] in done.stdout
    assert "| Q4\\_0 |" in names[1].read_text()
    assert (
        "Conclusion" in "".join(ET.parse(names[2]).getroot().itertext())
        and 'url("http' not in names[2].read_text()
    )
    again = cli(*arguments)
    assert (
        again.returncode == 2
        and "exists already" in again.stderr
        and json.loads(names[0].read_text()) == saved
    )


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_race_leaves_no_file_and_no_worker(smol, tmp_path, monkeypatch, number):
    model = converted(smol)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = [*PROGRAM, "race", model, model, *QUICK, "--json", "--export", tmp_path / "out.md"]
    program = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert any("Scoring" in line for line in program.stderr)
    (worker,) = psutil.Process(program.pid).children()
    program.send_signal(number)
    output = program.communicate()[0]
    assert ends_soon(worker) and [path for path in tmp_path.rglob("*") if path.is_file()] == []
    if number == signal.SIGINT:
        assert program.returncode == 130
        assert [lane["finish_reason"] for lane in json.loads(output)["lanes"]] == ["length", "cancelled"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["m"], "these arguments make 1"),
        (["a", "b", "--quants", "F16,Q8_0", "--kv", "f16,q8"], "these arguments make 8"),
        (["m", "--quants", "F16,,Q4_0"], "empty entry"),
        (["m", "--kv", "f16,q5"], "f16, q8 and q4"),
        (["a", "b", "--text", "/no/file"], "Check --text"),
        (["a", "b", "--export", "x.pdf"], ".json, .md, .svg"),
        (["a", "b", "--export", "/no/folder/x.md"], "Cannot write in"),
    ],
)
def test_bad_usage(arguments, words):
    assert words in cli_json("race", *arguments, status=2)["error"]


def test_labels_keep_what_differs():
    assert short_names(["x/llama-3.1-8b.Q4_K_M.gguf", "y/llama-3.1-8b.Q4_0.gguf"]) == ["Q4_K_M", "Q4_0"]
    assert short_names(["a/m@4.0bpw", "a/m@4.5bpw"]) == ["4.0bpw", "4.5bpw"]
    assert short_names(["a/big", "a/big:Q4_0"]) == ["big", "big:Q4_0"]


def test_the_cache_is_listed_and_cleared_except_for_a_file_being_written(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sizes = [converted(toy(), quant).stat().st_size for quant in ("F16", "Q4_0")]
    assert sorted(file["bytes"] for file in cli_json("cache")["files"]) == sorted(sizes)
    assert "Removed 1 file" in cli("cache", "clear", "q4_0").stdout
    (derived_folder() / "busy.gguf.part").touch()
    with lock_of(derived_folder() / "busy.gguf"):
        cli("cache", "clear")
    assert [file["name"] for file in cli_json("cache")["files"]] == ["busy.gguf.part"]


@pytest.mark.slow
def test_the_dashboard_hands_over_to_a_race_and_gets_its_model_back(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Terminal([*PROGRAM, str(toy()), *QUICK]) as terminal:
        terminal.wait_for("Ready")
        (worker,) = psutil.Process(terminal.process.pid).children()
        terminal.type(b"\x1bOQ")  # F2
        terminal.wait_for("--quants F16,Q8_0,Q4_0")
        terminal.type(b"\r")
        terminal.wait_for("REPLAY", 120)
        assert ends_soon(worker)
        terminal.wait_for("finished")
        terminal.type(b"\x13")  # Ctrl+S
        terminal.wait_for("Saved race-")
        terminal.type(b"\x1b")
        terminal.wait_for("Ready")
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".jsonl", ".md", ".svg"]
