import pytest

from gputop_llm.core.commands import Generate
from gputop_llm.core.errors import BadInput
from gputop_llm.models.templates.chat import ChatTemplate


def render_after(startup_code, tmp_path, monkeypatch):
    """Render a template in a process that runs this code as it starts."""
    (tmp_path / "sitecustomize.py").write_text(startup_code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return ChatTemplate("<{{ messages[0].content }}>", "", "").render(Generate("Hello"))


def test_a_template_renders_where_the_memory_limit_is_refused_as_on_macos(tmp_path, monkeypatch):
    refuse = "import resource\ndef refuse(*_): raise ValueError('not allowed')\nresource.setrlimit = refuse"
    assert render_after(refuse, tmp_path, monkeypatch) == "<Hello>"


def test_a_renderer_that_dies_is_not_said_to_have_run_too_long(tmp_path, monkeypatch):
    with pytest.raises(BadInput, match="ended with status 7"):
        render_after("import os; os._exit(7)", tmp_path, monkeypatch)
