"""The library as a program uses it. Most calls go to a stand-in server, which needs no model."""

import asyncio
import inspect
import json
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

import psutil
import pytest

import gputop_llm
from gputop_llm import BadInput, Problem
from gputop_llm.cli import bench, fit, race, run
from gputop_llm.cli.dashboard_controller import DashboardController
from gputop_llm.core.commands import KEY_VARIABLE
from gputop_llm.requests.run import DashboardRequest
from gputop_llm.results.base import Record, attribute_types
from tests.standins.servers import Server, exporter_text
from tests.support import cli, cli_json

ROOT = Path(__file__).parents[2]
V1 = ROOT / "tests/fixtures/v1"


@pytest.fixture
def server():
    with Server("vllm") as running:
        yield running


@pytest.fixture(autouse=True)
def no_worker_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def python(code, **options):
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_typed(value, hint, where="result"):
    """Every JSON key is declared, with a type that its value has."""
    options = get_args(hint) if get_origin(hint) is UnionType else (hint,)
    if hint in (Any, Record) or (value is None and type(None) in options):
        return
    first = options[0]
    if get_origin(first) in (list, dict):
        assert isinstance(value, get_origin(first)), where
        for item in value.values() if isinstance(value, dict) else value:
            assert_typed(item, get_args(first)[-1], f"{where}[]")
    elif issubclass(first, Record):
        declared = attribute_types(first)
        for key in value.keys() - {"schema", "cut_short"} if Record not in options else ():
            assert key in declared, f"{where}.{key} is not declared"
            assert_typed(value[key], declared[key], f"{where}.{key}")
    else:
        assert isinstance(value, (*options, int) if float in options else options), f"{where} is {value!r}"


def test_a_run_streams_its_text_and_prints_nothing(server, capfd, tmp_path):
    pieces = []
    result = gputop_llm.run(
        server.address,
        "Hi",
        max_tokens=5,
        record=tmp_path / "run.jsonl",
        on_text=lambda text: pieces.append((threading.current_thread(), text)),
    )
    assert result.generated_tokens == 5 and result.decode.tok_s > 0
    assert "".join(text for _, text in pieces) == result.text
    assert {thread for thread, _ in pieces} == {threading.current_thread()}
    assert capfd.readouterr() == ("", "")
    assert "5 out" in str(result)
    assert result.to_dict() == cli_json("replay", tmp_path / "run.jsonl")
    assert_typed(result.to_dict(), gputop_llm.RunResult)


@pytest.mark.slow
async def test_inside_a_running_event_loop(server, tmp_path):
    server.pages["/metrics"] = exporter_text(1)
    assert asyncio.get_running_loop()
    assert len(gputop_llm.gpus(dcgm=server.address).gpus) == 8
    result = gputop_llm.race(server.address, server.address, max_tokens=3, export=tmp_path / "race.svg")
    assert [lane.generated_tokens for lane in result.lanes] == [3, 3]
    assert "<svg" in (tmp_path / "race.svg").read_text()


@pytest.mark.slow
def test_from_threads_at_once(server):
    def measure(tokens):
        return gputop_llm.bench(server.address, prompt_tokens=8, gen_tokens=tokens, repeat=2)

    with ThreadPoolExecutor(2) as pool:
        short, long = pool.map(measure, (3, 6))
    assert (short.rows[0].generated_tokens, long.rows[0].generated_tokens) == (3, 6)
    assert_typed(short.to_dict(), gputop_llm.BenchResult)
    same = gputop_llm.compare(short, short, fail_below=0.9)
    assert same.passed is True and same.rows[0].ratio == 1
    assert_typed(same.to_dict(), gputop_llm.CompareResult)


def test_an_exception_in_a_callback_reaches_the_caller(server):
    with pytest.raises(ZeroDivisionError):
        gputop_llm.run(server.address, "Hi", on_text=lambda text: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        gputop_llm.bench(
            server.address, batch=1, on_event=lambda event: 1 / (type(event).__name__ != "Loaded")
        )


def test_ctrl_c_keeps_what_was_measured(server):
    pieces = []

    def interrupt_once(text):
        pieces.append(text)
        if len(pieces) == 3:
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            gputop_llm.run(server.address, "Hi", max_tokens=3000, on_text=interrupt_once)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert caught.value.result.finish_reason == "cancelled"
    assert 3 <= caught.value.result.generated_tokens < 3000


def test_an_unwritable_recording_fails_the_command_after_its_result(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "yes")  # Under the limit, Python would save cut bytecode.

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    arguments = ("-p", "Hi", "--max-tokens", 20, "--json", "--record", tmp_path / "full.jsonl")
    done = cli("run", server.address, *arguments, preexec_fn=limit_files)
    assert done.returncode == 1 and "stops early" in done.stderr
    assert json.loads(done.stdout)["generated_tokens"] == 20


def test_an_export_that_fails_loses_neither_the_result_nor_the_other_exports(server, tmp_path):
    taken, free = tmp_path / "taken.csv", tmp_path / "free.json"
    cell = {"prompt_tokens": 8, "gen_tokens": 3, "repeat": 1}
    with pytest.raises(Problem, match=r"Cannot write .*taken") as caught:
        gputop_llm.bench(server.address, **cell, export=[taken, free], on_event=lambda event: taken.touch())
    assert json.loads(free.read_text()) == caught.value.result.to_dict()


def test_a_key_reaches_its_own_call_and_no_later_one(server, tmp_path):
    server.key = "a-long-secret-key"
    (tmp_path / "key").write_text(server.key)
    assert gputop_llm.run(server.address, "Hi", max_tokens=2, api_key_file=tmp_path / "key").text
    assert KEY_VARIABLE not in os.environ
    with pytest.raises(Problem, match="needs a key"):
        gputop_llm.run(server.address, "Hi")


@pytest.mark.parametrize(
    ("function", "arguments", "keywords", "words"),
    [
        ("run", ("a/b", "Hi"), {"max_tokens": 0}, "max_tokens: '0' is not a whole number"),
        ("run", ("a/b", "Hi"), {"max_tokens": True}, "max_tokens: 'True'"),
        ("run", ("a/b", "Hi"), {"temperature": float("nan")}, "temperature: 'nan'"),
        ("run", ("a/b", "Hi"), {"kv": "q5"}, "f16, q8, q4"),
        ("run", ("a/b", ["Hi"]), {}, "prompt: it must be text"),
        ("run", (None, "Hi"), {}, "model: it must be a file's name"),
        ("run", ("a/b", " "), {}, "empty"),
        ("run", ("a/b",), {}, "no prompt"),
        ("run", ("a/b", "Hi"), {"prompt_file": "x"}, "not allowed with"),
        ("run", ("http://me:secret@host", "Hi"), {}, "^((?!secret).)*$"),
        ("race", ("a/b",), {}, "2 to 6 lanes"),
        ("race", (["a/b", "a/c"],), {"export": "out.txt"}, "Cannot tell the format"),
        ("bench", ("a/b",), {"batch": [1, 0]}, "batch: '0'"),
        ("fit", ("llama-3-8b",), {"price": {"3090": "cheap"}}, "price: 'cheap'"),
        ("compare", (V1 / "run.json", V1 / "run.json"), {"fail_below": 0}, "fail_below"),
        ("replay", (V1 / "run.json",), {}, "not a gputop-llm recording"),
    ],
)
def test_bad_input_is_named_before_any_work(function, arguments, keywords, words):
    with pytest.raises(BadInput, match=words) as caught:
        getattr(gputop_llm, function)(*arguments, **keywords)
    assert caught.value.result is None


def test_a_failed_run_has_its_result():
    with pytest.raises(BadInput, match="No model at") as caught:
        gputop_llm.run("missing.gguf", "Hi")
    assert caught.value.result.decode.tok_s is None
    assert_typed(caught.value.result.to_dict(), gputop_llm.RunResult)


@pytest.mark.parametrize("command", [run, race, bench, fit])
def test_every_flag_is_a_keyword(command):
    function = getattr(gputop_llm, command.__name__.rpartition(".")[2])
    flags = set(re.findall(r"^  (?:-\w+ \w+, )?--([\w-]+)", command.arguments().format_help(), re.MULTILINE))
    about_printing = {"json", "plain", "no-color", "light", "low-bandwidth", "blocks"}
    flags.remove("no-gpu")  # It holds for a whole process, so a script sets GPUTOP_LLM_NO_GPU.
    wanted = {
        "served_model" if flag == "model" else flag.replace("-", "_") for flag in flags - about_printing
    }
    assert len(wanted) > 15
    assert wanted <= set(inspect.signature(function).parameters)


def test_fit_equals_the_command():
    result = gputop_llm.fit("llama-3-8b", quant=["Q4_K_M"], gpu=["RTX 3090", "4090"], price={"3090": 700})
    assert result.to_dict() == cli_json(
        "fit", "llama-3-8b", "--quant", "Q4_K_M", "--gpu", "RTX 3090,4090", "--price", "3090=700"
    )
    assert result.rows[0].price_usd == 700
    assert_typed(result.to_dict(), gputop_llm.FitResult)
    copy = pickle.loads(pickle.dumps(result))
    assert (copy.to_dict(), str(copy)) == (result.to_dict(), str(result))
    with pytest.raises(AttributeError):
        result.rows[0].decode_speed  # noqa: B018


def test_the_library_and_the_fit_screen_obey_the_settings(monkeypatch):
    monkeypatch.setenv("GPUTOP_LLM_ELECTRICITY", "0.4")
    monkeypatch.setenv("GPUTOP_LLM_YEARS", "7")
    costs = gputop_llm.fit("llama-3-8b", gpu="3090", years=2).tariff
    assert (costs.usd_per_kwh, costs.years) == (0.4, 2)
    request = DashboardRequest()
    report = DashboardController(request, request.recorder("dashboard")).predict({"model": "llama-3-8b"})
    assert (report.tariff.usd_per_kwh, report.tariff.years) == (0.4, 7)


@pytest.mark.parametrize(
    ("kind", "result_type"), [("run", "RunResult"), ("race", "RaceResult"), ("bench", "BenchResult")]
)
def test_a_recording_replays_as_its_commands_result(kind, result_type):
    result = gputop_llm.replay(V1 / f"{kind}.jsonl")
    assert type(result) is getattr(gputop_llm, result_type)
    assert result.to_dict().keys() >= json.loads((V1 / f"{kind}.json").read_text()).keys()
    assert_typed(result.to_dict(), type(result))


def test_watch_and_gpus_read_each_card(monkeypatch):
    monkeypatch.setenv("STANDIN_GPUS", "h100,rtx4090,lost")
    seen, now = json.loads(
        python(
            "import gputop_llm, json, time\n"
            "with gputop_llm.watch() as seen: time.sleep(1.1)\n"
            "print(json.dumps([seen.to_dict(), gputop_llm.gpus().to_dict()]))"
        )
    )
    assert_typed(seen, gputop_llm.WatchResult)
    assert_typed(now, gputop_llm.GpusResult)
    h100, geforce, lost = seen["gpus"]
    assert seen["seconds"] >= 1.1
    assert h100["power_source"] == "energy counter"
    assert h100["energy_j"] == pytest.approx(410 * seen["seconds"], rel=0.1)
    assert h100["mean_sm_pct"] == pytest.approx(now["gpus"][0]["sm_pct"])
    assert geforce["mean_sm_pct"] is None
    assert geforce["peak_memory_bytes"] == now["gpus"][1]["memory_used_bytes"]
    assert lost["energy_j"] is lost["peak_power_w"] is None


def test_importing_loads_nothing_heavy_and_installs_no_handler():
    heavy = {"textual", "torch", "llama_cpp", "exllamav2", "aiohttp", "httpx", "huggingface_hub", "numpy"}
    code = (
        "import signal, sys\n"
        "before = [signal.getsignal(n) for n in signal.valid_signals()]\n"
        "from gputop_llm import *\n"
        "assert before == [signal.getsignal(n) for n in signal.valid_signals()]\n"
        f"print(sorted({heavy} & set(sys.modules)))"
    )
    assert python(code).strip() == "[]"


@pytest.mark.slow
def test_the_manuals_examples_run(tmp_path, smol, monkeypatch):
    monkeypatch.setenv("GPUTOP_LLM_MEASURE_ROOFS", "never")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)
    assert len(examples) >= 5
    printed = python("\n".join(examples), cwd=tmp_path)
    assert "Q4_0" in printed and "No model at" in printed
