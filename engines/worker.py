"""The worker process: one model, commands on stdin, events on a pipe. Its stdout and stderr are a log."""

import os
import queue
import sys
import threading
import time
import traceback
from typing import BinaryIO

from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Cancel, Command, Compare, Generate, Load, Measure, Probe, Score
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.engines import lifetime
from gputop_llm.engines.engine import Engine
from gputop_llm.engines.failures import explain_exception
from gputop_llm.engines.loading import load_model
from gputop_llm.engines.probe import probe_steps
from gputop_llm.engines.protocol import decode_command, encode
from gputop_llm.engines.trials import measure_cell
from gputop_llm.models.chat import plain_text

_PROGRESS_GAP_S = 0.05


class Worker:
    def __init__(self, commands: BinaryIO, events: BinaryIO) -> None:
        self._commands, self._events = commands, events
        self._inbox: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._cancelled = threading.Event()
        self._writing = threading.Lock()
        self._last_progress = ev.Progress(0, "")
        self._engine: Engine | None = None

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            command = self._inbox.get()
            try:
                self._handle(command)
            except BadInput as error:
                self.emit(ev.Failed(time.monotonic(), str(error), True, not self._engine, error.quote))
                if not self._engine:
                    return
            except Exception as error:
                # After an unknown failure the engine's state is unknown too, and only an exit frees VRAM.
                if error.__cause__ or not isinstance(error, Problem):
                    traceback.print_exc()
                self.emit(ev.Failed(time.monotonic(), explain_exception(error), fatal=True))
                return

    def emit(self, event: ev.Event) -> None:
        with self._writing:
            self._events.write(encode(event))
            self._events.flush()

    def _report(
        self, stage: str, done: float | None = None, total: float | None = None, in_bytes: bool = False
    ) -> None:
        event, last = ev.Progress(time.monotonic(), stage, done, total, in_bytes), self._last_progress
        if stage != last.stage or event.t - last.t >= _PROGRESS_GAP_S:
            self._last_progress = event
            self.emit(event)

    def _notify(self, text: str) -> None:
        self.emit(ev.Notice(time.monotonic(), text))

    def _listen(self) -> None:
        try:
            for line in self._commands:
                command = decode_command(line)
                if isinstance(command, Cancel):
                    self._cancelled.set()
                else:
                    # Cleared here, in the order sent, so that a quick Cancel is not lost.
                    self._cancelled.clear()
                    self._inbox.put(command)
        finally:
            lifetime.end_from_thread(clean_up=self._engine is None)

    def _handle(self, command: Command) -> None:
        match command:
            case Load():
                self._engine = load_model(command, self._report, self._notify)
                lifetime.die_with_parent()
                self.emit(ev.Loaded(time.monotonic(), self._engine.info, os.getpid()))
            case Generate() if self._engine:
                self._generate(self._engine, command)
            case Probe() if self._engine:
                for tokens, seconds in probe_steps(self._engine, self._cancelled):
                    self.emit(ev.ProbeStep(time.monotonic(), tokens, seconds))
                self.emit(ev.ProbeEnded(time.monotonic()))
            case Measure() if self._engine:
                for event in measure_cell(self._engine, command, self._report):
                    self.emit(event)
            case Score() | Compare() if self._engine:
                self.emit(self._score(self._engine, command))

    def _score(self, engine: Engine, request: Score | Compare) -> ev.Event:
        from gputop_llm.engines.scoring import Unscorable, compare_answer, score_text

        try:
            if isinstance(request, Score):
                quality = score_text(engine, request, self._report)
                return ev.Scored(time.monotonic(), quality)
            diffs = compare_answer(engine, request, self._report)
            return ev.Compared(time.monotonic(), diffs)
        except Unscorable as reason:
            now = time.monotonic()
            return ev.Scored(now, None, str(reason)) if isinstance(request, Score) else ev.Compared(now, ())

    def _generate(self, engine: Engine, request: Generate) -> None:
        started, settings, context = time.monotonic(), request.settings, engine.info.context
        template = None if settings.raw else engine.template
        # A template writes its own BOS.
        prompt = engine.encode(template.render(request) if template else plain_text(request), not template)
        if not prompt:
            raise BadInput("The prompt has no tokens. Give it some text.")
        if len(prompt) >= context:
            what, fix = ("conversation", "Start a new one") if request.earlier else ("prompt", "Shorten it")
            raise BadInput(
                f"The {what} is {len(prompt):,} tokens, which leaves no room for an answer in a context of "
                f"{context:,}. {fix}, or raise --context."
            )
        self.emit(ev.RunStarted(started, len(prompt)))
        if not template and not settings.raw:
            self._notify("This model has no chat template, so it continues the prompt as plain text.")
        room = context - len(prompt)
        capped = replace(settings, max_tokens=min(settings.max_tokens, room))
        for step in engine.generate(prompt, capped, request.reuse_cache, self._cancelled):
            if isinstance(step, ev.RunEnded) and step.reason == "length" and room < settings.max_tokens:
                self._notify(
                    f"The answer filled the context of {context:,} tokens. Raise --context for more."
                )
            self.emit(step)


def main(events_fd: int) -> None:
    os.set_inheritable(events_fd, False)
    # Nothing that this process starts may read the commands.
    commands = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    lifetime.unwind_on_sigterm()
    try:
        Worker(commands, os.fdopen(events_fd, "wb")).serve()
    finally:
        lifetime.end(1)
