"""Files in a prompt, and the history of prompts."""

import json
import os
from pathlib import Path

import pytest

from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.store import prompt_history as history
from gputop_llm.store.copied_text import save_text
from gputop_llm.store.prompt_files import expand_files


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    Path("a.txt").write_text("A @a.txt\r\n")
    Path("b c").write_text("B", encoding="utf-16")


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("Sum up @a.txt, please", "Sum up A @a.txt, please"),
        ('(@./a.txt)\n@"b c"', "(A @a.txt)\nB"),
        ("me@a.txt @@a.txt @property @app.route @", "me@a.txt @a.txt @property @app.route @"),
    ],
)
def test_a_file_takes_the_place_of_its_name(typed, sent):
    assert expand_files(typed).text == sent


def test_a_name_that_may_be_a_typo_is_listed():
    assert expand_files("@a.txt @a.text @someone")[1:] == (("a.txt",), ("a.text",))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("./none", "does not exist"), ("./", "not a plain file"), ("./pipe", "not a plain"), ("bin", "NUL")],
)
def test_what_cannot_be_read_is_refused(name, cause):
    os.mkfifo("pipe")
    Path("bin").write_bytes(b"text and\0more")
    with pytest.raises(BadInput, match=cause):
        expand_files(f"Read @{name}")


def test_history_is_private_versioned_and_bounded(monkeypatch):
    monkeypatch.setattr(history, "KEPT_PROMPTS", 3)
    for prompt in ("one", "two\nlines", "three", "x" * 2**17, "four", "three"):
        history.add_to_history(prompt)
    file = history.history_file()
    assert json.loads(file.read_text()) == {"version": 1, "prompts": ["two\nlines", "four", "three"]}
    assert file.stat().st_mode & 0o777 == 0o600 and list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize("content", ['{"version": 2, "prompts": {}}', '{"version": 1, "prom', "[]"])
def test_a_history_that_cannot_be_read_is_left_alone(content):
    file = history.history_file()
    file.parent.mkdir(parents=True)
    file.write_text(content)
    with pytest.raises(Problem, match="No prompt history is kept"):
        history.add_to_history("new")
    assert file.read_text() == content


def test_saving_twice_keeps_both():
    files = [save_text("answer", text) for text in ("one", "two")]
    assert [(file.read_text(), file.stat().st_mode & 0o777) for file in files] == [
        ("one\n", 0o600),
        ("two\n", 0o600),
    ]
