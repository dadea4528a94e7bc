"""The table of processes, and the page about one of them."""

from functools import lru_cache

from rich.cells import cell_len
from rich.text import Text

from gputop_llm.core.model import ENGINE_TITLES
from gputop_llm.core.readings import GpuProcess, InferenceServer
from gputop_llm.core.text import one_line
from gputop_llm.core.units import GIB, MISSING, binary, gib, whole
from gputop_llm.reports.words.devices import gpu_name, processes_text
from gputop_llm.tui import look
from gputop_llm.tui.drawing import Drawing
from gputop_llm.tui.look import ACCENT, GOOD, MUTED, SELECTED, TEXT, Spans
from gputop_llm.tui.monitor.table import Column, fitted, heads
from gputop_llm.tui.monitor.view import Picture, Row, entered_row, is_descending, window

_WIDE = 110
_SHORTEST_COMMAND = 12
_BLANK: Spans = []


def age_text(seconds: float | None) -> str:
    """At most six characters."""
    if seconds is None:
        return MISSING
    minutes = int(seconds // 60)
    hours, days = minutes // 60, minutes // 1440
    if days:
        return f"{days}d{hours % 24:02}h" if days < 100 else f"{days}d"
    if hours:
        return f"{hours}h{minutes % 60:02}m"
    return f"{minutes}m" if minutes else "<1m"


def _memory_text(size: int | None) -> str:
    if size is None:
        return MISSING
    return f"{size / 2**20:.0f}M" if size < GIB else f"{gib(size)}G"


def server_text(server: InferenceServer) -> str:
    return one_line(f"{ENGINE_TITLES[server.kind]} {server.model or ''}")


def _brief_server(server: InferenceServer) -> str:
    """A model's file without its folders; a hub id keeps its owner."""
    model = server.model or ""
    is_path = model.startswith(("/", ".", "~")) or model.endswith(".gguf")
    return one_line(f"{ENGINE_TITLES[server.kind]} {_last_part(model) if is_path else model}")


def _last_part(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2] or path


def _brief_command(command: str) -> str:
    """An environment's folders would fill the column before the script's name came."""
    program, space, arguments = command.partition(" ")
    return _last_part(program) + space + arguments if "/bin/" in program else command


def command_text(process: GpuProcess) -> str:
    return one_line(process.command or process.name or "(not visible from here)")


@lru_cache(maxsize=8)
def _columns(width: int, has_shares: bool, cpu_width: int) -> list[Column]:
    columns = [
        Column("GPU", 5),
        Column("PID", 7),
        Column("user", 12 if width >= _WIDE else 8, False),
        Column("VRAM", 6),
        *([Column("GPU%", 5)] if has_shares else []),
        Column("CPU", cpu_width),
        Column("age", 6),
        Column("command", 14, False, widest=width),
    ]
    return fitted(columns, width, 2 if width >= _WIDE else 1, ("age", "GPU%", "CPU", "user"))


def _text(row: Row, name: str) -> str:
    process = row.process
    match name:
        case "GPU":
            return row.gpu.label
        case "PID":
            return str(process.pid)
        case "VRAM":
            return _memory_text(process.memory_bytes)
        case "GPU%":
            return whole(process.gpu_pct, "%")
        case "CPU":
            return whole(process.cpu_pct, "%").replace(",", "")
        case "age":
            return age_text(process.age_s)
    return one_line(process.user or MISSING)


@lru_cache(maxsize=256)
def _command(command: str, tag: str, width: int) -> Spans:
    """A server's name and model come before its command line, which is often a bare `python`."""
    command = _brief_command(command)
    if not tag:
        return [(look.padded(command, width), "")]
    rest = width - cell_len(tag) - 2
    if rest < _SHORTEST_COMMAND:
        return [(look.padded(tag, width), GOOD)]
    return [(f"{tag}  ", GOOD), (look.padded(command, rest), MUTED)]


def _line(row: Row, columns: list[Column], gap: str, is_selected: bool) -> Spans:
    *figures, last = columns
    process = row.process
    cells = [
        _text(row, column.name).rjust(column.width)
        if column.right
        else look.padded(_text(row, column.name), column.width)
        for column in figures
    ]
    start = gap.join(cells) + gap
    tag = _brief_server(process.server) if process.server else ""
    command = _command(command_text(process), tag, last.width)
    if is_selected:
        return [(">" + start[1:] + "".join(text for text, _ in command), SELECTED)]
    return [(start, MUTED if process.graphics else ""), *command]


def _title(shown: Picture, page: range) -> Text:
    view, count = shown.view, len(shown.rows)
    title = Text("Processes")
    if len(page) < count:
        title.append(f"  {page.start + 1}-{page.stop} of {count}")
    elif count:
        title.append(f"  {count}")
    if view.filter or view.typing:
        title.append("  filter: ").append(view.filter + "_" * view.typing, f"bold {TEXT}")
        title.append("  Enter keeps, Esc clears" if view.typing else "  Esc clears")
    if view.typing or not view.live:
        return title
    if shown.cursor is not None and not view.read_only:
        title.append("  k", f"bold {ACCENT}").append(": signal")
    entered = entered_row(shown)
    if entered and entered.process.server:
        server = entered.process.server
        title.append("  Enter", f"bold {ACCENT}")
        title.append(one_line(f": watch {ENGINE_TITLES[server.kind]} at {server.address}"))
    return title


def _note(shown: Picture) -> str | None:
    if not shown.rows and any(gpu.processes for gpu in shown.gpus):
        return "No process matches the filter."
    return processes_text(shown.gpus)


def invitation(shown: Picture, width: int) -> list[Text]:
    if shown.snapshot.status != "empty" or not shown.view.live:
        return []
    return _wrapped("No model. Ctrl+O picks a model or a server, to see which limit binds it.", width)


@lru_cache(maxsize=8)
def _wrapped(text: str, width: int) -> list[Text]:
    return look.wrap(text, width, MUTED)


def _followed(shown: Picture) -> int:
    """The row that must be in sight. In the order of the GPUs, that is the selected one's first."""
    if shown.cursor is not None or shown.view.sort != "GPU":
        return shown.cursor or 0
    return next((at for at, row in enumerate(shown.rows) if row.gpu is shown.gpu), 0)


def _table(shown: Picture, page: range, width: int) -> list[Spans]:
    has_shares = any(row.process.gpu_pct is not None for row in shown.rows)
    uses_100_cores = any((row.process.cpu_pct or 0) >= 9999.5 for row in shown.rows)
    columns = _columns(width, has_shares, 6 if uses_100_cores else 5)
    gap, sort = 2 if width >= _WIDE else 1, shown.view.sort
    arrow = "▼" if is_descending(shown.view) else "▲"
    head = heads(columns, gap, {sort: (sort + arrow, f"bold {ACCENT}")})
    return [head, *(_line(shown.rows[at], columns, " " * gap, at == shown.cursor) for at in page)]


def process_table(shown: Picture, width: int, height: int) -> Drawing:
    note = _note(shown)
    notes = _wrapped(note, width)[: max(0, height - 2) if shown.rows else height] if note else []
    page = window(len(shown.rows), height - 1 - len(notes), _followed(shown))
    lines: list[Text | Spans] = [*(_table(shown, page, width) if shown.rows else []), *notes]
    footer = invitation(shown, width)
    spare = height - len(lines) - len(footer)
    if footer and spare > 0:
        lines += [*[_BLANK] * spare, *footer]
    return Drawing(lines, _title(shown, page))


def process_facts(row: Row) -> list[tuple[str, str]]:
    process, server = row.process, row.process.server
    facts = [
        ("process", f"{process.pid} {one_line(process.name or '')}"),
        ("user", one_line(process.user or MISSING)),
        ("GPU", f"{row.gpu.label} {gpu_name(row.gpu)}, {binary(process.memory_bytes)}"),
        ("age", age_text(process.age_s)),
        ("server", f"{server_text(server)} at {one_line(server.address)}" if server else ""),
        ("command", command_text(process)),
    ]
    return [(name, text) for name, text in facts if text]


def process_page(row: Row, width: int, height: int) -> Drawing:
    return Drawing(look.named_rows(process_facts(row), width), "Process")
