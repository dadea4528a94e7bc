"""A full-screen, scrolling view of one or more drawings."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import Screen
from textual.widgets import Footer

from gputop_llm.core.state import Snapshot
from gputop_llm.tui.panel import Draw, Drawing, Panel


class Detail(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "dismiss", "back", key_display="esc")]

    def __init__(self, snapshot: Snapshot, *drawings: Draw) -> None:
        super().__init__()
        self._snapshot, self._drawings = snapshot, drawings

    def compose(self) -> ComposeResult:
        with VerticalScroll():
            for position, draw in enumerate(self._drawings):
                yield Panel(self._sized(draw), f"part-{position}")
        yield Footer(compact=True, show_command_palette=False)

    def _sized(self, draw: Draw) -> Draw:
        """These panels are as tall as their drawings, so a drawing gets its share of the screen instead."""

        def sized(snapshot: Snapshot, width: int, _: int) -> Drawing:
            room = self.app.size.height - 3
            return draw(snapshot, width, room if len(self._drawings) == 1 else max(15, room // 2))

        return sized

    def on_mount(self) -> None:
        self.show(self._snapshot)

    def show(self, snapshot: Snapshot) -> None:
        for panel in self.query(Panel):
            panel.show(snapshot)
