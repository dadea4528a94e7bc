"""The bottom line: the keys that work now. Textual's Footer is slow to start, and clips its last keys."""

from textual.screen import Screen

from gputop_llm.tui.look import ACCENT, MUTED
from gputop_llm.tui.widgets.panel import Drawing, Panel

Keys = list[tuple[str, str]]


def key_line(keys: Keys, width: int, height: int) -> Drawing:
    """Draw the keys that fit, dropping from the end. Help and quit always stay."""
    last = sorted((key for key in keys if key[1] in ("help", "quit")), key=lambda key: key[1])
    shown = [key for key in keys if key not in last]
    while shown and sum(len(key) + len(word) + 3 for key, word in (*shown, *last)) - 2 > width:
        shown.pop()
    return Drawing(
        [[span for key, word in (*shown, *last) for span in ((key, f"bold {ACCENT}"), (f" {word}  ", MUTED))]]
    )


class KeyBar(Panel[Keys]):
    def __init__(self) -> None:
        super().__init__(key_line, "keys")

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, self._follow)
        self._follow(self.screen)

    def _follow(self, screen: Screen[object]) -> None:
        shown = {
            active.binding.description: active.binding
            for active in screen.active_bindings.values()
            if active.binding.show
        }
        self.show([(self.app.get_key_display(binding), word) for word, binding in shown.items()])
