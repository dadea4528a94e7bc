"""An engine is a plugin and one entry: the toy engine is known to no file of the product."""

import re
import subprocess
import sys

import pytest

from gputop_llm.core.commands import Load
from gputop_llm.core.engines import ENGINES
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.fit.speed_constants import CONSTANTS
from gputop_llm.engines.choice import NotInstalled, choose_engine
from gputop_llm.engines.plugin import NOT_INSTALLED, Obstacle, plugin_of
from tests.support import STANDINS, cli, cli_json, run


@pytest.fixture
def model(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(STANDINS / "toy_engine"))
    (tmp_path / "toy.gguf").write_bytes(b"GGUF")
    return tmp_path / "toy.gguf"


def test_a_new_engine_runs_and_its_recording_opens_where_it_is_unknown(model, monkeypatch, tmp_path):
    result = run(model, "--engine", "toy", "--record", tmp_path / "toy.jsonl")
    assert result["text"] == "abcdefgh" and result["model"]["engine"] == "toy"
    assert result["decode"]["tok_s"] > 0
    monkeypatch.delenv("PYTHONPATH")
    replayed = cli("replay", tmp_path / "toy.jsonl")
    assert replayed.returncode == 0 and "Toy Engine" in replayed.stderr


def test_a_new_engine_is_benched(model):
    cells = ["--batch", "1,2", "--prompt-tokens", 8, "--gen-tokens", 4, "--repeat", 2]
    result = cli_json("bench", model, "--engine", "toy", "--measure-roofs", "never", *cells)
    assert [(row["batch"], row["error"]) for row in result["rows"]] == [(1, None), (2, None)]
    assert all(row["decode"]["tok_s"] > 0 for row in result["rows"])


@pytest.mark.slow
def test_doctor_checks_and_installs_a_new_engine(model):
    checks = cli_json("doctor", "--install", "--engine", "toy")["checks"]
    assert checks[-1] == {"name": "Toy Engine", "ok": True, "detail": "wound up", "fix": None}


def test_reading_the_registry_imports_no_engine():
    code = "import sys, gputop_llm.requests.common; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "gputop_llm.core.engines" in modules
    assert not [name for name in modules if re.match(r"gputop_llm\.engines\.|torch|llama_cpp", name)]


@pytest.mark.parametrize("engine", ENGINES.values(), ids=list(ENGINES))
def test_every_entry_has_a_plugin_and_constants(engine):
    assert plugin_of(engine).spec is engine and engine.estimator in CONSTANTS


@pytest.fixture
def choose(monkeypatch):
    """Chooses on a machine where only the named engines work."""

    def choose(working, model_format, quant=None, asked=None, gpu=True):
        for engine in ENGINES.values():
            cause = "it broke" if engine.needs_gpu else NOT_INSTALLED
            obstacle = None if engine.name in working else Obstacle(cause, f"Get {engine.name}.")
            monkeypatch.setattr(type(plugin_of(engine)), "obstacle", lambda _, found=obstacle: found)
        return choose_engine(model_format, quant, Load("", asked), gpu)

    return choose


@pytest.mark.parametrize(
    ("question", "engine", "reason"),
    [
        (("F16",), "exllamav2", "this machine has a GPU that it can use"),
        (("F16", "4.0BPW"), "exllamav2", "it runs EXL2 models"),
        (("F16", "F16"), "llamacpp", "it runs GGUF models"),
        (("F16", "F16", "exllamav2"), "exllamav2", "--engine asked for it"),
        (("F16", None, None, False), "llamacpp", "ExLlamaV2 needs a GPU, and none was found"),
        (("GGUF",), "llamacpp", "it runs GGUF models"),
    ],
)
def test_the_preferred_engine_for_the_format_is_chosen(choose, question, engine, reason):
    assert choose(ENGINES, *question)[:2] == (engine, reason)


def test_an_engine_that_cannot_run_is_passed_over_with_its_remedy(choose):
    assert choose(["llamacpp"], "F16") == ("llamacpp", "ExLlamaV2 cannot run: it broke", "Get exllamav2.")
    with pytest.raises(NotInstalled, match=r"Get llamacpp\. Or, for ExLlamaV2: Get exllamav2\.") as missing:
        choose([], "F16")
    assert missing.value.engine.name == "llamacpp"
    with pytest.raises(Problem, match="EXL2 models need ExLlamaV2, but it broke"):
        choose(["llamacpp"], "EXL2")
    with pytest.raises(BadInput, match="ExLlamaV2 cannot run GGUF"):
        choose(ENGINES, "GGUF", None, "exllamav2")
