"""A text box that keeps keys in the order they were typed."""

from rich.cells import cell_len
from textual import events
from textual.geometry import Region
from textual.widgets import Input


class OrderedInput(Input):
    """Input inserts a character at once, but runs a binding only after the key has bubbled up to the app.

    When a slow link delivers keys in a burst, a backspace would then erase the wrong character.
    """

    def __init__(self, placeholder: str, id: str | None = None) -> None:
        super().__init__(placeholder=placeholder, id=id, compact=True, select_on_focus=False)
        self.cursor_blink = False  # It would be traffic over SSH for nothing.

    def on_resize(self) -> None:
        """Input follows the cursor only once it has a size, so a long first value would hide its end."""
        if self.has_focus:
            cursor = Region(cell_len(self.value[: self.cursor_position]), 0, 1, 1)
            self.scroll_to_region(cursor, force=True, animate=False)

    async def on_key(self, event: events.Key) -> None:
        active = None if event.is_printable else self.screen.active_bindings.get(event.key)
        if active and active.node is self:
            event.stop()
            event.prevent_default()
            await self.run_action(active.binding.action)
