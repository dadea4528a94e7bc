"""Any text as ASCII of the same width, for a terminal without UTF-8."""

import unicodedata

_MARKS = {
    "-": "─┄▃▄", "=": "━╍▅▆", "|": "│├┤▌▎▊⡇", "#": "█▓", "%": "▒", ":": "░", "x": "▚", "*": "●•", ".": "·…⠒▂",
    "_": "▁",
    "+": "±╭╮╰╯┌┐└┘", ">": "»≥→⇥", "<": "←⏎", "^": "▲↑", "v": "▼↓", "'": "\u2018\u2019", '"': "“”",
}  # fmt: skip


class _Table(dict[int, str]):
    def __missing__(self, code: int) -> str:
        mark = chr(code)
        if code < 0x80:
            return mark
        if 0x2800 <= code <= 0x28FF:
            dots = (code - 0x2800).bit_count()
            return " " if not dots else "#" if dots > 4 else ":" if dots > 2 else "."
        if 0x2580 <= code <= 0x259F:
            return "#"
        if unicodedata.category(mark) in ("Mn", "Me", "Cf"):
            return ""
        if unicodedata.east_asian_width(mark) in "WF":
            return "??"
        plain = unicodedata.normalize("NFKD", mark)[0]
        return plain if " " <= plain <= "~" else "?"


_TABLE = _Table(
    {code: chr(code) for code in range(0x80)}
    | {ord(mark): plain for plain, marks in _MARKS.items() for mark in marks}
)


def to_ascii(text: str) -> str:
    return text if text.isascii() else text.translate(_TABLE)
