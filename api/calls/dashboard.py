"""What the dashboard can do: chat, change settings or the model, predict, and start a race or a bench."""

import threading
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gputop_llm.core.commands import SUGGESTED, Load, Settings
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.folds.unloading import freed_by_unloading
from gputop_llm.core.model import ENGINE_TITLES
from gputop_llm.core.prompt_count import PromptCount
from gputop_llm.core.readings import GpuProcess
from gputop_llm.requests.access import fleet_sources
from gputop_llm.requests.base import with_settings
from gputop_llm.requests.common import optional_name
from gputop_llm.requests.run import DashboardRequest
from gputop_llm.requests.values import BadValue, model_name
from gputop_llm.runtime.base import Runtime
from gputop_llm.runtime.workbench import Workbench
from gputop_llm.store.recorder import Recorder

if TYPE_CHECKING:
    from gputop_llm.core.fit.cards import Card
    from gputop_llm.core.ram_layout import RamLayout
    from gputop_llm.models.outline import Outline
    from gputop_llm.reports.words.fit import FitReport
    from gputop_llm.requests.bench import Sweep
    from gputop_llm.requests.race import Lanes
    from gputop_llm.runtime.bench import BenchSession
    from gputop_llm.runtime.race import RaceSession
    from gputop_llm.store.prompt_files import Expanded

_INTERVAL_S, _SLOW_LINK_INTERVAL_S = 0.5, 2
_KEPT_OUTLINES = 8


def default_model(engine: str | None) -> str:
    from gputop_llm.engines.setup.provision import suggested_model

    return suggested_model(engine)


class DashboardSession(Workbench):
    """A race or a bench unloads the model: it needs the memory, and nothing may compete with it."""

    def __init__(self, request: DashboardRequest, recorder: Recorder, low_bandwidth: bool = False) -> None:
        self._request, self._shared_load = request, request.load()
        self._has_default_model = request.default_model and request.model is None
        self.first_model = default_model(request.engine) if self._has_default_model else request.model
        ca_file, auth_file = optional_name(request.ca_file), optional_name(request.auth_file)
        self._fleet = fleet_sources(request.dcgm, request.prometheus, ca_file, auth_file)
        self.has_fleet = self._fleet is not None
        self._accepted: dict[str, Load] = {}
        self._outlines: dict[str, Outline] = {}
        self._own_cards: dict[str, Card] = {}
        self._own_cards_t = 0.0
        self._job: Runtime[Any] | None = None
        self._keeps_history, self._has_typed = not request.no_text, False
        self._expanded: tuple[str, Expanded] | None = None
        interval = request.interval or (_SLOW_LINK_INTERVAL_S if low_bandwidth else _INTERVAL_S)
        super().__init__(self._shared_load, request.settings(), interval, None, recorder, request.api_key())

    def open(self) -> None:
        super().open()
        if self._fleet:
            threading.Thread(target=self._poll_fleet, name="fleet", daemon=True).start()

    def close(self) -> None:
        if self._job:
            self._job.close()
        super().close()

    def wait(self) -> None:
        if self._job:
            self._job.wait()
        super().wait()

    def ready_made(self, model: str) -> dict[str, str]:
        """The quantizations that the hub lists for a model, each with a few words. It waits for the hub."""
        from gputop_llm.models.ready_made import ready_made

        return {offer.model: f"{offer.format}, {offer.downloads:,} downloads" for offer in ready_made(model)}

    def cached_models(self) -> list[str]:
        from gputop_llm.models.hub import cached_models

        return cached_models()

    def local_servers(self) -> dict[str, str]:
        from gputop_llm.sensors.server_processes import find_servers

        snapshot = self.snapshot()
        # With --engine llama-server our model has a server too, which would end as soon as it was picked.
        own_pid = snapshot.worker_pid if snapshot.model and not snapshot.model.server else None
        return {
            server.address: f"{ENGINE_TITLES[server.kind]} of {server.user}, running"
            + ("" if server.port_seen else "; the port is a guess")
            for server in find_servers()
            if server.pid != own_pid
        }

    def signal_process(self, process: GpuProcess, number: int) -> None:
        """Signal a process of the last sample, or raise Problem."""
        from gputop_llm.sensors.signals import send_signal

        if self._request.read_only:
            raise Problem("No signal was sent: the dashboard was started with --read-only.")
        send_signal(process, number)

    def save(self) -> str:
        from gputop_llm.store.exports import save_here

        return save_here("gputop", {}, self._recorder)

    def history(self) -> list[str]:
        """The prompts typed in this and earlier runs, oldest first; none with `no_text`."""
        from gputop_llm.store.prompt_history import read_history

        try:
            return read_history() if self._keeps_history else []
        except Problem as problem:
            self._keeps_history = False
            self.notify(str(problem))
            return []

    def send(self, typed: str) -> None:
        """Ask, with each `@path` replaced by its file, and add to the history. Raises BadInput."""
        from gputop_llm.store.prompt_files import expand_files
        from gputop_llm.store.prompt_history import add_to_history

        self._expanded = None
        self.ask(expand_files(typed).text, typed)
        self._has_typed = True
        try:
            if self._keeps_history:
                add_to_history(typed)
        except Problem as problem:
            self._keeps_history = False
            self.notify(str(problem))

    def count(self, typed: str) -> PromptCount | None:
        """What `send` would send. None while the worker counts: ask again after the next change."""
        from gputop_llm.store.prompt_files import expand_files

        if self._expanded is None or self._expanded[0] != typed:
            try:
                self._expanded = typed, expand_files(typed)
            except BadInput as problem:
                return PromptCount(problem=str(problem))
        text, files, not_files = self._expanded[1]
        count = self.count_tokens(text)
        return count and count._replace(files=files, not_files=not_files)

    def settings(self) -> dict[str, str]:
        """The settings that `adjust` takes, as they are now."""
        from gputop_llm.requests.adjusting import as_texts

        return as_texts(self._request, self._load)

    def adjust(self, **changes: object) -> bool:
        """Change settings, named as `run`'s keywords. Returns whether the model reloads; raises BadInput."""
        from gputop_llm.requests.adjusting import LOADING, adjusted, needs_reload
        from gputop_llm.store.prompt_files import expand_files

        if isinstance(changes.get("system"), str):
            changes["system"] = expand_files(str(changes["system"])).text
        request = adjusted(self._request, changes)
        settings, shared = request.settings(), request.load()
        touched = {name: getattr(shared, name) for name in LOADING if name in changes or name != "context"}
        with self._lock:
            snapshot, load = self.snapshot(), replace(self._load, **touched)
            if snapshot.model:
                reloads = needs_reload(self._load, load, snapshot.model)
            else:
                reloads = snapshot.status == "loading" and load != self._load
            undo = partial(self._adopt, self._request, self._settings, self._shared_load, self._load)
            self._adopt(request, settings, shared, load)
            if reloads:
                self._reload(snapshot.requested or "", undo)
        return reloads

    def _adopt(self, request: DashboardRequest, settings: Settings, shared: Load, load: Load) -> None:
        self._request, self._settings, self._shared_load, self._load = request, settings, shared, load
        # A size that the user accepted for another model was accepted under other settings.
        requested = self.snapshot().requested
        self._accepted = {requested: load} if requested in self._accepted and requested else {}

    def check_model(self, model: str) -> None:
        """Raise Problem if the model could not load. It waits, and the loaded model is left alone."""
        try:
            model_name(model)
        except BadValue as problem:
            raise BadInput(str(problem)) from None
        load = self._accepted.get(model) or self._checked_load(model)
        ram, vram = freed_by_unloading(self.snapshot())
        self._check(replace(load, model=model, freed_ram=ram, freed_vram=vram))

    def save_text(self, kind: str, text: str) -> str:
        """Write a new private file in the working folder. Returns what to tell, or raises Problem."""
        from gputop_llm.store.copied_text import save_text

        return f"Saved {save_text(kind, text)}"

    def load(self, model: str) -> None:
        try:
            model_name(model)
        except (BadInput, BadValue) as problem:
            self.notify(str(problem))
            return
        if self._job:
            # The model must wait for the job's memory, as the job waited for its.
            self.last_worker, self._job = self._job.last_worker, None
        self._load = self._accepted.get(model) or self._checked_load(model)
        super().load(model)

    def load_unchecked(self, context: int | None, layout: "RamLayout | None" = None) -> None:
        """Load the model that was just refused for its size, and send a first prompt that waited for it."""
        snapshot = self.snapshot()
        if snapshot.requested:
            accepted = replace(self._load, context=context or self._load.context, check_room=False)
            if layout:
                accepted = replace(
                    accepted,
                    gpu_layers=layout.gpu_layers,
                    cpu_moe=layout.cpu_moe,
                    gpu_split=layout.split or None,
                )
            self._accepted[snapshot.requested] = accepted
            self.load(snapshot.requested)
            # A typed one has gone back to the prompt box.
            if self._last_prompt and not snapshot.turns and not self._has_typed:
                self.ask(self._last_prompt)

    def start_race(self, lanes: "Lanes") -> "RaceSession":
        from gputop_llm.requests.race import DEFAULT_PROMPT, plan_race, race_settings
        from gputop_llm.runtime.race import RaceSession

        plan = plan_race(lanes, self._shared_load, race_settings(self._request))
        self.unload()
        self._job = race = RaceSession(plan, self.last_worker, None, self._recorder, self._api_key)
        race.race(self._last_prompt or DEFAULT_PROMPT)
        return race

    def start_bench(self, sweep: "Sweep") -> "BenchSession":
        from gputop_llm.requests.bench import plan_bench
        from gputop_llm.runtime.bench import BenchSession

        plan = plan_bench(sweep, self._request.load(sweep.model))
        self.unload()
        self._job = bench = BenchSession(plan, self.last_worker, None, self._recorder, self._api_key)
        bench.start()
        return bench

    def predict(self, fields: dict[str, str]) -> "FitReport":
        """Answer the fit screen's form, whose fields are `fit`'s keywords. It may wait for the hub."""
        from gputop_llm.calls.fit import predict
        from gputop_llm.requests.fit import FitQuestion
        from gputop_llm.sensors.own_devices import own_cards

        typed = {name: text.strip(", ") for name, text in fields.items() if text and name != "model"}
        question = with_settings(FitQuestion, fields["model"], **typed)
        # What is free changes, but not with every key that is typed.
        if not self._own_cards or time.monotonic() > self._own_cards_t + 5:
            self._own_cards, self._own_cards_t = own_cards(), time.monotonic()
        return predict(question, self._outline, self._own_cards)

    def _checked_load(self, model: str) -> Load:
        server = replace(self._shared_load.server, watch="continuously")
        if self.first_model not in (None, model):
            # These flags describe the server that was named with them, and would mislead about any other.
            server = replace(server, model=None, shape=None, pid=None)
        can_fall_back = self._has_default_model and model == self.first_model and model != SUGGESTED
        return replace(
            self._shared_load, server=server, check_room=True, fallback=SUGGESTED if can_fall_back else None
        )

    def _outline(self, name: str) -> "Outline":
        from gputop_llm.models.outline import Outline, read_outline

        snapshot = self.snapshot()
        model = snapshot.model
        if name == snapshot.requested and model and model.server and model.shape:
            return Outline(model.name, model.format, model.shape)
        if name not in self._outlines:
            self._outlines[name] = read_outline(name)
            if len(self._outlines) > _KEPT_OUTLINES:
                del self._outlines[next(iter(self._outlines))]
        return self._outlines[name]

    def _poll_fleet(self) -> None:
        from gputop_llm.sensors.fleets.polling import poll_fleet

        assert self._fleet
        try:
            poll_fleet(self._fleet, self.publish, self._stopping)
        except Exception as error:
            self.report_crash(error)
