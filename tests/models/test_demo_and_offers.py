"""The hub's ready-made quantizations and addresses, and the demo's choice of lanes, on the stand-in hub."""

import os

import pytest

import gputop_llm
from gputop_llm.core.address import is_address
from gputop_llm.core.commands import SUGGESTED
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.engines import demo_lineup
from gputop_llm.engines.demo_lineup import Venue, choose_lineup, demo_model, download_bytes
from gputop_llm.models.hub import fetch
from gputop_llm.models.ready_made import NotConvertible, offering_ready_made, ready_made
from gputop_llm.models.spec import HubSpec, parse_spec
from tests.engines.test_llamacpp import converted
from tests.models.test_hub import files_of, hub, waits  # noqa: F401
from tests.support import cli, cli_json, run, variant

CPU, GPU = Venue(False, False, 1e12, True), Venue(True, True, 1e12, True)


def ggufs(*quants):
    return {"main": {f"m-{quant}.gguf": b"x" * 100 for quant in quants}}


def quiet(*arguments, **options):
    pass


@pytest.fixture
def listed(hub):  # noqa: F811
    hub.repos["new"] = {
        "main": {"config.json": b'{"architectures": ["NewForCausalLM"]}', "m.safetensors": b"x"}
    }
    hub.repos["new-GGUF"] = ggufs("Q8_0", "Q4_K_M")
    hub.repos["new-exl2"] = {"main": {"README.md": b"x"}, "8_0": {}, "4_25": {}, "2_5": {}, "6_5": {}}
    hub.repos["new-awq"] = {"main": {"m.safetensors": b"x"}}
    hub.tags = {
        f"new-{kind}": {"base_model:quantized:acme/new", kind.lower()} for kind in ("GGUF", "exl2", "awq")
    }
    return hub


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a/b/", HubSpec("a/b", None, None)),
        ("a/b/:q4_0", HubSpec("a/b", None, "Q4_0")),
        ("www.huggingface.co/a/b/", HubSpec("a/b", None, None)),
        ("https://www.huggingface.co/a/b?library=x#use", HubSpec("a/b", None, None)),
        ("https://hf.co/a/b/tree/refs%2Fpr%2F1", HubSpec("a/b", "refs/pr/1", None)),
        ("https://huggingface.co/a/b/blob/4.0bpw/out.safetensors", HubSpec("a/b", "4.0bpw", None)),
        ("https://huggingface.co/a/b/blob/main/Q4/m%201.gguf", HubSpec("a/b", None, None, "Q4/m 1.gguf")),
        ("https://huggingface.co/a/b/resolve/v2/m.gguf?download=true", HubSpec("a/b", "v2", None, "m.gguf")),
    ],
)
def test_a_pasted_address_names_a_hub_model(text, expected):
    assert parse_spec(text) == expected and not is_address(text)


@pytest.mark.parametrize("text", ["hf.co/a", "hf.co/datasets/a/b", "hf.co/a/b/blob/main/%2E%2E/m.gguf"])
def test_other_pages_are_no_models(text):
    with pytest.raises(BadInput, match="No model at"):
        parse_spec(text)


@pytest.mark.usefixtures("waits")
def test_an_address_fetches_that_very_file_once(listed):
    listed.repos["two"] = {"main": {"m-Q4_0.gguf": b"root", "old/m-Q4_0.gguf": b"old"}}
    spec = parse_spec("https://huggingface.co/acme/two/resolve/main/old/m-Q4_0.gguf?download=true")
    assert fetch(spec, quiet, quiet).read_bytes() == b"old"
    listed.asked.clear()
    assert fetch(spec, quiet, quiet).read_bytes() == b"old" and not listed.asked
    with pytest.raises(BadInput, match=r"has no file x\.gguf"):
        fetch(spec._replace(file="x.gguf"), quiet, quiet)


@pytest.mark.usefixtures("waits")
def test_offers_are_gguf_and_exl2_and_a_hub_with_no_search_leaves_the_refusal_alone(listed):
    assert [offer.model for offer in ready_made("acme/new")] == ["acme/new-GGUF:Q4_K_M", "acme/new-exl2@4_25"]
    listed.tags = None
    with pytest.raises(NotConvertible, match=r"^No\.$"), offering_ready_made("acme/new"):
        raise NotConvertible("No.")


@pytest.mark.slow
def test_a_refusal_offers_a_model_that_then_runs(listed, toy):
    listed.repos["new-GGUF"] = {"main": {"m-Q8_0.gguf": converted(toy(), "Q8_0").read_bytes()}}
    assert "to give as MODEL: acme/new-GGUF:Q8_0 (GGUF)" in run("acme/new", status=2)["error"]
    assert not any(path.endswith((".gguf", ".safetensors")) for path in listed.asked)
    assert run("acme/new-GGUF:Q8_0")["generated_tokens"] == 8


def test_the_demos_model_suits_the_card():
    sizes = [demo_model(GPU._replace(free_bytes=free * 1e9)) for free in (24, 8, 3)]
    assert "8B" in sizes[0] and "3B" in sizes[1] and sizes[2] == demo_model(CPU) == SUGGESTED


@pytest.mark.usefixtures("waits")
def test_the_demos_lanes_follow_the_repository_the_engine_and_the_memory(listed, toy):
    listed.repos |= {
        "plain": {"main": files_of(toy())},
        "many": ggufs("Q2_K", "Q4_K_M", "Q8_0"),
        "one": ggufs("F16"),
    }
    assert choose_lineup("acme/plain", CPU).quants == ("F16", "Q8_0", "Q4_0")
    assert choose_lineup("acme/plain", GPU).quants == ("F16", "8.0bpw", "4.0bpw")
    assert choose_lineup("acme/plain", CPU._replace(free_bytes=9)).quants == ("Q8_0", "Q4_0", "Q2_K")
    assert choose_lineup("acme/new", GPU).quants == ("F16", "Q8_0", "Q4_0")
    assert choose_lineup("acme/many", CPU).quants == ("Q8_0", "Q4_K_M", "Q2_K")
    assert choose_lineup("acme/new-exl2", GPU).quants == ("8.0bpw", "4.25bpw", "2.5bpw")
    assert parse_spec(choose_lineup("acme/one", CPU).model).file == "m-F16.gguf"
    assert download_bytes(["acme/many:Q8_0", "acme/many:Q2_K", "acme/one:F16", "acme/one:Q4_0"]) == 300
    for refused in ("acme/new-GGUF", "acme/plain:Q4_0", "localhost:1234"):
        with pytest.raises(BadInput):
            choose_lineup(refused, CPU)


def test_the_demo_installs_nothing_unasked(toy, monkeypatch):
    monkeypatch.setattr(demo_lineup, "find_venue", lambda *_: CPU._replace(is_installed=False))
    with pytest.raises(Problem, match="Add --install"):
        gputop_llm.demo(toy())


@pytest.mark.slow
def test_a_prepared_demo_needs_no_hub_and_no_scoring(listed, toy, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    listed.repos["plain"] = {"main": files_of(toy())}
    flags = (
        "demo",
        "acme/plain",
        "--max-tokens",
        4,
        "--context",
        512,
        "--threads",
        1,
        "--measure-roofs",
        "never",
    )
    prepared = cli_json(*flags, "--prepare")
    # config.json has been read by then, to choose the lanes.
    rest = sum(len(data) for name, data in files_of(toy()).items() if name != "config.json")
    assert prepared["download_bytes"] == rest and prepared["first_token_s"]
    listed.asked.clear()
    done = cli(*flags, "--plain")
    assert not listed.asked and "Scoring" not in done.stderr and "scored beforehand" in done.stdout
    assert f"{100 * prepared['lanes'][2]['quality']['top1_agreement']:.1f}" in done.stdout


def test_a_preparation_does_not_outlive_the_models_files(toy, tmp_path):
    folder = variant(toy(), tmp_path / "model")
    before = demo_lineup.fingerprint([f"{folder}:Q4_0"])
    os.utime(folder / "config.json", (0, 0))
    assert demo_lineup.fingerprint([f"{folder}:Q4_0"]) not in (before, None)
