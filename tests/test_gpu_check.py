"""`make gpu-check` at toy size over the stand-ins, so that the script is known to work."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import cli_json

SCRIPT = Path(__file__).parents[1] / "scripts/gpu_kit.py"
SMI_ROW = (
    "GPU-00000000-aaaa-bbbb-cccc-000000000000, NVIDIA H100 80GB HBM3, {used}, 81559, 0, 410.0, 700.00, "
    "61, 1500, 2619, 2000, 2619"
)


@pytest.fixture
def gpu_check(cuda, smol, tmp_path):
    def check(*steps, used=1024):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{SMI_ROW.format(used=used)}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        cuda.setenv("STANDIN_BUSY", "0")
        cuda.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        folders = ["--out", tmp_path / "out", "--work", tmp_path / "work", "--tokenizer", smol]
        done = subprocess.run(
            [sys.executable, SCRIPT, "run", "--toy", *folders, *steps], capture_output=True, text=True
        )
        return done, json.loads((tmp_path / "out/report.json").read_text())["steps"]

    return check


def test_every_step_passes_and_its_recordings_fold_back(gpu_check, tmp_path):
    done, steps = gpu_check()
    assert done.returncode == 0, done.stdout + done.stderr
    assert list(steps) == ["build", "sensors", "models", "speed", "race", "recovery"]
    assert sum(row["status"] == "pass" for rows in steps.values() for row in rows) >= 30
    runs = cli_json("replay", tmp_path / "out/toy-exl2-4bit.jsonl")["runs"]
    assert [run["prompt_tokens"] for run in runs] == [768, 7]
    assert len(cli_json("replay", tmp_path / "out/toy-fp16-sweep.jsonl")["rows"]) == 2


def test_a_step_runs_alone_and_a_wrong_reading_fails_it(gpu_check):
    done, steps = gpu_check("sensors", used=1524)
    assert done.returncode == 1
    assert [row["name"] for row in steps["sensors"] if row["status"] == "FAIL"] == ["GPU 0 memory.used"]
