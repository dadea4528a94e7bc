"""Running llama.cpp's converter. A script stands in for it, and reports what it was given."""

import json

import pytest

from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.engines.llamacpp.files import check_convertible, gguf_file, is_convertible
from gputop_llm.models.conversion.derived import derived_files
from gputop_llm.models.conversion.llamas_converter import SCRIPT
from gputop_llm.models.locate import locate_local
from gputop_llm.models.spec import LocalSpec
from tests.support import variant

CONVERTER = """
import json, os, sys
KNOWN = ("LlamaForCausalLM", "NewForCausalLM")
model, out = sys.argv[1], sys.argv[sys.argv.index("--outfile") + 1]
print("Writing:  40%|####", end="\\r")
seen = {"files": os.listdir(model), "config": json.load(open(model + "/config.json"))}
json.dump(seen | {"offline": os.environ["HF_HUB_OFFLINE"]}, open(out, "w"))
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("GPUTOP_LLM_CONVERTER", raising=False)
    (tmp_path / SCRIPT).write_text(CONVERTER)
    return tmp_path / SCRIPT


@pytest.fixture
def new(toy, tmp_path):
    def model(architecture="NewForCausalLM"):
        files = {"tokenization.py": b"x", "pytorch_model.bin": b"x"}
        changes = {"architectures": [architecture], "auto_map": {"AutoConfig": "other/repo--code.Config"}}
        return locate_local(LocalSpec(variant(toy(), tmp_path / "new", files=files, **changes), None))

    return model


def test_it_runs_once_offline_and_is_shown_no_code(script, new):
    model, stages = new(), []
    made = gguf_file(model, lambda *stage: stages.append(stage[1:]))
    seen = json.loads(made.read_text())
    assert "auto_map" not in seen["config"] and seen["offline"] == "1" and (40, 100) in stages
    assert {name.rpartition(".")[2] for name in seen["files"]} == {"json", "safetensors"}
    script.unlink()
    check_convertible(model.folder, None)
    assert is_convertible(model.folder) and gguf_file(model, print) == made


def test_the_setting_beats_path_and_a_missing_converter_says_where_to_get_it(script, new, monkeypatch):
    folder = new().folder
    monkeypatch.setenv("GPUTOP_LLM_CONVERTER", str(script.parent / "nowhere"))
    with pytest.raises(BadInput, match=f"There is no {SCRIPT}"):
        check_convertible(folder, None)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("GPUTOP_LLM_CONVERTER", str(script.parent))
    assert is_convertible(folder)
    monkeypatch.delenv("GPUTOP_LLM_CONVERTER")
    assert not is_convertible(folder)
    with pytest.raises(BadInput, match=r"git clone .*--converter"):
        check_convertible(folder, None)


def test_an_architecture_that_it_lacks_is_refused_without_running_it(script, new):
    with pytest.raises(BadInput, match="does not know NewerForCausalLM"):
        check_convertible(new("NewerForCausalLM").folder, None)


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("import a_missing_package", "lacks a package .*a_missing_package.*pip install -r"),
        ("sys.exit('unknown tokenizer')", "failed: unknown tokenizer"),
        ("os.kill(os.getpid(), 9)", "killed by signal 9"),
    ],
)
def test_a_failure_names_its_cause_and_caches_nothing(script, new, ending, words):
    script.write_text(CONVERTER + ending)
    with pytest.raises(Problem, match=words):
        gguf_file(new(), lambda *stage: None)
    assert not derived_files()
