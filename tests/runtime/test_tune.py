"""`tune`, and a bench's lists of settings, with the real engine."""

import asyncio
import json
import shlex
import subprocess
from pathlib import Path

import pytest

import gputop_llm
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load
from gputop_llm.core.display import Display
from gputop_llm.core.speculation import llama_server_flags
from gputop_llm.core.tuning.llama_flags import speed_flags
from gputop_llm.requests.bench import BenchRequest, plan_bench
from gputop_llm.runtime.tune import TunePlan, TuneSession
from gputop_llm.tui.app import GputopApp
from gputop_llm.tui.screens.tune import TuneScreen
from tests.support import cli_json

QUICK = ["--measure-roofs", "never", "--threads", 1, "--prompt-tokens", 4, "--gen-tokens", 3]


@pytest.mark.slow
def test_the_result_its_export_and_its_replay_agree_and_the_line_runs(smol, tmp_path):
    saved, page, recording = (tmp_path / name for name in ("t.json", "t.md", "t.jsonl"))
    files = ["--export", saved, "--export", page, "--record", recording]
    result = cli_json("tune", smol, *QUICK, "--budget", "4s", "--depth", 8, "--chunk", 64, *files)
    assert result == json.loads(saved.read_text()) == cli_json("replay", recording)
    for choice in (result["baseline"], result["best"]):
        assert (
            choice["decode_tok_s"] > 0 and choice["prefill_tok_s"] > 0 and choice["settings"]["chunk"] == 64
        )
    assert result["best"]["command"] in page.read_text()
    words = shlex.split(result["best"]["command"])
    assert words[:2] == ["gputop-llm", "run"]
    assert cli_json(*words[1:], "-p", "Hi", "-n", 2, "--measure-roofs", "never")["generated_tokens"] > 0


@pytest.mark.slow
def test_escape_keeps_the_best_so_far(smol):
    async def use(session):
        async with GputopApp(TuneScreen(session), Display()).run_test(size=(80, 24)) as pilot:
            while session.snapshot().best is None:
                assert not session.snapshot().failure
                await pilot.pause(0.1)
            await pilot.press("escape")
            while session.snapshot().running:
                await pilot.pause(0.1)

    with TuneSession(TunePlan(Load(str(smol), threads=1, measure="never"))) as session:
        session.start()
        asyncio.run(use(session))
    assert session.snapshot().stopped and session.snapshot().best is not None


@pytest.mark.slow
def test_a_bench_measures_each_setting_and_outlives_one_that_cannot_load(smol, tmp_path):
    saved, loaded = tmp_path / "b.json", []
    result = gputop_llm.bench(
        smol, threads=1, prompt_tokens=20, gen_tokens=2, repeat=2, measure_roofs="never", chunk=16, cpu_moe=2,
        flash_attn="off,on", kv=["q8", "f16"], export=saved,
        on_event=lambda event: isinstance(event, ev.Loaded) and loaded.append(event.model),
    )  # fmt: skip
    assert "needs flash attention" in result.rows[0].error and result.error is None
    seen = [(model.attention, model.kv_element_bytes < 2, model.prefill_chunk) for model in loaded[-3:]]
    assert seen == [
        ("no flash attention", False, 16),
        ("flash attention", True, 16),
        ("flash attention", False, 16),
    ]
    assert result.winners[0].settings == max(result.rows[1:], key=lambda row: row.decode.tok_s).settings
    assert result.calibration == [] and result.setup["kv"] == "varied"
    assert len({row.cell for row in gputop_llm.compare(saved, saved).rows}) == 4
    again = BenchRequest(smol, like=saved)
    plan = plan_bench(again, again.load(smol))
    assert len(plan.cells) == 1 and [dict(each) for each in plan.variants] == [
        row.settings for row in result.rows
    ]


def test_one_value_is_no_list():
    request = BenchRequest("m", threads="2", kv="Q8_0", gpu_layers="0,all")
    plan = plan_bench(request, request.load("m"))
    assert (plan.load.threads, plan.load.kv) == (2, "q8")
    assert plan.variants == ((("gpu_layers", 0),), (("gpu_layers", None),))


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"budget": "soon"}, "budget"),
        ({"aim": "latency"}, "decode, prefill, throughput"),
        ({"depth": "2k", "context": 2048}, "lower --depth"),
        ({"batch": 8}, "--for throughput"),
        ({"prompt": "Hi", "aim": "throughput"}, "Drop the prompt"),
        ({"export": "x.csv"}, ".json, .md"),
    ],
)
def test_bad_input_is_named(keywords, words):
    with pytest.raises(gputop_llm.BadInput, match=words):
        gputop_llm.tune("model.gguf", **keywords)


@pytest.mark.servers
def test_llama_server_knows_every_flag_that_is_printed():
    program = Path(__file__).parents[2] / ".servers/llama.cpp/bin/llama-server"
    if not program.exists():
        pytest.skip("llama-server is not installed")
    known = subprocess.check_output([program, "--help"], text=True).replace(",", " ").split()
    load = Load("m", flash_attn="off", cpu_moe=2, gpu_split=(1, 1), gpu_layers=0)
    flags = speed_flags(load, 1) | llama_server_flags("ngram", 4) | llama_server_flags("d.gguf", 4)
    assert {*flags, "--model", "--ctx-size", "--parallel", "--batch-size"} <= set(known)
