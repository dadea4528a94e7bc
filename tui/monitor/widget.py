"""The monitor's three panels, and its keys."""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widget import Widget

from gputop_llm.core.errors import Problem
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.readings import InferenceServer
from gputop_llm.core.text import one_line
from gputop_llm.tui.controller import Controller
from gputop_llm.tui.monitor import view as views
from gputop_llm.tui.monitor.draw_card import card_charts
from gputop_llm.tui.monitor.draw_gpus import gpu_table
from gputop_llm.tui.monitor.draw_processes import process_table
from gputop_llm.tui.monitor.layout import Heights, heights
from gputop_llm.tui.monitor.view import Picture, Row, View
from gputop_llm.tui.widgets.panel import Panel

if TYPE_CHECKING:
    from signal import Signals

_FAR = 10**6
_LONGEST_FILTER = 60
# In a replay, the player has these keys, and the processes are long gone.
_LIVE_ONLY = ("pause", "next_gpu", "jump", "signal", "pick")


class Monitor(Widget, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "leave", "back"),
        Binding("up", "move(-1)", "select", key_display="↑↓", tooltip="Select the row above"),
        Binding("down", "move(1)", show=False, tooltip="Select the row below: the GPUs, then the processes"),
        Binding("left", "next_gpu(-1)", show=False, tooltip="Select the GPU before"),
        Binding("right", "next_gpu(1)", show=False, tooltip="Select the next GPU"),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False, tooltip="A page down; also PageUp, Home and End"),
        Binding("home", "jump(-1)", show=False),
        Binding("end", "jump(1)", show=False),
        Binding("tab", "other_table", show=False, tooltip="From a GPU to its processes, and back"),
        Binding("enter", "enter", show=False, tooltip="Watch a server, or show the row in full"),
        Binding("space", "pause", "pause", tooltip="Hold the picture while sampling goes on"),
        Binding("slash", "filter", "filter", tooltip="Filter by words, or by gpu:2; Esc clears"),
        Binding("ctrl+o", "pick", "model", key_display="^o"),
        Binding("less_than_sign", "sort(-1)", "sort", key_display="<>", tooltip="Sort by the column before"),
        Binding("greater_than_sign", "sort(1)", show=False, tooltip="Sort by the next column"),
        Binding("i", "reverse", show=False, tooltip="Reverse the order"),
        Binding("k", "signal", "signal", tooltip="Send the selected process a signal; it asks first"),
    ]

    class Opened(Message):
        """Asks the screen to show this process in full."""

        def __init__(self, row: Row) -> None:
            super().__init__()
            self.row = row

    class Watched(Message):
        """Asks the screen to watch this server."""

        def __init__(self, server: InferenceServer) -> None:
            super().__init__()
            self.server = server

    def __init__(self, controller: Controller, view: View, redraw: Callable[[], None]) -> None:
        """`redraw` has the screen call `show` again, after a key has changed the view."""
        super().__init__(id="monitor")
        self.view = view
        self._controller, self._redraw = controller, redraw
        self._snapshot = Snapshot()
        self._heights: Heights | None = None
        self._gpus = Panel(gpu_table, "gpus", _news)
        self._charts = Panel(card_charts, "card", _news)
        self._processes = Panel(process_table, "processes", _news)

    def compose(self) -> ComposeResult:
        yield from (self._gpus, self._charts, self._processes)

    @property
    def picture(self) -> Picture:
        return views.picture(self._snapshot, self.view)

    def show(self, snapshot: Snapshot) -> Picture:
        """Show this snapshot, or while paused the one that is held. Return what was shown."""
        if not self.view.paused:
            self._snapshot = snapshot
        shown = self.picture
        self._arrange(shown)
        for panel in (self._gpus, self._charts, self._processes):
            panel.show(shown)
        return shown

    def _arrange(self, shown: Picture) -> None:
        # Before the first layout, it is all but the header and the key bar. That saves a frame that jumps.
        width, height = self.size or (self.app.size.width, self.app.size.height - 2)
        if not width:
            return
        is_boxed = self.screen.has_class("roomy")
        wanted = heights(shown, width - (4 if is_boxed else 2), height, 2 if is_boxed else 1)
        if wanted != self._heights:
            self._heights = wanted
            self._gpus.styles.height, self._charts.styles.height = wanted
            self._charts.display = wanted.charts > 0
            self._processes.display = bool(shown.gpus)

    def on_resize(self) -> None:
        self._arrange(self.picture)

    def change(self, view: View) -> None:
        self.view = view
        self._redraw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "leave":
            return bool(self.screen.check_action("monitor", ()))
        if action == "signal" and self.view.read_only:
            return False
        return self.view.live or action not in _LIVE_ONLY

    def offered_bindings(self) -> list[Binding]:
        bindings = [binding for binding in self.BINDINGS if isinstance(binding, Binding)]
        return [binding for binding in bindings if self.check_action(binding.action.partition("(")[0], ())]

    def on_key(self, event: events.Key) -> None:
        """The filter is typed here and not through bindings, which would let fast keys overtake the slash."""
        view = self.view
        if event.key == "escape" and (view.typing or view.filter):
            view = view._replace(filter="", typing=False)
        elif not view.typing and event.key == "slash":
            view = view._replace(typing=True)
        elif not view.typing:
            return
        elif event.key == "enter":
            view = view._replace(typing=False)
        elif event.key == "backspace":
            view = view._replace(filter=view.filter[:-1])
        elif event.is_printable and event.character:
            view = view._replace(filter=(view.filter + event.character)[:_LONGEST_FILTER])
        else:
            return
        event.stop().prevent_default()
        self.change(view)

    def on_paste(self, event: events.Paste) -> None:
        if self.view.typing:
            self.change(
                self.view._replace(filter=(self.view.filter + one_line(event.text))[:_LONGEST_FILTER])
            )

    async def action_leave(self) -> None:
        await self.run_action("screen.monitor")

    async def action_pick(self) -> None:
        await self.run_action("screen.pick")

    def action_filter(self) -> None:
        self.change(self.view._replace(typing=True))

    def action_move(self, steps: int) -> None:
        self.change(views.moved(self.picture, steps))

    def action_page(self, direction: int) -> None:
        self.action_move(direction * max(1, self._processes.size.height - 1))

    def action_jump(self, direction: int) -> None:
        self.action_move(direction * _FAR)

    def action_next_gpu(self, step: int) -> None:
        self.change(views.next_gpu(self.picture, step))

    def action_other_table(self) -> None:
        self.change(views.other_table(self.picture))

    def action_pause(self) -> None:
        self.change(self.view._replace(paused=not self.view.paused))

    def action_sort(self, step: int) -> None:
        self.change(views.next_sort(self.view, step))

    def action_reverse(self) -> None:
        self.change(self.view._replace(reverse=not self.view.reverse))

    async def action_enter(self) -> None:
        row = views.entered_row(self.picture)
        if row is None:
            await self.run_action("screen.devices")
        elif row.process.server and self.view.live:
            self.post_message(self.Watched(row.process.server))
        else:
            self.post_message(self.Opened(row))

    def action_signal(self) -> None:
        from gputop_llm.tui.monitor.signal_dialog import SignalDialog

        shown = self.picture
        if shown.cursor is None:
            self.notify("Select a process first, with Tab or Down.")
            return
        row = shown.rows[shown.cursor]

        def send(number: "Signals | None") -> None:
            if number is None:
                return
            try:
                self._controller.signal_process(row.process, number)
            except Problem as problem:
                self.notify(one_line(str(problem)), severity="error", markup=False)
            else:
                self.notify(f"Sent {number.name} to process {row.process.pid}.")

        self.app.push_screen(SignalDialog(row), send)


def _news(shown: Picture) -> object:
    """A model's tokens change the snapshot many times between two samples, and nothing on these panels."""
    snapshot = shown.snapshot
    return snapshot.sample and snapshot.sample.t, snapshot.status, shown.view
