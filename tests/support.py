"""Running the real program, and making variants of model folders."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.gpu_check.bench import settled, wait_until
from gputop_llm.core.commands import Load, Sampling, Settings
from gputop_llm.runtime.chat import ChatSession

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STANDINS = Path(__file__).parent / "standins"
PROGRAM = [sys.executable, "-m", "gputop_llm.cli"]
GREEDY = Sampling(temperature=0)


def cli(*arguments, **options):
    options.setdefault("input", "")
    done = subprocess.run(
        [*PROGRAM, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def cli_json(*arguments, status=0):
    done = cli(*arguments, "--json")
    assert done.returncode == status, done.stderr
    result = json.loads(done.stdout)
    assert result["schema"] == 1
    return result


def token_times(recording):
    return [
        event["t"]
        for event in map(json.loads, recording.read_bytes().splitlines())
        if event.get("type") == "Token"
    ]


def run(model, *arguments, prompt="Hello", status=0):
    """A short run that skips measuring the roofs, unless the arguments say otherwise."""
    quick = ["--max-tokens", 8, "--context", 512, "--measure-roofs", "never"]
    return cli_json("run", model, "-p", prompt, *quick, *arguments, status=status)


@contextmanager
def loaded(model, settings=None, events=None, **options):
    load = Load(str(model), **{"context": 512, "measure": "never"} | options)
    with ChatSession(
        load, settings or Settings(8, GREEDY), 0.2, None if events is None else events.append
    ) as session:
        session.load(str(model))
        settled(session)
        yield session


def answer(session, prompt):
    session.ask(prompt)
    return settled(session, may_fail=True)


def variant(source, target, without=(), files=None, **config):
    """A folder of links to another's files, with some changed. A config value of ... removes the key."""
    target.mkdir(parents=True)
    changed = json.loads((source / "config.json").read_text()) | config
    contents = {"config.json": {key: value for key, value in changed.items() if value is not ...}} | (
        files or {}
    )
    for file in source.iterdir():
        if file.name not in (*without, *contents):
            (target / file.name).symlink_to(file.resolve())
    for name, content in contents.items():
        (target / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return target


def ends_soon(process):
    def gone():
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(gone, 5)


def reference_logits(folder, tokens):
    """Row i predicts token i + 1, by transformers in FP32."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.inference_mode():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(
            torch.tensor([tokens])
        ).logits[0]


def mean_kl(expected, found):
    import torch

    expected, found = expected.log_softmax(-1), torch.as_tensor(found).float().log_softmax(-1)
    return float((expected.exp() * (expected - found)).sum(-1).mean())
