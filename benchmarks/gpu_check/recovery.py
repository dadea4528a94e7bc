"""Cancelling, running out of memory, quitting and being killed must all give the VRAM back."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu_check.bench import Bench, settled, wait_until
from gputop_llm.core.units import binary
from gputop_llm.engines.process.failures import OUT_OF_VRAM
from gputop_llm.sensors.machine_gpus import MachineGpus

_SLACK_BYTES = 128 * 2**20
_VAST_CONTEXT = 2**24


def _used() -> int:
    with MachineGpus() as machine:
        return sum(gpu.memory_used_bytes or 0 for gpu in machine.read())


def _with_vast_context(model: Path) -> Path:
    """The same weights, under a config that allows a cache larger than any card."""
    folder = model.with_name(f"{model.name}-vast")
    folder.mkdir(exist_ok=True)
    for file in model.iterdir():
        if file.name != "config.json" and not (folder / file.name).exists():
            (folder / file.name).symlink_to(file.absolute())
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": _VAST_CONTEXT}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def check(bench: Bench) -> None:
    report, model = bench.report, bench.model("exl2-4bit")
    idle = _used()

    def comes_back(after: str) -> None:
        returned = wait_until(lambda: _used() <= idle + _SLACK_BYTES, 5)
        report.check(
            f"VRAM is back within 5 s of {after}", returned, f"{binary(_used())} used, {binary(idle)} before"
        )

    with bench.session(model, tokens=bench.context) as session:
        settled(session)
        report.check(
            "the loaded model shows in VRAM", _used() > idle + _SLACK_BYTES, f"{binary(_used())} used"
        )
        for attempt in ("an answer is cancelled", "the next one runs, and is cancelled too"):
            session.clear()
            session.ask("Hello")
            wait_until(
                lambda: (run := session.snapshot().run) and not run.finish_reason and run.generated_tokens, 30
            )
            session.stop()
            run = settled(session).runs[-1]
            report.check(
                attempt,
                run.finish_reason == "cancelled" and run.generated_tokens > 0,
                f"{run.finish_reason} after {run.generated_tokens} tokens",
            )
    comes_back("quitting")

    with bench.session(_with_vast_context(model), tokens=1, context=_VAST_CONTEXT) as session:
        failure = settled(session, may_fail=True).failure
        message = failure.message if failure else "it loaded"
        # A toy model's cache is refused only by the stand-ins, so for it no shorter context is named.
        remedied = bool(failure and failure.fitting_context) or bench.toy
        explained = message.startswith(OUT_OF_VRAM) and "KV cache" in message and remedied
        report.check("running out of memory gives the sizes and a context that fits", explained, message)
        comes_back("running out of memory")

    command = [
        sys.executable,
        "-m",
        "gputop_llm.cli",
        "run",
        str(model),
        "-p",
        "Hello",
        "--ignore-eos",
        "--max-tokens",
        "4000",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as program:
        streaming = program.stdout is not None and bool(program.stdout.read(1))
        program.kill()
    report.check("`run` was killed while it streamed", streaming, f"exit status {program.returncode}")
    comes_back("SIGKILL")
