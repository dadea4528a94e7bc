"""A worker ends with its parent, also where the kernel will not see to it."""

import subprocess

import psutil

from gputop_llm.engines.process.client import python_command
from tests.support import ends_soon

WORKER = """
import os, sys, time
from gputop_llm.engines.process.lifetime import die_with_parent
if os.fork() == 0:
    sys.platform = "darwin"
    die_with_parent()
    print(os.getpid(), flush=True)
time.sleep(60)
"""


def test_on_macos_a_busy_worker_ends_with_its_parent():
    with subprocess.Popen(python_command(f"exec({WORKER!r})"), stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    assert ends_soon(worker)
