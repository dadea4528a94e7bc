"""Making text from a model, a file or a process name safe to print."""

# C0 and C1 controls drive the terminal; bidirectional overrides reorder what follows them;
# lone surrogates (undecodable bytes of a path) cannot be encoded.
_UNSAFE = [*range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_LITERAL: dict[int, str] = dict.fromkeys([*_UNSAFE, *range(0xD800, 0xE000)], "\ufffd")
_LITERAL |= {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): "", 0x2028: "\n", 0x2029: "\n"}


def printable(text: str) -> str:
    """Keep newlines and tabs, drop carriage returns, and replace every other control character."""
    return text.translate(_LITERAL)


def one_line(text: str) -> str:
    return " ".join((text if text.isprintable() else printable(text)).split())
