"""Files as they are after a copy from a README, a chat or a web page, or after another system's editor."""

import base64

import pytest

from gputop_llm.core.errors import BadInput
from gputop_llm.sensors.credentials import read_credentials
from gputop_llm.store import prompt_history
from gputop_llm.store.device_files import with_devices
from gputop_llm.store.saved_results import load_result
from gputop_llm.store.settings import stated_settings
from gputop_llm.store.text_files import read_text_file

HEADINGS = "name,vram_gb,bandwidth_gb_s\n"


@pytest.fixture
def saved(tmp_path, monkeypatch):
    def write(text, name="file", encoding="utf-8"):
        file = tmp_path / "gputop-llm" / name
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(text.encode(encoding))
        return str(file)

    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return write


def test_a_device_list_in_a_fence_with_separate_accents(saved):
    (card,) = with_devices([], saved(f"```csv\n{HEADINGS}Carte e\u0301te\u0301,48,1800\n```\n"))
    assert (card.name, card.bandwidth) == ("Carte \xe9t\xe9", 1800e9)


@pytest.mark.parametrize(
    ("lines", "words"),
    [("A,24,900\nA,24,900", "line 4: 'A' is listed twice"), (",24,900", "line 3: the device has no name")],
)
def test_a_bad_name_is_told_with_its_line_in_the_file(saved, lines, words):
    with pytest.raises(BadInput, match=words):
        with_devices([], saved(f"```\n{HEADINGS}{lines}\n```"))


@pytest.mark.parametrize("text", ["```toml\ninterval = 2\n```\n", "\xa0interval\xa0=\xa02\n"])
def test_pasted_settings(saved, text):
    saved(text, "settings.toml")
    assert [setting[:2] for setting in stated_settings()] == [("interval", "2")]


@pytest.mark.parametrize(
    "text",
    [
        '```toml\n["host:9090"]\nuser = "me"\npassword = "a\xa0b"\n```',
        '["host:9090"]\ruser\xa0=\xa0"me"\rpassword\xa0=\xa0"a\xa0b"\r',
        'version = "1"\r\n"host:9090"\xa0=\xa0{user = "me", password = "a\xa0b"}',
    ],
)
def test_a_pasted_auth_file_keeps_its_password_as_it_is(saved, text):
    (credential,) = read_credentials(saved(text))
    assert credential.headers["authorization"] == "Basic " + base64.b64encode("me:a\xa0b".encode()).decode()


def test_a_result_in_a_fence(saved):
    assert load_result(saved('```json\n{"schema": 1, "rows": []}\n```\n')) == {"schema": 1, "rows": []}


def test_a_prompt_keeps_its_fence(saved):
    assert read_text_file(saved("```py\nx = 1\n```\n"), "--prompt-file") == "```py\nx = 1\n```"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_history_that_was_edited_on_windows(saved, encoding):
    saved('{"version": 1, "prompts": ["caf\xe9"]}', "history.json", encoding)
    assert prompt_history.read_history() == ["caf\xe9"]
