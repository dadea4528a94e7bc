"""What a race and the calibration do with figures that other work or noise touched."""

import pytest
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.folds.bench import measurements
from gputop_llm.core.model import CPU
from gputop_llm.core.readings import GpuProcess
from gputop_llm.core.sweep import Cell
from gputop_llm.reports.race import race_json, race_text
from gputop_llm.store.measurements import remember, stored_measurements
from tests.scenes import GIB, PID, BenchScene, RaceScene, gpu, model

SHARED = gpu(processes=(GpuProcess(PID, None, None, GIB), GpuProcess(7, None, None, GIB)))


@pytest.mark.parametrize("disturbed", [None, "F16", "Q4_K_M"])
def test_a_race_names_the_disturbed_lane_and_then_no_winner(disturbed):
    scene = RaceScene()
    for label, tok_s in (("F16", 30), ("Q4_K_M", 60)):
        scene.gpus = (SHARED if label == disturbed else gpu(),)
        scene.lane(label, tok_s)
    race = scene.end().snapshot()
    result, text = race_json(race), race_text(race)
    assert [lane["label"] for lane in result["lanes"] if lane["disturbed"]] == [disturbed] * bool(disturbed)
    assert ("faster" in text) == (disturbed is None) and "smaller" in text
    assert (f"Other work disturbed {disturbed} (!)" in text) == (".0!" in text) == bool(disturbed)


def calibration(slowdowns=(1, 1.02, 0.98), reading=None, core_wait=None, info=None):
    scene = BenchScene([Cell(128, 256)], repeats=len(slowdowns), info=info)
    scene.gpus = (reading or gpu(),)
    scene.cell(slowdowns).emit(ev.CellEnded, core_wait=core_wait)
    return measurements(scene.finish().snapshot())


def test_only_a_quiet_and_steady_cell_calibrates():
    on_cpu = model(placements=(replace(model().placements[0], device=CPU),), threads=1)
    assert calibration() and calibration(reading=gpu(throttle=("power cap",)))
    assert calibration(info=on_cpu, core_wait=0.01)
    assert calibration((1, 1.5, 0.9)) == []
    assert calibration(reading=SHARED) == []
    assert calibration(reading=gpu(throttle=("heat",))) == []
    assert calibration(info=on_cpu, core_wait=0.4) == []


def test_a_single_repeat_replaces_only_another(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for slowdowns, kept_tok_s in (((2,), 62.5), ((4,), 31.25), ((1, 1), 125), ((2,), 125), ((2, 2), 62.5)):
        remember(calibration(slowdowns))
        assert [run.decode_tok_s for run in stored_measurements()] == [pytest.approx(kept_tok_s)]
