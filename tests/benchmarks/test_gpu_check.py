"""`make gpu-check` at toy size over the stand-ins, so that the script is known to work, and to fail."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.gpu_check import sm_routes, speed
from benchmarks.gpu_check.__main__ import COMMANDS, LIMIT_S, STEPS
from benchmarks.gpu_check.bench import CONTEXT
from benchmarks.gpu_check.report import Report
from gputop_llm.core.events import RunEnded
from gputop_llm.core.fit.footprint import RESERVE_BYTES
from gputop_llm.core.readings import Gpu
from scripts import gpu_kit
from tests.scenes import GIB, Scene, gpu, model
from tests.support import STANDINS, cli_json

ROOT = Path(__file__).parents[2]
SMI_ROW = (
    "GPU-00000000-aaaa-bbbb-cccc-000000000000, NVIDIA H100 80GB HBM3, {used}, 81559, 0, 410.0, 700.00, "
    "61, 1500, 2619, 2000, 2619"
)


@pytest.fixture
def gpu_check(cuda, tmp_path):
    def check(*arguments, tokenizer=tmp_path, used=1024, smi_start=""):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{smi_start}\necho '{SMI_ROW.format(used=used)}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        cuda.setenv("STANDIN_BUSY", "0")
        cuda.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        folders = ["--out", tmp_path / "out", "--work", tmp_path / "work", "--tokenizer", tokenizer]
        command = [sys.executable, ROOT / "scripts/gpu_kit.py", "run", "--toy", *folders, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        with tarfile.open(tmp_path / "out/gpu-check.tar.gz") as archive:
            return done, json.load(archive.extractfile("gpu-report/report.json"))["steps"], archive.getnames()

    return check


def failed(rows):
    return {row["name"]: row["detail"] for row in rows if row["status"] == "FAIL"}


@pytest.mark.slow
def test_every_step_passes_and_its_recordings_fold_back(gpu_check, smol, tmp_path):
    done, steps, files = gpu_check("--format", "exl2-4bit", tokenizer=smol)
    assert done.returncode == 0, done.stdout + done.stderr
    assert list(steps) == list(STEPS) and len(files) == 7
    assert sum(row["status"] == "pass" for rows in steps.values() for row in rows) >= 34
    assert "over 2 pairs" in done.stdout and "utilization.memory" in done.stdout
    runs = cli_json("replay", tmp_path / "out/toy-exl2-4bit.jsonl")["runs"]
    assert [run["prompt_tokens"] for run in runs] == [768, 7] and runs[0]["torch_peak_bytes"] > 0
    (row,) = cli_json("replay", tmp_path / "out/toy-exl2-4bit-sweep.jsonl")["rows"]
    assert row["torch_peak_bytes"] > 0


@pytest.mark.slow
def test_a_step_runs_alone_and_a_wrong_reading_fails_it(gpu_check):
    done, steps, _ = gpu_check("sensors", used=1524)
    assert done.returncode == 1 and list(failed(steps["sensors"])) == ["GPU 0 memory.used"]


@pytest.mark.slow
def test_both_sm_routes_are_compared_with_nvml_and_a_wrong_one_fails(gpu_check, cuda):
    cuda.setenv("GPUTOP_LLM_DCGMI", str(STANDINS / "profilers/dcgmi"))
    cuda.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}{os.pathsep}{STANDINS / 'profilers'}")
    cuda.setenv("STANDIN_DCGM_SM", "0.300")
    _, steps, _ = gpu_check("sm")
    wrong = {f"DCGM, {load}: sm_pct agrees with GPM": "30 and 62" for load in ("copy", "matmul")}
    assert failed(steps["sm"]) == wrong
    assert sum(row["status"] == "pass" for row in steps["sm"]) == 10


def test_without_gpm_a_route_is_held_to_the_shares_of_time_and_to_its_load(tmp_path):
    report, nvml = Report(tmp_path, toy=False), Gpu(0, busy_pct=100, memory_busy_pct=70)
    report.begin("sm")
    failures = []
    for dram in (60, 85, 20):
        sm_routes.compare(report, "CUPTI", "copy", {"sm_pct": 80, "dram_pct": dram}, nvml)
        failures.append(report.failures)
    assert failures == [0, 1, 2]


@pytest.mark.parametrize(
    ("limit", "smi_start", "words"),
    [
        ("1", "sleep 60", "cut off by --limit after 1 s"),
        ("60", "kill $PPID; sleep 60", "stopped by a signal"),
    ],
)
def test_a_command_that_is_cut_off_leaves_its_archive(gpu_check, limit, smi_start, words):
    done, steps, files = gpu_check("sensors", "--limit", limit, smi_start=smi_start)
    assert done.returncode == 1 and "gpu-report/report.md" in files
    assert failed(steps["sensors"]) == {"the step ran to its end": f"{words}; still to run: sensors"}


BROKEN_KERNELS = """
import json, sys, torch
from pathlib import Path
from unittest.mock import patch
from benchmarks.gpu_check import against_plain as check
from benchmarks.gpu_check.answers import PAST_GRAPH_CAPTURE, Steps
from benchmarks.gpu_check.with_torch import load_engine
import exllamav2_ext as ext

packed, plain = check.write_pair(Path(sys.argv[1]), "SMALL_TOY", Path(sys.argv[2]), "exl2-mixed", 0)
model, engine, short = check.load_cold(packed), load_engine(packed, 256), Steps(12, 4)
attend, make_matrix = ext.q_attn_forward_1, ext.make_q_matrix

def stale_graph(layer, x, batch, length, past_len, *rest):
    attend(layer, x, batch, length, min(past_len, 204), *rest)

def first_stream_only(layer, x, batch, length, past_len, past_lens, q, *rest):
    attend(layer, x, batch, length, past_len, past_lens, q, *rest)
    q[1:] = q[:1]

def no_permutation(weight, order, inverse, *rest):
    identity = order if order.is_meta else torch.arange(len(order)).short()
    return make_matrix(weight, identity, identity, *rest)

def decode(steps, kv="f16", batch=1):
    return check.token_by_token(model, plain, steps, kv, batch).passed

found = {}
with torch.inference_mode():
    with patch.object(ext, "q_attn_forward_1", stale_graph):
        found["graph"] = decode(short), decode(PAST_GRAPH_CAPTURE)
    with patch.object(ext, "q_attn_forward_1", first_stream_only):
        found["batch"] = decode(short), decode(short, batch=2)
    with patch.object(ext, "fp16_to_q_kv", lambda *_: None):
        found["q8"] = decode(short), decode(short, "q8")
        found["q4"] = decode(short), decode(short, "q4")
    with patch.object(ext, "make_q_matrix", no_permutation):
        found["order"] = [check.one_pass(m, plain, 16).passed for m in (model, check.load_cold(packed))]
    right = check.greedy_answer(engine, plain, 4).passed
    with patch.object(ext, "q_mlp_forward_", lambda *_: None):
        found["answer"] = right, check.greedy_answer(engine, plain, 4).passed
print(json.dumps(found))
"""


@pytest.mark.slow
def test_each_broken_kernel_fails_the_comparison_that_is_meant_for_it(cuda, smol, tmp_path):
    command = [sys.executable, "-c", BROKEN_KERNELS, tmp_path, smol]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    faults = ("graph", "batch", "q8", "q4", "order", "answer")
    assert json.loads(done.stdout.splitlines()[-1]) == {fault: [True, False] for fault in faults}


@pytest.fixture
def report(tmp_path):
    report = Report(tmp_path, toy=False)
    report.begin("speed")
    return report


@pytest.mark.parametrize(
    ("ours", "failures", "words"),
    [((100, 50, 99.5), 0, "meets"), ((95, 96, 120), 0, "MISSES"), ((85, 89, 100), 1, "MISSES")],
)
def test_a_rate_is_judged_by_the_median_of_its_pairs(report, capsys, ours, failures, words):
    speed.judge_pairs(report, "dashboard", [(rate, 100) for rate in ours], 0.99)
    assert report.failures == failures and f"{words} the target of 0.99" in capsys.readouterr().out


@pytest.mark.parametrize(("counter", "failures"), [(62, 0), (30, 1), (None, 0)])
def test_counted_bytes_stand_beside_both_of_the_drivers_figures(report, capsys, counter, failures):
    run = Scene(model(), [gpu(dram_pct=counter, tensor_pct=counter and 2)]).run()
    speed.judge_traffic(report, "fp16", run, 0.55)
    shown = f"the DRAM counter {f'{counter}%' if counter else '-'}, utilization.memory 55%"
    assert report.failures == failures and shown in capsys.readouterr().out


def test_memory_utilization_is_read_only_once_decode_fills_the_drivers_window(monkeypatch):
    scene, readings = Scene(model()), iter([40, 60])
    scene.start()

    def six_tenths_of_a_second(_):
        scene.decode(6, 10)
        if scene.snapshot().run.generated_tokens > 20:
            scene.emit(RunEnded, "length")

    monkeypatch.setattr(speed, "time", SimpleNamespace(sleep=six_tenths_of_a_second))
    for name in ("nvmlInit", "nvmlShutdown", "nvmlDeviceGetHandleByIndex"):
        monkeypatch.setattr(speed.pynvml, name, lambda *_: None)
    monkeypatch.setattr(
        speed.pynvml, "nvmlDeviceGetUtilizationRates", lambda _: SimpleNamespace(memory=next(readings))
    )
    assert speed.memory_utilization(scene, 0) == 0.5


def test_the_commands_are_estimated_to_fit_their_limits():
    assert [step for steps in COMMANDS.values() for step in steps] == list(STEPS)
    minutes = {name: sum(STEPS[step].minutes for step in steps) for name, steps in COMMANDS.items()}
    # On a host that has lost --work, a later command compiles and writes the models again.
    again = STEPS["build"].minutes + 1
    worst = [spent + (0 if name == "correctness" else again) for name, spent in minutes.items()]
    assert max(worst) * 60 < LIMIT_S < 9 * 60 and sum(worst) < 25


def test_the_largest_step_fits_a_card_of_24_gb():
    from benchmarks.random_model import LLAMA_7B as size
    from benchmarks.random_model import matrices

    fp16_weights = 2 * sum(inputs * outputs for inputs, outputs in matrices(size).values())
    per_token = 2 * 2 * size.layers * size.kv_heads * size.width // size.heads
    # Ours and the bare loop's at once. With flash-attn ours takes three pages a stream, and the bare one one.
    batch_caches = max(speed.BATCHES) * (3 + 1) * 256 * per_token
    stream_caches = 2 * CONTEXT * per_token
    scratch_and_logits = 2048 * 32 * size.width + 2 * 2048 * size.vocabulary
    assert (round(fp16_weights / GIB, 1), round(batch_caches / GIB, 1), stream_caches / GIB) == (10.9, 4.1, 1)
    assert fp16_weights + batch_caches + stream_caches + scratch_and_logits + RESERVE_BYTES < 0.8 * 24e9


def test_the_kit_unpacks_once_and_links_every_package(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_kit, "KIT", tmp_path)
    for name in ("absent-1.0", "rich-99.0"):
        (tmp_path / f"{name}-py3-none-any.whl").touch()
    installs = []
    monkeypatch.setattr(gpu_kit, "pip", lambda *arguments: installs.append(arguments[6:]))
    site = gpu_kit.unpack_wheels(tmp_path)
    assert gpu_kit.unpack_wheels(tmp_path) == site
    assert installs == [(tmp_path / "absent-1.0-py3-none-any.whl",)]
    monkeypatch.setattr(gpu_kit, "version", lambda name: "1.0" if name == "absent" else "13.0")
    assert gpu_kit.is_needed(tmp_path / "rich-99.0-py3-none-any.whl")
    for _ in range(2):
        gpu_kit.link_sources(site)
    assert (site / "gputop_llm/tui/app.py").resolve() == ROOT / "tui/app.py"
