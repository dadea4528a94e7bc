"""What a program written against release d2e1281 can still do."""

import argparse
import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from tests.api import released_names

FIXTURES = Path(__file__).parents[1] / "fixtures"


def faults_in(listing):
    script = [sys.executable, released_names.__file__, listing]
    return subprocess.run(script, capture_output=True, text=True, check=True).stdout.splitlines()


@pytest.mark.slow
def test_every_released_name_imports_and_takes_its_arguments(cuda):
    assert faults_in(FIXTURES / "released/d2e1281.txt") == []


@pytest.mark.parametrize(
    "line",
    [
        "cli.never_there:",
        "cli.session:NeverThere",
        "core.units:number (figure)",
        "core.units:number (value unit)",
        "core.units:counted (count)",
        "core.units:counted (count noun=)",
    ],
)
def test_the_check_of_names_can_fail(line):
    assert released_names.fault_of(line)


@pytest.mark.parametrize(
    ("module", "name", "new_module", "new_name"),
    [
        ("core.state", "State", "core.folds.state", "State"),
        ("core.prediction", "Tariff", "core.fit.prediction", "RunningCosts"),
        ("cli.output", "aligned", "reports.formats", "aligned"),
    ],
)
def test_an_old_name_is_the_new_object_and_warns_its_caller(module, name, new_module, new_name):
    with pytest.warns(DeprecationWarning, match=f"{module}.{name}") as caught:
        old = getattr(importlib.import_module(f"gputop_llm.{module}"), name)
    assert old is getattr(importlib.import_module(f"gputop_llm.{new_module}"), new_name)
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_program_of_that_release_runs(tmp_path, capsys):
    scope = {}
    exec("from gputop_llm.cli.options import *", scope)
    from gputop_llm.cli import fit_plan, journal, race_plan, run_text, server_options
    from gputop_llm.cli.fit import fit_json
    from gputop_llm.cli.recording import Recording
    from gputop_llm.cli.replay_json import folded
    from gputop_llm.models.outline import read_outline

    parser = scope["Parser"]("mine", "", "")
    race_plan.add_lane_options(parser)
    scope["add_loading"](parser, kv=False)
    scope["add_generation"](parser)
    scope["add_recording"](parser)
    server_options.add_server(parser, one_model=False)
    args = parser.parse_args(
        ["a/b", "--kv", "f16,q8", "--threads", "3", "--record", str(tmp_path / "r.jsonl")]
    )
    plan = race_plan.plan_race(args, scope["load_request"](args), race_plan.race_settings(args))
    assert [(load.kv, load.threads) for load in plan.loads] == [("f16", 3), ("q8", 3)]
    with pytest.raises(argparse.ArgumentTypeError):
        scope["within"](int, 1, 5)("6")
    with journal.Journal("race", args):
        pass
    assert Recording(args.record).header.command == "race"

    parser = scope["Parser"]("mine", "", "")
    fit_plan.add_fit_options(parser)
    report = fit_plan.predict(
        parser.parse_args(["llama-3-8b", "--gpu", "3090", "--years", "5"]), read_outline
    )
    assert fit_json(report)["tariff"]["years"] == 5

    sitting, _ = folded(Recording(str(FIXTURES / "v1/run.jsonl")))
    run_text.print_figures(sitting.state.snapshot().latest_run, False, ())
    assert "tok/s" in capsys.readouterr().err


@pytest.mark.slow
def test_the_product_itself_uses_no_old_name():
    from gputop_llm.old_imports.table import MODULES, NAMES

    root = Path(__file__).parents[2]
    folders = ["api", "cli", "core", "engines", "models", "reports", "runtime", "sensors", "store", "tui"]
    files = [path for folder in (*folders, "benchmarks") for path in (root / folder).rglob("*.py")]
    used = []
    for path in files:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and "old_imports" not in path.parts:
                module = (node.module or "").removeprefix("gputop_llm.")
                for name in (alias.name for alias in node.names):
                    if module in MODULES or f"{module}.{name}" in MODULES or name in NAMES.get(module, ()):
                        used.append(f"{path.name}: {module}.{name}")
    assert len(files) > 100
    assert used == []
