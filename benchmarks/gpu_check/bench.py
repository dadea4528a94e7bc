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
from gputop_llm.core.commands import Load, Sampling, Settings
from gputop_llm.core.events import Event
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.runtime.chat import ChatSession

FORMATS = {"fp16": ("f16", 16), "exl2-8bit": ("exl2", 8), "exl2-4bit": ("exl2", 4)}
PATIENCE_S = 420
CONTEXT = 4096
PROMPT = "The history of the printing press begins"


def _call(function: str, *arguments: object) -> object:
    module, _, name = function.rpartition(".")
    return getattr(importlib.import_module(f"benchmarks.gpu_check.{module}"), name)(*arguments)


@contextmanager
def torch_process() -> Iterator[Callable[..., Any]]:
    """Gives a way to call "module.function" in another process: a CUDA context here would be a neighbour."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(_call, function, *arguments).result()


def isolated(function: str, *arguments: object) -> Any:
    with torch_process() as call:
        return call(function, *arguments)


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def settled(session: ChatSession, may_fail: bool = False) -> Snapshot:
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
    formats: tuple[str, ...] = tuple(FORMATS)

    @property
    def context(self) -> int:
        return 1024 if self.toy else CONTEXT

    def models(self, *names: str) -> list[Path]:
        """Some of FORMATS, written on first use."""
        folders = {name: self.work / f"{'toy' if self.toy else '7b-gqa'}-{name}" for name in names}
        missing = {
            folder: FORMATS[name] for name, folder in folders.items() if not (folder / "config.json").exists()
        }
        if missing:
            isolated("with_torch.write", missing, "TOY" if self.toy else "LLAMA_7B", self.tokenizer)
        return list(folders.values())

    def model(self, name: str) -> Path:
        return self.models(name)[0]

    @contextmanager
    def session(
        self, model: Path, tokens: int, context: int | None = None, events: list[Event] | None = None
    ) -> Iterator[ChatSession]:
        load = Load(str(model), "exllamav2", context or self.context)
        settings = Settings(tokens, Sampling(temperature=0), ignore_eos=True, raw=True)
        with ChatSession(load, settings, 0.25, None if events is None else events.append) as session:
            session.load(str(model))
            yield session
