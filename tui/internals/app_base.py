"""What the app needs from Textual's private parts. Each has a slower way round that uses public ones only."""

import codecs
from collections.abc import Callable, Sequence
from functools import partial

from rich.segment import Segment
from textual.app import App
from textual.color import Color
from textual.filter import LineFilter


def has_parts(owner: object, *names: str) -> bool:
    """Whether this version of Textual still has these private attributes."""
    return all(hasattr(owner, name) for name in names)


def tolerate_invalid_input() -> None:
    """Keep a byte that is not UTF-8 from crashing Textual's input thread, which has no option for this."""
    try:
        from textual.drivers import linux_driver
    except ImportError:
        return
    if has_parts(linux_driver, "getincrementaldecoder"):
        vars(linux_driver)["getincrementaldecoder"] = lambda name: partial(
            codecs.getincrementaldecoder(name), "replace"
        )


class _TextFilter(LineFilter):
    def __init__(self, rewrite: Callable[[str], str]) -> None:
        super().__init__()
        self._rewrite = rewrite

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [Segment(self._rewrite(text), style, control) for text, style, control in segments]


class AppBase(App[None]):
    extra_filters: Sequence[LineFilter] = ()
    """Applied to every line, after Textual's own."""

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self.extra_filters]

    def rewrite_output(self, rewrite: Callable[[str], str]) -> None:
        """Pass all that is sent to the terminal through `rewrite`, which must keep every width."""
        if has_parts(self, "_driver") and self._driver:
            write = self._driver.write
            vars(self._driver)["write"] = lambda data: write(rewrite(data))
        else:
            self.extra_filters = [*self.extra_filters, _TextFilter(rewrite)]
            self.refresh()

    def call_as_handler(self, callback: Callable[[], None]) -> None:
        """Run `callback` as a message handler would run, but without the cost of a message."""
        if not has_parts(self, "_context", "_handle_exception"):
            self.call_later(callback)
            return
        try:
            with self._context():
                callback()
        except Exception as error:
            self._handle_exception(error)

    def _fatal_error(self) -> None:
        """Report a crash without Textual's list of local variables, which may hold a key or a prompt."""
        from rich.traceback import Traceback

        self.panic(Traceback(show_locals=False, width=None))
