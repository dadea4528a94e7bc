"""A text box that keeps keys in the order they were typed."""

from textual import events
from textual.widgets import Input


class OrderedInput(Input):
    """Input inserts a character at once, but runs a binding only after the key has bubbled up to the app.

    When a slow link delivers keys in a burst, a backspace would then erase the wrong character.
    """

    def __init__(self, placeholder: str, id: str | None = None) -> None:
        super().__init__(placeholder=placeholder, id=id, compact=True, select_on_focus=False)
        self.cursor_blink = False  # It would be traffic over SSH for nothing.

    async def on_key(self, event: events.Key) -> None:
        active = None if event.is_printable else self.screen.active_bindings.get(event.key)
        if active and active.node is self:
            event.stop()
            event.prevent_default()
            await self.run_action(active.binding.action)
