"""Word wrap for text that only grows: each piece costs the same, however much came before."""

import re

from rich.cells import cell_len, chop_cells

from gputop_llm.core.text import printable

_WORD = re.compile(r"[^ ]+ *| +")


class Wrapper:
    def __init__(self, width: int) -> None:
        self._width = max(2, width)
        self.lines = [""]
        # Plain text of short words, which is nearly all of it, is wrapped by one expression.
        self._long_word = re.compile(f"[^ ]{{{self._width + 1}}}")
        self._row = re.compile(f"(?=.).{{0,{self._width}}}(?: +|$)")

    def feed(self, text: str) -> None:
        # Only the last line can still change: its last word may be unfinished.
        for paragraph in (self.lines.pop() + printable(text)).split("\n"):
            paragraph = paragraph.expandtabs(4)
            if paragraph.isascii() and not self._long_word.search(paragraph):
                self.lines += self._row.findall(paragraph) or [""]
            else:
                self._feed_by_cells(paragraph)

    def _feed_by_cells(self, paragraph: str) -> None:
        line = ""
        for word in _WORD.findall(paragraph):
            if line and cell_len(line + word.rstrip(" ")) > self._width:
                self.lines.append(line)
                line = ""
            line += word
            bare = line.rstrip(" ")
            if cell_len(bare) > self._width:
                *full, rest = chop_cells(bare, self._width)
                self.lines += full
                line = rest + line[len(bare) :]
        self.lines.append(line)
