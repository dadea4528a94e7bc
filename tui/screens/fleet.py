"""The GPUs of many machines, a row each. Only the rows in sight are drawn."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from gputop_llm.core.fleet import SORTS, STALE_AFTER_S, Fleet, FleetGpu, ordered
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.reports.words.fleet import COLUMNS, age_text, lacking, summary
from gputop_llm.tui import look
from gputop_llm.tui.look import cell, muted
from gputop_llm.tui.screens.help import FLEET_TERMS, help_screen
from gputop_llm.tui.screens.live import LiveScreen
from gputop_llm.tui.widgets.panel import Drawing, Panel

_WIDTHS = {
    "GPU": 4,
    "VRAM": 13,
    "busy": 5,
    "SM": 4,
    "tensor": 7,
    "DRAM": 5,
    "bound": 8,
    "power": 6,
    "temp": 5,
    "age": 6,
}
_DISPENSABLE = ("tensor", "DRAM", "SM", "name", "temp", "bound", "power", "VRAM")
_SORT_NAMES = list(SORTS)


class FleetView(NamedTuple):
    fleet: Fleet | None
    now: int
    sort: str
    reverse: bool
    grouped: bool
    top: int


def _widths(rows: list[FleetGpu], width: int, sort: str) -> dict[str, int]:
    longest = {name: max(map(len, {name + " ", *map(COLUMNS[name], rows)})) for name in ("host", "name")}
    sizes = {
        "host": min(longest["host"], width // 5),
        "name": min(longest["name"], max(10, width // 7)),
    } | _WIDTHS
    sizes = {name: sizes[name] for name in (*COLUMNS, "age")}
    no_sm = all(row.gpu.sm_pct is None for row in rows)
    for name in ("SM",) * no_sm + _DISPENSABLE:
        if sum(sizes.values()) + len(sizes) - 1 > width and name != sort:
            sizes.pop(name, None)
    return sizes


def table(view: FleetView, rows: list[FleetGpu], width: int, height: int) -> Drawing:
    if view.fleet is None:
        return Drawing([muted("Asking the exporters.")], "Fleet")
    shown, sizes = rows[view.top : view.top + height - 1], _widths(rows, width, view.sort)
    gap = Text(" " * (1 + (sum(sizes.values()) + 2 * len(sizes) + 14 <= width)))

    def line(cells: dict[str, Text]) -> Text:
        return gap.join(
            cell(cells[name], size, name not in ("host", "name", "bound")) for name, size in sizes.items()
        )

    arrow = "▲" if view.reverse != (view.sort == "host") else "▼"
    lines = [
        line(
            {
                name: Text(name + arrow, f"bold {look.ACCENT}") if name == view.sort else muted(name)
                for name in sizes
            }
        )
    ]
    for position, row in enumerate(shown):
        age = row.age_s(view.now)
        stale = age is not None and age > STALE_AFTER_S
        cells = {
            name: Text(text(row), look.MUTED if stale else "")
            for name, text in COLUMNS.items()
            if name in sizes
        }
        repeats = view.grouped and position > 0 and shown[position - 1].host == row.host
        cells["host"] = Text("" if repeats else cells["host"].plain, "bold")
        cells["age"] = Text(age_text(age), f"bold {look.BAD}" if stale else look.MUTED)
        if row.gpu.fault:
            cells["GPU"] = Text(f"!{row.gpu.label}", f"bold {look.BAD}")
        if "bound" in cells and not stale:
            cells["bound"].stylize(look.COLOURS[row.gpu.counter_verdict.bound])
        lines.append(Text.assemble(line(cells), gap, (row.gpu.fault or "", look.BAD)))
    part = f"  rows {view.top + 1} to {view.top + len(shown)}" if len(shown) < len(rows) else ""
    return Drawing(lines, Text.assemble((summary(view.fleet), f"bold {look.TEXT}"), muted(part)))


def notes(view: FleetView, width: int, height: int) -> Drawing:
    fleet = view.fleet or Fleet()
    more = f" (and {len(fleet.errors) - 1} more sources)" if len(fleet.errors) > 1 else ""
    if fleet.errors:
        return Drawing(look.wrap(f"{fleet.errors[0]}{more} Retrying.", width, look.BAD))
    return Drawing([cell(muted(text), width) for text in [lacking(fleet)] if text])


class FleetScreen(LiveScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "escape", "dismiss", "this machine", tooltip="Go to this machine's dashboard; Ctrl+F comes back"
        ),
        Binding("s,greater_than_sign", "sort(1)", "sort", key_display="s", tooltip="Sort by the next column"),
        Binding("S,less_than_sign", "sort(-1)", "sort", show=False, tooltip="Sort by the previous column"),
        Binding("r", "reverse", "reverse", tooltip="Reverse the order"),
        Binding("g", "group", "group", tooltip="Keep each host's GPUs together, or rank them all"),
        Binding("up", "move(-1)", "scroll", show=False),
        Binding(
            "down",
            "move(1)",
            "scroll",
            key_display="↑↓",
            tooltip="Scroll; also Up, PageUp, PageDown, Home and End",
        ),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home", "move(-1000000)", show=False),
        Binding("end", "move(1000000)", show=False),
        Binding("f1,question_mark,h", "help", "help", key_display="f1", tooltip="Show this page"),
        Binding("q", "app.quit", "quit", show=False, tooltip="Quit"),
    ]

    def __init__(self, source: Callable[[], Snapshot]) -> None:
        super().__init__()
        self._source = source
        self._view = FleetView(None, 0, "host", False, True, 0)
        self._rows: list[FleetGpu] = []
        self._table: Panel[FleetView] = Panel(lambda view, *size: table(view, self._rows, *size), "fleet")
        self._notes = Panel(notes, "message", lambda view: view.fleet)

    def compose(self) -> ComposeResult:
        yield from (self._table, self._notes)
        yield from self.bottom_rows()

    def tick(self) -> None:
        snapshot = self._source()
        self._show(
            self._view._replace(fleet=snapshot.fleet, now=round(snapshot.sample.t) if snapshot.sample else 0)
        )

    def _show(self, view: FleetView) -> None:
        if view.fleet and (view.fleet is not self._view.fleet or view[2:5] != self._view[2:5]):
            self._rows = ordered(view.fleet, view.sort, view.reverse, view.grouped)
        self._view = view._replace(top=max(0, min(view.top, len(self._rows) - self._table.size.height + 1)))
        self._table.show(self._view)
        self._notes.show(self._view)

    def action_sort(self, step: int) -> None:
        name = _SORT_NAMES[(_SORT_NAMES.index(self._view.sort) + step) % len(_SORT_NAMES)]
        self._show(self._view._replace(sort=name, top=0))

    def action_reverse(self) -> None:
        self._show(self._view._replace(reverse=not self._view.reverse, top=0))

    def action_group(self) -> None:
        self._show(self._view._replace(grouped=not self._view.grouped))

    def action_move(self, rows: int) -> None:
        self._show(self._view._replace(top=self._view.top + rows))

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(1, self._table.size.height - 2))

    def action_help(self) -> None:
        self.app.push_screen(help_screen(self, FLEET_TERMS))
