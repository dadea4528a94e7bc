"""A finished measurement outlives a fault in saving or printing it."""

import json
import shlex
import subprocess

import pytest

from gputop_llm.cli import output
from gputop_llm.core.errors import LateProblem
from gputop_llm.results.base import Result
from gputop_llm.store.exports import write_exports
from tests.support import PROGRAM


def test_an_export_that_fails_is_saved_under_another_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken.md").write_text("someone else's")
    paths = [tmp_path / name for name in ("taken.md", "gone/a.csv", "a.html", "a.json")]

    def content_for(suffix):
        return {".md": "md", ".csv": "csv", ".json": "json"}[suffix]

    message = write_exports(paths, content_for)
    saved = {file.read_text(): file for file in tmp_path.iterdir()}
    assert set(saved) == {"someone else's", "md", "csv", "json"}
    assert saved["json"] == paths[-1] and f"Cannot make {paths[2]}" in message
    assert all(f"saved as {saved[kind]} instead" in message for kind in ("md", "csv"))


def test_a_result_that_cannot_be_printed_is_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(output, "discard_stdout", lambda: None)
    with open("/dev/full", "w", buffering=1) as full:  # noqa: PTH123
        with pytest.raises(LateProblem, match=r"No space left.*saved as"):
            output.print_outcome(lambda: Result({"tok_s": 12.5}, "12.5 tok/s"), False, full)
        full.buffer.raw.close()
    (saved,) = tmp_path.iterdir()
    assert json.loads(saved.read_text())["tok_s"] == 12.5


def shell(words, redirection):
    line = f"{shlex.join([*PROGRAM, *map(str, words)])} {redirection}"
    return subprocess.run(["sh", "-c", line], capture_output=True, text=True, timeout=300)


def test_gpus_with_stdout_closed_ends_quietly():
    done = shell(["gpus"], ">&-")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("redirection", ["2>&- <&-", "2>/dev/full"])
def test_a_bench_is_exported_whatever_becomes_of_stderr(toy, tmp_path, redirection):
    sweep = ["--prompt-tokens", 8, "--gen-tokens", 4, "--repeat", 1, "--measure-roofs", "never"]
    done = shell(["bench", toy(), *sweep, "--export", tmp_path / "out.json"], redirection)
    assert done.returncode == 0 and json.loads((tmp_path / "out.json").read_text())["rows"]
