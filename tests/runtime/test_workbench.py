"""The dashboard's session: counting, settings, checking a model, and history."""

import socket

import pytest
from msgspec.structs import replace

from benchmarks.gpu_check.bench import settled, wait_until
from gputop_llm.calls.dashboard import DashboardSession
from gputop_llm.core.commands import Load
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.model import Server
from gputop_llm.requests.adjusting import needs_reload
from gputop_llm.requests.run import DashboardRequest
from gputop_llm.store.prompt_history import history_file
from tests.scenes import model
from tests.standins.servers import Server as StandIn


def session(**flags):
    request = DashboardRequest(**flags)
    return DashboardSession(request, request.recorder("dashboard"))


@pytest.fixture(autouse=True)
def own_history(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def test_history_lasts_unless_no_text_is_set():
    session(no_text=True).send("secret")
    assert not history_file().exists()
    session().send("kept")
    assert session().history() == ["kept"] and session(no_text=True).history() == []


def test_settings_are_read_as_flags_are_and_a_bad_one_changes_nothing():
    bench = session(greedy=True, draft="ngram", draft_tokens=4)
    bench.adjust(temperature="0.2", max_tokens="1k", context="8,192", kv="Q8", draft="")
    now = bench.settings()
    wanted = {"temperature": "0.2", "max_tokens": "1024", "context": "8192", "kv": "q8", "draft_tokens": ""}
    assert now.items() >= wanted.items()
    with pytest.raises(BadInput, match="top_p"):
        bench.adjust(seed="3", top_p="7")
    assert bench.settings() == now


@pytest.mark.parametrize(
    ("change", "threads", "reloads"),
    [
        ({"kv": "q8"}, 4, True), ({"context": 512}, 4, True), ({"context": 8192}, 4, False),
        ({"threads": 2}, 4, True), ({"threads": 4}, 4, False), ({"threads": 2}, None, False),
        ({"draft": "ngram"}, 4, True), ({}, 4, False),
    ],
)  # fmt: skip
def test_only_a_real_difference_reloads(change, threads, reloads):
    assert needs_reload(Load("m"), replace(Load("m"), **change), model(threads=threads)) == reloads


def test_a_servers_loading_is_not_ours_to_change():
    with pytest.raises(BadInput, match="server's own"):
        needs_reload(Load("m"), Load("m", kv="q8"), model(server=Server("http://localhost:1")))


@pytest.mark.slow
def test_a_server_is_checked():
    with StandIn("vllm") as server, socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        session().check_model(server.address)
        with pytest.raises(Problem):
            session().check_model(f"127.0.0.1:{silent.getsockname()[1]}")


@pytest.mark.slow
def test_a_real_model_is_counted_changed_compared_and_kept(smol, tmp_path):
    notes, broken = tmp_path / "notes.txt", tmp_path / "broken.gguf"
    notes.write_text("Paris is the capital of France.")
    broken.write_bytes(b"GGUF, cut short")
    flags = {"threads": 1, "context": 512, "max_tokens": 4, "measure_roofs": "never", "engine": "llamacpp"}
    with session(**flags) as bench:
        bench.load(str(smol))
        pid, typed = settled(bench).worker_pid, f"Repeat: @{notes}"
        for _ in range(2):
            assert wait_until(lambda: bench.count(typed), 60)
            size = bench.count(typed)
            bench.send(typed)
            run = settled(bench).run
            assert size.exact and size.tokens == run.prompt_tokens and run.prompt.endswith("France.")

        for name in (str(broken), "./nowhere", f"{smol}:Q4_Z"):
            with pytest.raises(BadInput):
                bench.check_model(name)
        bench.check_model(f"{smol}:Q8_0")
        assert not bench.adjust(max_tokens="2", temperature="0")
        bench.rerun()
        assert (settled(bench).worker_pid, bench.snapshot().run.generated_tokens) == (pid, 2)

        assert bench.adjust(context="256")
        bench.rerun()
        assert settled(bench).model.context == 256
        assert bench.side_by_side().changes == ["context"]

        assert bench.adjust(draft="./nowhere")
        assert wait_until(lambda: "as before" in (bench.snapshot().notice or ""), 60)
        assert settled(bench).model.context == 256 and bench.settings()["draft"] == ""
