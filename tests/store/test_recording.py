"""Recording and replay. The files in fixtures/v1 are real runs, which every release must open."""

import json
import resource
import subprocess
import sys
import time
import zlib
from pathlib import Path

import pytest

from benchmarks import made_up_recording
from benchmarks.gpu_check.bench import wait_until
from gputop_llm.core import events as ev
from gputop_llm.core.errors import BadInput
from gputop_llm.core.folds.state import State
from gputop_llm.core.recording import decode_event, encode, without_text
from gputop_llm.reports.replay import replay_json
from gputop_llm.runtime.player import Player
from gputop_llm.store.recorder import Backlog, Recorder
from gputop_llm.store.recording import Recording, folded
from tests.support import PROGRAM, cli, cli_json, run

V1 = Path(__file__).parents[1] / "fixtures/v1"


def replayed(path):
    recording = Recording(str(path))
    try:
        return json.loads(json.dumps({"schema": 1} | replay_json(recording.header, *folded(recording))))
    finally:
        recording.close()


def assert_holds(found, stored, where="$"):
    """Later releases may add keys and reword sentences, but every stored figure stays."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(found[key], value, f"{where}.{key}")
    elif isinstance(stored, list):
        for position, pair in enumerate(zip(found, stored, strict=True)):
            assert_holds(*pair, f"{where}[{position}]")
    elif not (isinstance(stored, str) and stored.endswith(".") and not where.endswith("text")):
        assert found == pytest.approx(stored, rel=1e-9), where


@pytest.mark.parametrize("command", ["run", "race", "bench"])
def test_version_1_opens_with_its_figures(command):
    assert_holds(replayed(V1 / f"{command}.jsonl"), json.loads((V1 / f"{command}.json").read_text()))
    compared = cli_json("compare", V1 / f"{command}.json", V1 / f"{command}.jsonl", "--fail-below", 0.999)
    assert {round(row["ratio"], 6) for row in compared["rows"]} == {1} and not compared["setup_changes"]
    assert "tok/s" in "".join(
        cli("replay", V1 / f"{command}.jsonl").__dict__[name] for name in ("stdout", "stderr")
    )


def test_replay_needs_no_engine_and_no_driver():
    blocked = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'llama_cpp', 'numpy', 'gguf', 'exllamav2']))"
    )
    code = f"{blocked}; from gputop_llm.cli.main import main; sys.exit(main(sys.argv[1:]))"
    done = subprocess.run(
        [sys.executable, "-c", code, "replay", V1 / "race.jsonl", "--json"], capture_output=True
    )
    assert len(json.loads(done.stdout)["lanes"]) == 2


@pytest.mark.slow
def test_a_run_replays_exactly_is_private_and_overwrites_nothing(smol, tmp_path):
    file = tmp_path / "a run [1].jsonl"
    original = run(smol, "--record", file, "--explain", "--bandwidth", 5, "--tflops", 1)
    assert cli_json("replay", file) == original and file.stat().st_mode & 0o777 == 0o600
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    for taken in (file, tmp_path / "link"):
        assert "exists already" in run(smol, "--record", taken, status=2)["error"]
    assert cli_json("replay", file) == original and not (tmp_path / "elsewhere").exists()


@pytest.mark.slow
def test_no_text_keeps_every_figure_of_a_race(smol, tmp_path):
    file = tmp_path / "race.jsonl"
    lanes = [smol, "--quants", "F16,Q2_K", "--max-tokens", 24, "--measure-roofs", "never", "--no-quality"]
    original = cli_json("race", *lanes, "-p", "Describe zebras", "--record", file, "--no-text")
    assert "ebra" in original["lanes"][0]["text"] and "ebra" not in file.read_text()
    assert original["lanes"][1]["departs_at_token"] is not None
    original["prompt"] = None
    for lane in original["lanes"]:
        for holder in (lane, *lane["tokens"]):
            holder["text"] = None
    assert cli_json("replay", file) == original


def test_no_text_covers_choices_and_quoted_errors():
    events = list(Recording(str(V1 / "race.jsonl")).events())
    events.append(ev.Failed(0, "The template said: the sky.", quote="the sky"))
    assert sum(b"sky" in encode(event) for event in events) > 2
    assert not any(b"sky" in encode(without_text(event)) for event in events)


@pytest.mark.slow
def test_a_killed_run_replays_up_to_the_cut(smol, tmp_path):
    file = tmp_path / "killed.jsonl"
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
    ]
    with subprocess.Popen(
        [*command, "--record", file], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        assert wait_until(lambda: file.exists() and file.read_text().count('"Token"') > 5, 120)
        process.kill()
    done = cli("replay", file, "--json")
    result = json.loads(done.stdout)
    assert "cut short" in done.stderr and result["cut_short"] and result["generated_tokens"] > 5


def test_a_full_disk_is_reported_and_what_was_written_replays(tmp_path):
    file, said, limits = tmp_path / "full.jsonl", [], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with Recorder("run", str(file)) as recorder:
            recorder.on_failure = said.append
            for event in made_up_recording.events(1000, 1000, 100):
                recorder.add(event)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "stops early" in recorder.failure
    assert said == [recorder.failure] and replayed(file)["generated_tokens"] > 100


@pytest.mark.parametrize("command", ["run", "race", "bench"])
def test_a_cut_anywhere_replays(command, tmp_path):
    whole, file = (V1 / f"{command}.jsonl").read_bytes(), tmp_path / "cut.jsonl"
    for length in range(whole.index(b"\n") + 1, len(whole) - 2, len(whole) // 60):
        file.write_bytes(whole[:length] + b"\0" * (length % 3 * 50))
        assert replayed(file)["cut_short"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recording_saved_by_a_windows_editor(encoding, tmp_path):
    (tmp_path / "r").write_text((V1 / "run.jsonl").read_text("utf-8") + "\n", encoding, newline="\r\n")
    assert replayed(tmp_path / "r") == replayed(V1 / "run.jsonl")
    assert Recording(str(tmp_path / "r")).span() == Recording(str(V1 / "run.jsonl")).span()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda text: text.replace('"version":1', '"version":7,"command":[]', 1),
            "version 7.*up to version 1",
        ),
        (lambda text: "", "is empty"),
        (lambda text: (V1 / "run.json").read_text(), "not a gputop-llm recording"),
        (lambda text: text.replace('"LoadStarted"', '"Load'), r"damaged at line \d"),
        (lambda text: text.replace('"layers":[0,', '"layers":[999,'), "a layer that the model lacks"),
    ],
)
def test_what_replay_refuses(change, words, tmp_path):
    (tmp_path / "r").write_text(change((V1 / "run.jsonl").read_text("utf-8")), "utf-8")
    with pytest.raises(BadInput, match=words):
        replayed(tmp_path / "r")


def test_the_backlog_is_bounded_and_still_opens_on_a_loaded_model():
    backlog, state = Backlog(held_bytes=300_000), State()
    for event in made_up_recording.events(150_000, 500, 100):
        backlog.add(event, encode(event))
    blocks = backlog.blocks()
    for line in b"".join(map(zlib.decompress, blocks)).splitlines():
        state.apply(decode_event(line))
    runs = state.snapshot().runs
    assert backlog.partial and sum(map(len, blocks)) < 700_000
    assert 10 < runs[-1].number < 300 and {run.generated_tokens for run in runs} == {500}


def test_the_player_pauses_seeks_both_ways_and_changes_speed(tmp_path):
    file = made_up_recording.write(tmp_path / "r", made_up_recording.events(10_000, 10_000, 100))
    player = Player(Recording(str(file)))

    def reaches(tokens):
        return wait_until(
            lambda: (run := player.snapshot().run) and abs(run.generated_tokens - tokens) < 5, 10
        )

    player.toggle()
    for seconds in (60, 20, 80):
        player.seek(seconds)
        assert reaches(100 * seconds)
    time.sleep(0.3)
    assert player.playback().position_s == 80
    player.faster(64)
    player.toggle()
    assert wait_until(lambda: player.snapshot().runs, 10)
    assert player.snapshot().run == folded(Recording(str(file)))[0].state.snapshot().run
    player.close()
