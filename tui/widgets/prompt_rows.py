"""The prompt box's rows: the text around the cursor, its size, and the files that it pulls in."""

from typing import NamedTuple

from rich.cells import cell_len

from gputop_llm.core.prompt_count import PromptCount
from gputop_llm.core.text import one_line
from gputop_llm.tui.look import BAD, GOOD, MUTED, WARM, Spans, padded
from gputop_llm.tui.widgets.text_buffer import TextBuffer
from gputop_llm.tui.widgets.wrapping import Wrapper

# Only this much on each side of the cursor is wrapped, so that a key costs the same after any paste.
_WINDOW = 4000
_COUNT_WIDTH = 20


class PromptView(NamedTuple):
    buffer: TextBuffer
    size: PromptCount | None
    has_focus: bool


def _wrapped(buffer: TextBuffer, width: int) -> tuple[list[str], int, int]:
    """The rows near the cursor, and its row and column among them."""
    start = max(0, buffer.cursor // _WINDOW - 1) * _WINDOW
    left, rows, place = buffer.cursor - start, list[str](), (0, 0)
    for paragraph in buffer.text[start : buffer.cursor + _WINDOW].replace("\t", "⇥").split("\n"):
        wrapper = Wrapper(width)
        wrapper.feed(paragraph)
        for row in wrapper.lines:
            if left >= 0:
                place = len(rows), min(left, len(row), width)
            rows.append(row)
            left -= len(row)
        left -= 1
    return rows, *place


def _size_label(size: PromptCount, is_narrow: bool) -> tuple[str, str]:
    if size.tokens is None:
        return "", ""
    of_context = f"/{size.context:,}" if size.context and not is_narrow else ""
    label = f"{'' if size.exact else '~'}{size.tokens:,}{of_context} {'tok' if is_narrow else 'tokens'}"
    return label, BAD if size.overflows else MUTED


def _note(size: PromptCount) -> tuple[str, str] | None:
    if size.problem:
        return size.problem, BAD
    if size.overflows:
        lead = "Too long" if size.exact else "Probably too long"
        return f"{lead} for the context. Ctrl+T raises it; Ctrl+N starts afresh.", BAD
    pulled = f"With the text of {', '.join(size.files)}. " if size.files else ""
    if size.not_files:
        return f"{pulled}No file, so sent as typed: @{', @'.join(size.not_files)}", WARM
    return (pulled, GOOD) if pulled else None


def prompt_rows(view: PromptView, placeholder: str, width: int, most_rows: int) -> list[Spans]:
    buffer, size = view.buffer, view.size or PromptCount()
    cursor_style = "reverse" if view.has_focus else ""
    if not buffer.text:
        return [[(placeholder[:1], f"{cursor_style} {MUTED}".strip()), (placeholder[1:], MUTED)]]
    is_narrow = width < 58
    rows, cursor_row, column = _wrapped(buffer, width - _COUNT_WIDTH // (2 if is_narrow else 1) - 2)
    top = max(0, min(cursor_row - most_rows // 2, len(rows) - most_rows))
    lines: list[Spans] = [[(row.rstrip(" "), "")] for row in rows[top : top + most_rows]]
    row = rows[cursor_row]
    lines[cursor_row - top] = [
        (row[:column], ""),
        (row[column : column + 1] or " ", cursor_style),
        (row[column + 1 :].rstrip(" "), ""),
    ]

    def put_at_right(line: Spans, text: str, style: str) -> None:
        used = sum(cell_len(part) for part, _ in line)
        line.append((text.rjust(max(0, width - used)), style))

    if len(rows) > most_rows > 1:
        line_number, line_count = buffer.text.count("\n", 0, buffer.cursor) + 1, buffer.text.count("\n") + 1
        put_at_right(lines[0], f"{'' if is_narrow else 'line '}{line_number}/{line_count}", MUTED)
    put_at_right(lines[-1], *_size_label(size, is_narrow))
    if note := _note(size):
        lines.append([(padded(one_line(note[0]), width), note[1])])
    return lines
