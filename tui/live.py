"""The base of the screens that follow a changing state."""

from typing import ClassVar

from textual.screen import Screen


class LiveScreen(Screen[None]):
    AUTO_FOCUS: ClassVar[str | None] = "VerticalScroll"

    def tick(self) -> None:
        """Take the latest snapshot and show it. The app calls this on the screen in front."""
        raise NotImplementedError

    def on_mount(self) -> None:
        self.tick()

    def on_resize(self) -> None:
        width, height = self.app.size
        roomy = width >= 110 and height >= 38
        self.set_class(roomy, "roomy")
        self.set_class(roomy and width >= 150 and height >= 46, "wide")
        self.set_class(height < 22 or width < 60, "tiny")
