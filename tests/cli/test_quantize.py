"""`gputop-llm quantize`, and the choice of an engine for what it can make."""

import signal
import subprocess
import sys

import pytest

from gputop_llm.core.commands import Load
from gputop_llm.core.errors import BadInput
from gputop_llm.engines import choice
from gputop_llm.engines.quantizing import quantize_model
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.outline import local_outline
from tests.models.test_exl2_writer import quiet, small_model
from tests.support import PROGRAM, cli, cli_json, run, variant


def test_exl2_needs_neither_torch_nor_llama_cpp(tmp_path):
    source, out = small_model(tmp_path / "source"), tmp_path / "out"
    code = (
        "import sys;"
        "sys.modules.update(dict.fromkeys(['torch', 'llama_cpp', 'gguf', 'ml_dtypes', 'safetensors']));"
        "from gputop_llm.cli.main import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", code, "quantize", source, "--quant", "5BPW", "--out", out]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "EXL2 5.0bpw, round-to-nearest" in done.stdout, done.stderr
    assert local_outline(out).format == "EXL2" and sorted(tmp_path.iterdir()) == [out, source]


@pytest.mark.slow
def test_gguf_from_a_folder_and_from_a_file(toy, tmp_path):
    half = quantize_model(str(toy()), "f16", tmp_path / "half.gguf", quiet)
    done = cli("quantize", half.path, "--quant", "q4_0", "--out", tmp_path / "four.gguf")
    assert set(done.stderr.splitlines()) == {"Quantizing to Q4_0, once"}
    made = cli_json("quantize", toy(), "--quant", "Q8_0", "--out", tmp_path / "eight.gguf")
    assert (made["format"], made["bytes"]) == ("GGUF", (tmp_path / "eight.gguf").stat().st_size)
    assert [local_outline(path).format for path in sorted(tmp_path.iterdir())] == ["Q8_0", "Q4_0", "F16"]
    for quant, words in (("Q2_K", "already Q4_0"), ("4bpw", "made from safetensors")):
        with pytest.raises(BadInput, match=words):
            quantize_model(str(tmp_path / "four.gguf"), quant, tmp_path / "again", quiet)


@pytest.mark.parametrize("quant", ["4.0bpw", "F16"])
@pytest.mark.parametrize("meanwhile", [False, True])
def test_nothing_is_replaced_even_if_it_appears_meanwhile(toy, tmp_path, quant, meanwhile):
    out = tmp_path / "out"

    def occupy(*_):
        out.write_text("mine")

    if not meanwhile:
        occupy()
    with pytest.raises(BadInput, match="exists already"):
        quantize_model(str(toy()), quant, out, occupy if meanwhile else pytest.fail)
    assert list(tmp_path.iterdir()) == [out] and out.read_text() == "mine"


@pytest.mark.parametrize("quant", ["3.0bpw", pytest.param("Q4_K_M", marks=pytest.mark.slow)])
def test_ctrl_c_leaves_nothing(smol, tmp_path, quant):
    command = [*PROGRAM, "quantize", smol, "--quant", quant, "--out", tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as program:
        assert any("Quantizing" in line for line in program.stderr)
        assert any(path.is_file() for path in tmp_path.rglob("*"))
        program.send_signal(signal.SIGINT)
        assert program.wait(30) == 130
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("model", "quant", "out", "words"),
    [
        ("{}", "4.5bpw", "out", "Choose from 2.0bpw"),
        ("{}", "7", "out", "7.0bpw cannot be made"),
        ("{}", "GPTQ", "out", "8.0bpw, F16, Q8_0"),
        ("{}", "4bpw", "no/folder", "Cannot write in"),
        ("{}:Q4_0", "4bpw", "out", "without :Q4_0"),
        ("http://localhost:1", "4bpw", "out", "server's model"),
    ],
)
def test_bad_input(tmp_path, model, quant, out, words):
    with pytest.raises(BadInput, match=words):
        quantize_model(model.format(small_model(tmp_path / "source")), quant, tmp_path / out, quiet)


def test_what_only_llama_cpp_can_read_goes_there(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("gputop_llm.engines.exllamav2.environment.obstacle", lambda: None)
    rope = {"rope_type": "llama3", "rope_theta": 5e5}
    folders = ModelFolder(toy()), ModelFolder(variant(toy(), tmp_path / "new", rope_parameters=rope))
    plain, new = (choice.choose_engine("F16", None, Load(""), True, folder) for folder in folders)
    assert (plain.engine, new.engine) == ("exllamav2", "llamacpp") and "RoPE scaling" in new.reason
    with pytest.raises(BadInput, match="RoPE scaling"):
        choice.choose_engine("F16", "4.0BPW", Load(""), True, folders[1])


@pytest.mark.parametrize(("flags", "said"), [([], True), (["--gpu-layers", 0], False)])
def test_an_idle_gpu_is_said_with_the_fix_unless_the_cpu_was_asked_for(toy, monkeypatch, flags, said):
    monkeypatch.setenv("STANDIN_GPUS", "h100")
    note = run(f"{toy()}:Q8_0", *flags)["model"]["unused_gpu"]
    assert ("not on the NVIDIA H100" in note and "doctor --install" in note) if said else note is None
