"""Word wrap for text that only grows: each piece costs the same, however much came before."""

import re

from rich.cells import cell_len, chop_cells

from gputop_llm.core.text import printable

_WORD = re.compile(r"[^ ]+ *| +")


class Wrapper:
    def __init__(self, width: int) -> None:
        self._width = max(2, width)
        self.lines = [""]

    def feed(self, text: str) -> None:
        # Only the last line can still change: its last word may be unfinished.
        for paragraph in (self.lines.pop() + printable(text)).split("\n"):
            line = ""
            for word in _WORD.findall(paragraph.expandtabs(4)):
                if line and cell_len(line + word.rstrip(" ")) > self._width:
                    self.lines.append(line)
                    line = ""
                line += word
                if cell_len(bare := line.rstrip(" ")) > self._width:
                    *full, rest = chop_cells(bare, self._width)
                    self.lines += full
                    line = rest + line[len(bare) :]
            self.lines.append(line)
