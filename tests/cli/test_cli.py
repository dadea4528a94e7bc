import json
import signal
import subprocess
import sys

import psutil
import pytest

from benchmarks.gpu_check.bench import wait_until
from gputop_llm.core.commands import Generate, Settings, Turn
from gputop_llm.core.errors import BadInput
from gputop_llm.models.templates.chat import ChatTemplate
from gputop_llm.store.text_files import MAX_BYTES, decode_text
from tests.support import PROGRAM, cli, cli_json, ends_soon, run

PHASE_KEYS = {"tok_s", "bound", "ceiling_fraction"}
MODEL_KEYS = {"name", "engine", "bits_per_weight", "weight_bytes_per_token", "kv_bytes_per_token"}
RUN_KEYS = {
    "model",
    "text",
    "finish_reason",
    "prompt_tokens",
    "cached_tokens",
    "generated_tokens",
    "ttft_s",
    "prefill",
    "decode",
    "devices",
}


def has_the_promised_keys(result):
    return (
        set(result) >= RUN_KEYS
        and set(result["model"]) >= MODEL_KEYS
        and set(result["prefill"]) & set(result["decode"]) >= PHASE_KEYS
    )


@pytest.mark.slow
def test_run_json_with_measured_roofs_an_explanation_and_a_probe(smol):
    result = run(smol, "--ignore-eos", "--measure-roofs", "auto", "--explain", "--probe", "--context", 64)
    assert has_the_promised_keys(result)
    model, decode = result["model"], result["decode"]
    assert (model["weight_bytes_per_token"], model["kv_bytes_per_token"]) == (269_100_288, 23_040)
    assert (result["generated_tokens"], result["finish_reason"], decode["roofs"]) == (8, "length", "measured")
    step_bytes = 269_100_288 + 23_040 * (result["prompt_tokens"] + 4)
    roof = result["devices"][0]["roofs"]["measured"]["bandwidth_bytes_s"]
    assert decode["memory_fraction"] == pytest.approx(step_bytes * decode["tok_s"] / roof)
    assert [step["tokens"] for step in result["probe"]["steps"]][:3] == [1, 2, 4]
    assert "7 x (269 MB weights" in dict(result["explanation"][0]["rows"])["bytes"]


@pytest.mark.slow
def test_given_roofs_decide_the_verdict_and_none_leave_it_unknown(toy):
    assert run(toy(), "--bandwidth", 0.001, "--tflops", 1000)["decode"]["bound"] == "memory"
    assert run(toy(), "--bandwidth", 10**6, "--tflops", 10**6)["decode"]["bound"] == "overhead"
    decode = run(toy())["decode"]
    assert (decode["bound"], decode["ceiling_fraction"]) == ("unknown", None)


@pytest.mark.slow
def test_plain_output_keeps_text_and_figures_apart(toy, tmp_path):
    flags = ["--greedy", "--max-tokens", 8, "--bandwidth", 10, "--tflops", 1]
    (tmp_path / "prompt.txt").write_text("Hello\r\nthere\r\n", encoding="utf-16")
    piped = cli("run", toy(), "-p", "-", *flags, "--explain", "--probe", input="Hello\nthere\n")
    assert piped.stdout.rstrip("\n") == run(toy(), *flags, prompt="Hello\nthere")["text"].rstrip("\n")
    assert cli("run", toy(), "--prompt-file", tmp_path / "prompt.txt", *flags).stdout == piped.stdout
    assert all(words in piped.stderr for words in ("tok/s", "given roofs", "FLOP/B", "One token takes"))


def test_a_failed_run_still_prints_every_key_as_null():
    result = run("./no-such-model", status=2)
    assert has_the_promised_keys(result) and result["finish_reason"] == "error"
    assert (result["text"], result["generated_tokens"], result["decode"]["tok_s"]) == (None, None, None)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run"], "MODEL"),
        (["run", "m"], "There is no prompt"),
        (["run", "m", "-p", " "], "empty"),
        (["run", "m", "-p", "x", "--max-tokens", "0"], "not a whole number from 1"),
        (["run", "m", "-p", "x", "--temperature", "nan"], "not a number"),
        (["run", "m", "-p", "x", "--gpu-split", "0,0"], "no GPU any memory"),
        (["run", "m", "-p", "x", "--greedy", "--temperature", "1"], "contradict"),
        (["run", "m", "-p", "\udcff"], "not valid UTF-8"),
        (["run", "m", "--prompt-file", "/no/file"], "Cannot read"),
        (["some/model"], "gputop-llm run"),
        (["-p", "x"], "needs a model"),
        (["gpus", "--what"], "--help"),
    ],
)
def test_bad_usage_exits_with_2_and_one_line(arguments, words):
    done = cli(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and words in done.stderr
    assert words in cli_json(*arguments, status=2)["error"]


@pytest.mark.slow
def test_an_engine_that_cannot_run_the_format(toy):
    assert "cannot run EXL2" in run(toy("exl2", 4), "--engine", "llamacpp", status=2)["error"]
    assert "cannot run GGUF" in run(f"{toy()}:Q8_0", "--engine", "exllamav2", status=2)["error"]
    assert "Choose from F16, Q8_0" in run(f"{toy()}:Q9", status=2)["error"]


def streaming(smol, *flags):
    command = [
        *PROGRAM,
        "run",
        smol,
        "-p",
        "Hi",
        "--ignore-eos",
        "--max-tokens",
        "4000",
        "--measure-roofs",
        "never",
        *flags,
    ]
    program = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert program.stdout.read(1)
    (worker,) = psutil.Process(program.pid).children()
    return program, worker


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_any_signal_ends_the_worker(smol, number):
    program, worker = streaming(smol)
    program.send_signal(number)
    summary = program.communicate()[1].decode()
    assert ends_soon(worker) and "Traceback" not in summary
    if number == signal.SIGINT:
        assert program.returncode == 130 and "(cancelled)" in summary


def test_a_reader_that_leaves_ends_the_run_quietly(smol):
    program, worker = streaming(smol)
    program.stdout.close()
    assert (program.wait(), ends_soon(worker)) == (0, True) and b"Traceback" not in program.stderr.read()


def test_a_worker_that_dies_is_one_message(smol):
    program, worker = streaming(smol)
    worker.kill()
    summary = program.communicate()[1].decode()
    assert program.returncode == 1 and summary.splitlines()[-1].startswith(
        "gputop-llm: The worker was killed"
    )


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_conversion_leaves_nothing(smol, tmp_path, monkeypatch, number):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    program = subprocess.Popen(
        [*PROGRAM, "run", f"{smol}:Q4_K_M", "-p", "Hi", "--json"], stdout=subprocess.PIPE
    )
    assert wait_until(lambda: list(tmp_path.rglob("*Q4_K_M.gguf.part")), 120)
    (worker,) = psutil.Process(program.pid).children()
    program.send_signal(number)
    output = program.communicate()[0]
    assert ends_soon(worker) and not [*tmp_path.rglob("*.part"), *tmp_path.rglob("*Q4_K_M.gguf")]
    if number == signal.SIGINT:
        assert (program.returncode, json.loads(output)["finish_reason"]) == (130, "cancelled")


def test_code_in_the_working_folder_is_never_imported(toy, tmp_path):
    (tmp_path / "llama_cpp.py").write_text("raise SystemExit('hijacked')")
    assert (
        cli("run", toy(), "-p", "Hi", "--max-tokens", 1, "--measure-roofs", "never", cwd=tmp_path).returncode
        == 0
    )


@pytest.mark.slow
def test_doctor_names_each_fix(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    checks = {check["name"]: check for check in cli_json("doctor")["checks"]}
    assert checks["llama.cpp"]["ok"] and not checks["ExLlamaV2"]["ok"] and checks["ExLlamaV2"]["fix"]
    assert "XDG_CACHE_HOME" in checks["cache"]["fix"]


def test_only_the_worker_imports_an_engine_and_only_the_dashboard_textual(toy):
    heavy = "{'torch', 'exllamav2', 'llama_cpp', 'numpy', 'textual', 'plotext', 'huggingface_hub'}"
    run_it = (
        f"main(['gpus']); main(['run', '{toy()}', '-p', 'Hi', '--max-tokens', '1', '--measure-roofs', "
        "'never'])"
    )
    code = (
        f"import sys; from gputop_llm.cli.main import main; {run_it}; print(sorted({heavy} & "
        "set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith(
        "\n[]\n"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompt_files_read_the_same_however_they_were_saved(encoding, newline):
    assert decode_text(f"naïve{newline}🦙{newline}".encode(encoding), "file") == "naïve\n🦙"


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        ("a\ncafé".encode("cp1252"), "line 2"),
        (b"GGUF\3\0\0\0", "not text"),
        (b"a" * (MAX_BYTES + 1), "16 MiB"),
    ],
    ids=["cp1252", "binary", "huge"],
)
def test_an_unreadable_prompt_file_names_the_cause(raw, words):
    with pytest.raises(BadInput, match=words):
        decode_text(raw, "file")


def test_a_chat_template_gets_the_whole_conversation_and_transformers_extras():
    source = (
        "{{ bos_token }}{% for m in messages %}{% generation %}{{ m.role[0] }}{{ m.content | tojson }}{% "
        "endgeneration %}{% endfor %}"
    )
    request = Generate("<é>", Settings(system="be brief"), (Turn("hi", "{{ 1 }}"),))
    assert ChatTemplate(source, "<s>", "</s>").render(request) == '<s>s"be brief"u"hi"a"{{ 1 }}"u"<é>"'
