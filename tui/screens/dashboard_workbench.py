"""The main screen's keys for working on a prompt: send, change, rerun, compare and copy."""

from gputop_llm.core.errors import Problem
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.tui.controller import Controller
from gputop_llm.tui.screens.live import LiveScreen, Stirred
from gputop_llm.tui.widgets.prompt_box import PromptBox

_COPIED_WIDTH = 100


class WorkbenchScreen(LiveScreen):
    def __init__(self, controller: Controller, first_prompt: str | None) -> None:
        super().__init__()
        self._controller = controller
        self._prompt = PromptBox(first_prompt, stored_history=lambda: controller.history())
        self._recent: list[str] = []
        self._rerun_number: int | None = None
        """The number that the rerun under way will have."""

    def _follow(self, snapshot: Snapshot) -> None:
        if snapshot.model and snapshot.requested and self._recent[:1] != [snapshot.requested]:
            self._recent.insert(0, snapshot.requested)
        self._restore_unsent()
        if self._prompt.value and (size := self._controller.count(self._prompt.value)):
            self._prompt.show_size(size)
        if self._rerun_number is None:
            return
        last = snapshot.runs[-1] if snapshot.runs else None
        if snapshot.status == "empty" or (snapshot.failure and snapshot.status == "ready"):
            self._rerun_number = None
        elif last and last.number >= self._rerun_number:
            self._rerun_number = None
            if last.finish_reason in ("length", "stop"):
                self._show_rerun()

    def _restore_unsent(self) -> None:
        if unsent := self._controller.take_unsent():
            self._prompt.value = "\n".join(filter(None, [*unsent, self._prompt.value]))
            self.tell("The prompt that waited was not sent. It is back in the box.")

    def _show_rerun(self) -> None:
        if self._prompt.value or self.has_class("monitor"):  # A new screen would swallow the typing.
            self.tell("Ctrl+D shows the two runs side by side.")
        else:
            self.action_side_by_side()

    def on_prompt_box_changed(self) -> None:
        self.app.post_message(Stirred())

    def on_prompt_box_sent(self, event: PromptBox.Sent) -> None:
        is_busy = self._controller.snapshot().status != "ready"
        try:
            self._controller.send(event.prompt)
        except Problem as problem:
            self._prompt.value = event.prompt + self._prompt.value
            self.tell(str(problem), "error")
            return
        self._rerun_number = None
        if is_busy:
            self.notify("It will be sent as soon as the model is free.", timeout=3)

    def action_rerun(self) -> None:
        last = self._controller.snapshot().latest_run
        self._rerun_number = last.number + 1 if last else None
        self._controller.rerun()

    def action_clear(self) -> None:
        self._rerun_number = None
        self._controller.clear()

    def action_side_by_side(self) -> None:
        from gputop_llm.tui.screens.side_by_side import SideBySide

        if pair := self._controller.side_by_side():
            self.app.push_screen(SideBySide(self._controller, pair))
        else:
            self.tell("There are no two runs to compare yet. Ctrl+R runs the last prompt again.")

    def action_settings(self) -> None:
        from gputop_llm.tui.screens.settings_dialog import SettingsDialog

        self.app.push_screen(SettingsDialog(self._controller))

    def action_copy(self) -> None:
        from gputop_llm.reports.run_text import run_text
        from gputop_llm.tui.screens.copy_dialog import CopyDialog

        run = self._controller.snapshot().latest_run
        if run is None:
            self.tell("There is no answer to copy yet.")
            return
        texts = {"answer": run.answer, "figures": run_text(run, False, (), _COPIED_WIDTH).lstrip("\n")}
        self.app.push_screen(CopyDialog(texts, self._controller.save_text))

    def action_pick(self, chosen: str | None = None) -> None:
        from gputop_llm.tui.screens.picker import Picker

        controller = self._controller

        def load(model: str | None) -> None:
            if model:
                controller.load(model)

        check = controller.check_model if controller.snapshot().model else None  # Else nothing is at stake.
        cached, servers = controller.cached_models(), controller.local_servers()
        picker = Picker(self._recent, cached, servers, check, controller.ready_made, chosen)
        self.app.push_screen(picker, load)
