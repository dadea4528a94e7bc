"""Textual's private parts: used in one folder only, with the same picture with them and without."""

import ast
import importlib
import inspect
import re
import sys
from functools import cache
from pathlib import Path

import pytest

from benchmarks import made_up_recording
from benchmarks.terminal import Terminal

ROOT = Path(__file__).parents[2]
OUTSIDE = [file for file in sorted(ROOT.glob("tui/**/*.py")) if "internals" not in file.parts]
STANDARD_LIBRARY = {"_replace", "_asdict", "_fields", "_exit"}
EVERY_PART = "_driver,_notifications,_layout_required,_styles_cache,_context,getincrementaldecoder"


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in STANDARD_LIBRARY


@cache
def private_names_of(textual_class):
    assigned = re.findall(r"self\.(_\w+)", inspect.getsource(textual_class))
    return set(filter(is_private, [*assigned, *vars(textual_class)]))


def private_uses(source, namespace):
    """Private imports, private attributes of other objects, and our own names that are Textual's too."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
            found += [path for path in paths if re.match(r"textual\b.*\.(_|drivers)", path)]
        elif isinstance(node, ast.Attribute) and is_private(node.attr) and ast.unparse(node.value) != "self":
            found.append(ast.unparse(node))
        elif isinstance(node, ast.Constant) and re.fullmatch(r"_[a-z]\w+", str(node.value)):
            found.append(node.value)  # As for getattr or vars.
        elif isinstance(node, ast.ClassDef) and node.name in namespace:
            bases = [base for base in namespace[node.name].__mro__ if base.__module__.startswith("textual.")]
            ours = {getattr(part, "attr", None) or getattr(part, "name", None) for part in ast.walk(node)}
            found += [name for base in bases for name in ours & private_names_of(base)]
    return sorted(set(found))


def test_nothing_outside_internals_touches_a_private_name():
    found = {}
    for file in OUTSIDE:
        name = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        found[name] = private_uses(file.read_text(), vars(importlib.import_module(f"gputop_llm.{name}")))
    assert len(found) > 30
    assert {name: uses for name, uses in found.items() if uses} == {}


def test_that_check_sees_each_kind_of_use():
    source = """
from textual._context import active_app
from textual.widgets import Input
class Box(Input):
    def _on_paste(self, event):
        self._styles_cache, self._our_own, self.app._driver, getattr(self, "_closing")
"""
    namespace = {}
    exec(source, namespace)
    assert private_uses(source, namespace) == [
        "_closing", "_on_paste", "_styles_cache", "self.app._driver", "textual._context.active_app",
    ]  # fmt: skip


def replay_to_the_end(tmp_path, size, flags, missing=""):
    """Check that Ctrl+L sends the whole screen and changes no cell. Return the output and the paints."""
    file = made_up_recording.write(tmp_path / "r", made_up_recording.events(1600, 800, 100, 2, gpus=3))
    log = tmp_path / "paints"
    spy = [sys.executable, "-m", "tests.tui.replay_with_spy", str(log), missing]
    with Terminal([*spy, "replay", str(file), "--speed", "8", *flags], *size) as terminal:
        terminal.wait_for(" end ")
        terminal.drain(0.8)
        before, sent = terminal.cells, len(terminal.output)
        terminal.type(b"\x0c")
        terminal.wait_for(lambda _: b"quit" in terminal.output[sent:], 20)
        terminal.drain(0.3)
        assert before == terminal.cells and "tok/s" in terminal.text
        return terminal.output, len(log.read_text())


@pytest.fixture(autouse=True)
def full_colour(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    monkeypatch.setenv("COLORTERM", "truecolor")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "flags"),
    [
        ((80, 24), []),
        pytest.param((160, 50), ["--light"], marks=pytest.mark.slow),
        pytest.param((160, 50), ["--no-color"], marks=pytest.mark.slow),
        pytest.param((80, 24), ["--ascii"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_painted_cells_equal_the_full_redraw_of_ctrl_l(tmp_path, size, flags):
    _, paints = replay_to_the_end(tmp_path, size, flags)
    assert paints > 0


@pytest.mark.slow
def test_without_the_private_parts_textual_draws_everything(tmp_path):
    output, paints = replay_to_the_end(tmp_path, (80, 24), ["--ascii"], EVERY_PART)
    assert paints == 0 and output.isascii()
