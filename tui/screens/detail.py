"""A full-screen, scrolling view of one or more drawings."""

from collections.abc import Callable
from typing import ClassVar, Generic

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll

from gputop_llm.tui.screens.live import LiveScreen
from gputop_llm.tui.widgets.panel import Draw, Drawing, Panel, Shown


class Detail(LiveScreen, Generic[Shown]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "dismiss", "back", key_display="esc")]

    def __init__(
        self,
        source: Callable[[], Shown],
        *drawings: Draw[Shown],
        depends: Callable[[Shown], object] | None = None,
    ) -> None:
        super().__init__()
        self._source = source
        self._panels: list[Panel[Shown]] = [
            Panel(self._sized(draw), f"part-{n}", depends) for n, draw in enumerate(drawings)
        ]

    def compose(self) -> ComposeResult:
        yield VerticalScroll(*self._panels)
        yield from self.bottom_rows()

    def _sized(self, draw: Draw[Shown]) -> Draw[Shown]:
        """Give a drawing its share of the screen as its height, since its panel has no height of its own."""

        def sized(shown: Shown, width: int, _: int) -> Drawing:
            room = self.app.size.height - 3
            return draw(shown, width, room if len(self._panels) == 1 else max(15, room // 2))

        return sized

    def tick(self) -> None:
        shown = self._source()
        for panel in self._panels:
            panel.show(shown)
