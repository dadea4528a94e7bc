"""Ollama's models by name, from a store laid out as Ollama does it."""

import json

import pytest

from gputop_llm.core.errors import BadInput
from gputop_llm.models.locate import locate_local
from gputop_llm.models.ollama_store import ollama_models
from gputop_llm.models.spec import HubSpec, parse_spec

HASH = "ab" * 32
WEIGHTS = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{HASH}"}


@pytest.fixture
def pull(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()
    (tmp_path / f"blobs/sha256-{HASH}").touch()

    def add(place, layers=(WEIGHTS,)):
        manifest = tmp_path / "manifests" / place
        manifest.parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"layers": layers}))

    add("registry.ollama.ai/library/llama3/8b")
    add("registry.ollama.ai/library/llama3/latest")
    return add


def test_a_name_finds_its_file_and_keeps_its_name(pull):
    pull("registry.ollama.ai/ann/tuned/q4")
    pull("hf.co/acme/m-GGUF/Q4_K_M")
    for name in ("llama3:8b", "Llama3", "ann/tuned:q4", "hf.co/acme/m-GGUF:Q4_K_M"):
        found = locate_local(parse_spec(name))
        assert (found.name, found.path.name, found.quant) == (name, f"sha256-{HASH}", None)
    assert parse_spec("llama3:8b:q4_0").quant == "Q4_0"
    assert parse_spec("ann/other") == HubSpec("ann/other", None, None)
    assert ollama_models() == ["hf.co/acme/m-GGUF:Q4_K_M", "ann/tuned:q4", "llama3:8b", "llama3:latest"]


@pytest.mark.parametrize(
    ("name", "words"),
    [("llama3:70b", "has llama3:8b, llama3:latest here"), ("phi4:14b", "ollama pull phi4:14b")],
)
def test_a_tag_that_is_not_here_is_not_taken_for_another(pull, name, words):
    with pytest.raises(BadInput, match=words):
        parse_spec(name)


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        (None, "not one GGUF file"),
        ([WEIGHTS, WEIGHTS | {"mediaType": "application/vnd.ollama.image.adapter"}], "not one GGUF file"),
        ([WEIGHTS | {"digest": "sha256:../../x"}], "damaged"),
        ([WEIGHTS | {"digest": f"sha256:{'0' * 64}"}], "damaged"),
        ([3], "damaged"),
    ],
)
def test_a_model_that_is_not_one_whole_file_is_refused(pull, layers, words):
    pull("registry.ollama.ai/library/odd/1b", layers)
    with pytest.raises(BadInput, match=words):
        parse_spec("odd:1b")
