"""SM activity before Hopper, over stand-ins for dcgmi and for cupti-python."""

import os
import subprocess
import sys

import psutil
import pytest

from benchmarks.gpu_check.bench import wait_until
from gputop_llm.core.readings import Gpu
from gputop_llm.reports.words.devices import bound_text, sm_missing_text
from gputop_llm.sensors.nvidia import sm_reasons as reasons
from gputop_llm.sensors.nvidia.cupti import cupti_program
from gputop_llm.sensors.nvidia.dcgmi import dcgm_program
from gputop_llm.sensors.nvidia.feed import shared_feed
from tests.support import STANDINS, ends_soon

DCGMI = str(STANDINS / "profilers/dcgmi")
NO_ENGINE = "Error: unable to establish a connection to the specified host: localhost"


@pytest.fixture
def profilers(monkeypatch):
    monkeypatch.setenv("GPUTOP_LLM_DCGMI", DCGMI)
    monkeypatch.setenv("PYTHONPATH", str(STANDINS / "profilers"))
    return monkeypatch


def outcome(program):
    with shared_feed(program) as feed:
        assert wait_until(lambda: feed.has_reported("GPU-a") or feed.failure("GPU-a"), 60)
        return feed.failure("GPU-a") or feed.activity("GPU-a")


def test_each_card_takes_its_own_route_and_cupti_is_only_used_when_asked_for(gpus, profilers):
    cards = gpus("a100,h100,rtx4090,a100,p40")
    assert [(card["sm_source"], card["sm_pct"], card["sm_missing"]) for card in cards] == [
        ("DCGM", 67, None),
        ("GPM", 62, None),
        (None, None, reasons.NEEDS_CUPTI),
        ("DCGM", 66, None),
        (None, None, reasons.TOO_OLD),
    ]
    assert [cards[0][key] for key in ("tensor_pct", "dram_pct", "fp_pct", "bound")] == [3, 58, 5, "memory"]


def test_cupti_serves_geforce_cards_and_takes_over_from_a_dcgm_that_fails(gpus, profilers):
    profilers.setenv("GPUTOP_LLM_CUPTI", "1")
    cards = gpus("rtx4090,a100,rtx4090", DCGM_ERROR=NO_ENGINE)
    assert [(card["sm_source"], card["sm_pct"]) for card in cards] == [("CUPTI", n) for n in (62, 62, 63)]
    assert (cards[0]["bound"], cards[0]["bound_hint"]) == ("memory", None)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("CHIP=AD102", {"sm_pct": 62, "dram_pct": 58, "tensor_pct": 3}),
        ("CHIP=GA100", {"sm_pct": 62, "dram_pct": 58, "tensor_pct": 3, "fp_pct": 5}),
        ("CHIP=TU104", {"sm_pct": 62, "dram_pct": 57, "tensor_pct": 4}),
        ("CUPTI_FAULT=overflow", {"sm_pct": 62, "dram_pct": 58, "tensor_pct": 3}),
        ("CUPTI_FAULT=denied", reasons.CUPTI_DENIED),
        ("CUPTI_FAULT=taken", reasons.CUPTI_TAKEN),
        ("CUPTI_FAULT=crash", "CUPTI's process has ended"),
    ],
)
def test_cupti_samples_what_the_chip_allows_or_says_why_not(profilers, setting, expected):
    profilers.setenv(*f"STANDIN_{setting}".split("="))
    assert outcome(cupti_program(["GPU-a"])) == expected


def test_cupti_is_never_imported_from_the_current_folder(profilers, tmp_path):
    (tmp_path / "cupti.py").write_text("raise SystemExit('the wrong one')")
    profilers.chdir(tmp_path)
    assert outcome(cupti_program(["GPU-a"]))["sm_pct"] == 62


@pytest.mark.parametrize(
    ("said", "reason"),
    [
        (NO_ENGINE, reasons.DCGM_NOT_RUNNING),
        ("Error setting watches. Result: -29: it needs the engine to run as root.", reasons.DCGM_NOT_ROOT),
        (
            "Error setting watches. Result: -33: a module that is not currently loaded",
            reasons.DCGM_UNSUPPORTED,
        ),
        ("Error: \x1b[2Jnew", "dcgmi failed (Error: �[2Jnew)"),
    ],
)
def test_a_failing_dcgmi_is_explained(profilers, said, reason):
    profilers.setenv("STANDIN_DCGM_ERROR", said)
    assert outcome(dcgm_program(DCGMI, ["GPU-a"])) == reason


def test_dcgm_stuck_at_zero_on_a_busy_card_is_no_reading(gpus, profilers):
    (busy,), (idle,) = gpus("a100", DCGM_VALUE="0.000"), gpus("a100", BUSY=0)
    assert (busy["sm_pct"], busy["sm_missing"], idle["sm_pct"]) == (None, reasons.DCGM_SILENT, 0)


def test_a_profiler_ends_when_we_are_killed(profilers):
    profilers.setenv("GPUTOP_LLM_CUPTI", "1")
    profilers.setenv("STANDIN_GPUS", "a100,rtx4090")
    code = "from gputop_llm.sensors.machine_gpus import *; gpus = MachineGpus(); gpus.use_profilers(); "
    code += "gpus.read(); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as ours:
        ours.stdout.readline()
        children = psutil.Process(ours.pid).children()
        ours.kill()
    assert len(children) == 2 and all(map(ends_soon, children))


def test_doctor_gets_each_models_route_or_its_fix(profilers):
    code = "from gputop_llm.sensors.sm_routes import sm_routes\nfor route in sm_routes(): print(*route)"
    variables = os.environ | {"STANDIN_GPUS": "a100,rtx4090,rtx4090"}
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)
    a100, geforce = done.stdout.splitlines()
    assert "from DCGM" in a100 and "GPUTOP_LLM_CUPTI=1" in geforce and "RestrictProfiling" in geforce


def test_the_memory_controllers_load_is_only_a_hint(gpus):
    card, unified = gpus("rtx4090,gb10", MEMORY_BUSY=88)
    keys = ("memory_busy_pct", "bound_hint", "dram_pct", "bound")
    assert [card[key] for key in keys] == [88, "memory", None, "unknown"]
    assert [unified[key] for key in keys] == [None, None, None, "unknown"]


@pytest.mark.parametrize(("load", "mhz", "words"), [(88, 10000, "~memory"), (88, 405, "-"), (20, 10000, "-")])
def test_the_hint_is_marked_and_allows_for_a_lowered_clock(load, mhz, words):
    assert bound_text(Gpu(0, memory_busy_pct=load, memory_clock_mhz=mhz, memory_clock_max_mhz=10000)) == words


def test_the_reason_is_said_once_for_all_cards():
    cards = [Gpu(index, sm_missing=reasons.NEEDS_CUPTI) for index in range(4)]
    assert sm_missing_text(cards) == "No SM: this card needs CUPTI. See `gputop-llm doctor`."
    assert sm_missing_text([Gpu(0, sm_source="GPM")]) is None


def test_cards_that_differ_are_named():
    missing = [reasons.NEEDS_CUPTI, None, reasons.NEEDS_DCGM, reasons.NEEDS_CUPTI]
    text = sm_missing_text([Gpu(index, sm_missing=reason) for index, reason in enumerate(missing)])
    assert text.startswith("No SM: this card needs CUPTI (GPU 0, 3); this card needs DCGM (GPU 2). See")
