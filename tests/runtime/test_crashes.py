"""An exception anywhere in the runtime becomes a Failed event, and no caller waits for ever."""

import queue

import psutil
import pytest

import gputop_llm
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load, Settings
from gputop_llm.core.folds.state import State
from gputop_llm.runtime import bench as bench_runtime
from gputop_llm.runtime.chat import ChatSession
from gputop_llm.runtime.race import RaceSession
from gputop_llm.sensors.host import HostSensor
from tests.standins.servers import Server


def boom(*_, **__):
    raise ZeroDivisionError("boom")


@pytest.fixture
def url():
    with Server("vllm") as server:
        yield server.address


@pytest.fixture(autouse=True)
def no_worker_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def test_in_a_race_task(url, monkeypatch, tmp_path):
    monkeypatch.setattr(RaceSession, "_lane", boom)
    with pytest.raises(gputop_llm.Problem, match="ZeroDivisionError: boom") as caught:
        gputop_llm.race([url, url], record=tmp_path / "race.jsonl")
    assert "boom" in caught.value.result.lanes[0].error
    assert "boom" in gputop_llm.replay(tmp_path / "race.jsonl").lanes[0].error


def test_after_a_bench_has_measured_its_cells_they_are_kept(url, monkeypatch):
    monkeypatch.setattr(bench_runtime, "remember", boom)
    with pytest.raises(gputop_llm.Problem, match="boom") as caught:
        gputop_llm.bench(url, prompt_tokens=8, gen_tokens=4, repeat=1)
    (row,) = caught.value.result.rows
    assert row.error is None and row.decode.tok_s > 0
    assert "boom" in caught.value.result.error


def test_in_the_fold(url, monkeypatch):
    apply = State.apply
    monkeypatch.setattr(State, "apply", lambda self, e: boom() if isinstance(e, ev.Token) else apply(self, e))
    with pytest.raises(gputop_llm.Problem, match="boom") as caught:
        gputop_llm.run(url, "Hi")
    assert caught.value.result.finish_reason == "error"


def test_in_a_sensor(monkeypatch):
    monkeypatch.setattr(HostSensor, "read", boom)
    events = queue.SimpleQueue()
    with ChatSession(Load(""), Settings(), 0.2, events.put) as session:
        failure = events.get(timeout=20)
        assert isinstance(failure, ev.Failed) and "boom" in failure.message
        assert session.snapshot().failure == failure
    with pytest.raises(gputop_llm.Problem, match="boom"), gputop_llm.watch():
        pass
