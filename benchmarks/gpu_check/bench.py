"""What the steps share: the models, a driven session, and a way to use torch without keeping the GPU."""

import importlib
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu_check.report import Report
from gputop_llm.cli.session import Session
from gputop_llm.core.commands import Load, Sampling, Settings
from gputop_llm.core.events import Event
from gputop_llm.core.state import Snapshot

FORMATS = {"fp16": ("f16", 16), "exl2-8bit": ("exl2", 8), "exl2-4bit": ("exl2", 4)}
PATIENCE_S = 420


def _call(function: str, *arguments: object) -> object:
    return getattr(importlib.import_module("benchmarks.gpu_check.with_torch"), function)(*arguments)


def isolated(function: str, *arguments: object) -> Any:
    """Calls a function of with_torch in its own process: a CUDA context here would be a neighbour."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, function, *arguments).result()


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def settled(session: Session, may_fail: bool = False) -> Snapshot:
    if not wait_until(lambda: session.snapshot().status in ("ready", "empty"), PATIENCE_S):
        raise TimeoutError(f"the worker is still {session.snapshot().status}: {session.snapshot().progress}")
    snapshot = session.snapshot()
    if snapshot.failure and not may_fail:
        raise RuntimeError(snapshot.failure.message)
    return snapshot


class Bench(NamedTuple):
    report: Report
    work: Path
    tokenizer: Path
    toy: bool

    @property
    def context(self) -> int:
        return 1024 if self.toy else 4096

    def model(self, name: str) -> Path:
        """One of FORMATS, written on first use."""
        folder = self.work / f"{'toy' if self.toy else '7b'}-{name}"
        if not (folder / "config.json").exists():
            isolated("write", folder, "TOY" if self.toy else "LLAMA_7B", self.tokenizer, *FORMATS[name])
        return folder

    @contextmanager
    def session(
        self, model: Path, tokens: int, context: int | None = None, events: list[Event] | None = None
    ) -> Iterator[Session]:
        load = Load(str(model), "exllamav2", context or self.context)
        settings = Settings(tokens, Sampling(temperature=0), ignore_eos=True, raw=True)
        with Session(load, settings, 0.25, None if events is None else events.append) as session:
            session.load(str(model))
            yield session
