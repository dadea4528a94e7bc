"""A text with a cursor, and the edits of a shell's prompt."""

from typing import NamedTuple


class TextBuffer(NamedTuple):
    text: str = ""
    cursor: int = 0

    @property
    def line_start(self) -> int:
        return self.text.rfind("\n", 0, self.cursor) + 1

    @property
    def line_end(self) -> int:
        end = self.text.find("\n", self.cursor)
        return len(self.text) if end < 0 else end

    def place(self, name: str) -> int:
        """The position of `left`, `right`, `word_left`, `word_right`, `home` or `end`."""
        match name:
            case "left":
                return max(0, self.cursor - 1)
            case "right":
                return min(len(self.text), self.cursor + 1)
            case "word_left":
                before = self.text[: self.cursor].rstrip()
                return len(before) - len(before.rsplit(maxsplit=1)[-1]) if before else 0
            case "word_right":
                after = self.text[self.cursor :].lstrip()
                word = after.split(maxsplit=1)[0] if after else ""
                return len(self.text) - len(after) + len(word)
        return self.line_start if name == "home" else self.line_end

    def inserted(self, text: str) -> "TextBuffer":
        return TextBuffer(self.text[: self.cursor] + text + self.text[self.cursor :], self.cursor + len(text))

    def erased_to(self, position: int) -> "TextBuffer":
        start, end = sorted((self.cursor, position))
        return TextBuffer(self.text[:start] + self.text[end:], start)

    def on_next_line(self, step: int) -> "TextBuffer | None":
        """The cursor one line up or down, in the same column; None if there is no such line."""
        neighbour = self.line_start - 1 if step < 0 else self.line_end + 1
        if not 0 <= neighbour <= len(self.text):
            return None
        line = TextBuffer(self.text, neighbour)
        return TextBuffer(self.text, min(line.line_start + self.cursor - self.line_start, line.line_end))
