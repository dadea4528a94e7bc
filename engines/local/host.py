"""What a worker does with a model that it has loaded itself."""

import threading
import time

from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.commands import (
    Command,
    Compare,
    CountPrompt,
    Generate,
    Load,
    Measure,
    Probe,
    Score,
    TakeTurn,
    TimeParts,
)
from gputop_llm.core.errors import BadInput
from gputop_llm.engines.engine import BasicEngine, Engine, model_pid
from gputop_llm.engines.local.loading import load_model
from gputop_llm.engines.local.probe import probe_steps
from gputop_llm.engines.local.prompt_tokens import count_prompt, prompt_tokens
from gputop_llm.engines.local.torch_peak import with_torch_peak
from gputop_llm.engines.local.trials import measure_cell
from gputop_llm.engines.local.watching import watched_cell, watched_run
from gputop_llm.engines.process.protocol import Outlet


class LocalHost:
    def __init__(self, load: Load, outlet: Outlet, cancelled: threading.Event) -> None:
        self._outlet, self._cancelled = outlet, cancelled
        if load.install or load.fallback:
            from gputop_llm.engines.local.first_run import FirstLoad

            self._engine = FirstLoad(load, outlet).run()
        else:
            self._engine = load_model(load, outlet.report, outlet.notify)
        self._pid = model_pid(self._engine)
        loaded = ev.Loaded(time.monotonic(), self._engine.info, self._pid)
        outlet.emit(with_torch_peak(loaded, self._engine))

    def handle(self, command: Command) -> None:
        match command:
            case Generate():
                self._generate(self._engine, command)
            case CountPrompt():
                self._outlet.emit(count_prompt(self._engine, command))
            case Probe():
                for tokens, seconds in probe_steps(self._engine, self._cancelled):
                    self._outlet.emit(ev.ProbeStep(time.monotonic(), tokens, seconds))
                self._outlet.emit(ev.ProbeEnded(time.monotonic()))
            case TimeParts():
                from gputop_llm.engines.local.breakdown import time_parts

                times = time_parts(self._engine, command.context, command.sampling, self._cancelled)
                self._outlet.emit(ev.BreakdownEnded(time.monotonic(), times))
            case Measure():
                events = measure_cell(self._engine, command, self._outlet.report)
                for event in watched_cell(self._engine.info, events):
                    self._announce_new_process(event.t)
                    self._outlet.emit(with_torch_peak(event, self._engine))
            case TakeTurn():
                from gputop_llm.engines.local.turns import take_turn

                for event in take_turn(self._engine, command, self._outlet.report):
                    self._outlet.emit(event)
            case Score() | Compare():
                self._outlet.emit(self._score(self._engine, command))

    def _announce_new_process(self, t: float) -> None:
        """An engine may restart its process for a batch, and the sensors must follow it."""
        if model_pid(self._engine) != self._pid:
            self._pid = model_pid(self._engine)
            self._outlet.emit(ev.Described(t, self._engine.info, self._pid))

    def _score(self, engine: BasicEngine, request: Score | Compare) -> ev.Event:
        from gputop_llm.engines.local.scoring import Unscorable, compare_answer, score_text

        try:
            if not isinstance(engine, Engine):
                raise Unscorable(f"{engine.info.title} gives no logits to score. Use another --engine.")
            if isinstance(request, Score):
                quality = score_text(engine, request, self._outlet.report)
                return ev.Scored(time.monotonic(), quality)
            diffs = compare_answer(engine, request, self._outlet.report)
            return ev.Compared(time.monotonic(), diffs)
        except Unscorable as reason:
            now = time.monotonic()
            return ev.Scored(now, None, str(reason)) if isinstance(request, Score) else ev.Compared(now, ())

    def _generate(self, engine: BasicEngine, request: Generate) -> None:
        started, settings, context = time.monotonic(), request.settings, engine.info.context
        template = None if settings.raw else engine.template
        prompt = prompt_tokens(engine, request)
        if not prompt:
            raise BadInput("The prompt has no tokens. Give it some text.")
        if len(prompt) >= context:
            what, fix = ("conversation", "Start a new one") if request.earlier else ("prompt", "Shorten it")
            raise BadInput(
                f"The {what} is {len(prompt):,} tokens, which leaves no room for an answer in a context of "
                f"{context:,}. {fix}, or raise --context."
            )
        self._outlet.emit(ev.RunStarted(started, len(prompt)))
        if not template and not settings.raw:
            self._outlet.notify("This model has no chat template, so it continues the prompt as plain text.")
        room = context - len(prompt)
        capped = replace(settings, max_tokens=min(settings.max_tokens, room))
        steps = engine.generate(prompt, capped, request.reuse_cache, self._cancelled)
        for step in watched_run(engine.info, steps):
            if isinstance(step, ev.RunEnded) and step.reason == "length" and room < settings.max_tokens:
                self._outlet.notify(
                    f"The answer filled the context of {context:,} tokens. Raise --context for more."
                )
            self._outlet.emit(with_torch_peak(step, engine))
