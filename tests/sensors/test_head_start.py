"""One report, whose counters start before its imports."""

import json
import os
import subprocess
import sys
import time

import pytest

from gputop_llm.sensors import head_start

SPY = """
import sys
from gputop_llm.cli.main import main
from gputop_llm.sensors.nvidia import gpm
gpm._PRIMING_TIMEOUT_S = 60
def count(frame, event, argument):
    if event == "call" and frame.f_code.co_name == "_sample":
        print("reading", file=sys.stderr)
sys.setprofile(count)
main(["gpus", *sys.argv[1:]])
print(*sys.modules, file=sys.stderr)
"""
HEAVY = {"textual", "rich", "asyncio", "inspect", "importlib.metadata", "difflib", "json", "statistics"}
OURS_UNNEEDED = {"core.events", "requests.common", "old_imports.table", "runtime", "engines", "models"}


def report(gpus, *flags):
    env = os.environ | {"STANDIN_GPUS": gpus, "STANDIN_OTHER_PID": str(os.getpid())}
    done = subprocess.run([sys.executable, "-c", SPY, *flags], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr.split()


def test_one_reading_has_every_rate():
    printed, words = report("a100,h100", "--json")
    result = json.loads(printed)
    assert words.count("reading") == 1
    assert result["gpus"][0]["pcie_tx_bytes_s"] > 0
    assert result["gpus"][0]["nvlink_rx_bytes_s"] > 0
    assert result["gpus"][1]["sm_pct"] > 0
    assert result["host"]["cpu_pct"] is not None


def test_a_report_imports_nothing_heavy():
    printed, modules = report("a100")
    assert "A100" in printed
    assert not (HEAVY | {f"gputop_llm.{name}" for name in OURS_UNNEEDED}) & set(modules)


def test_our_own_imports_do_not_count_as_the_machines_load(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    monkeypatch.setattr(time, "monotonic", lambda: 10.1)
    monkeypatch.setattr(time, "process_time", lambda: 0.18)
    start = head_start._Start(t=10.0, own_cpu_s=0.1)
    assert start.without_our_share(70.0) == pytest.approx(50)
    assert start.without_our_share(15.0) == 0
