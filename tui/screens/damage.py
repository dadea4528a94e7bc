"""The reference's answer, coloured by how much one lane disagrees with each token of it."""

from collections.abc import Callable
from itertools import zip_longest
from typing import ClassVar, NamedTuple

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from gputop_llm.core.folds.race import Lane, RaceSnapshot
from gputop_llm.core.quality import Choices
from gputop_llm.core.text import one_line, printable
from gputop_llm.core.units import percent
from gputop_llm.tui import look
from gputop_llm.tui.look import cell, muted
from gputop_llm.tui.screens.live import LiveScreen
from gputop_llm.tui.widgets.panel import Drawing, Panel

# From this KL on: the style, and its name in the legend.
_SCALE = (
    (0.5, f"bold {look.BAD}", "over 0.5"),
    (0.1, "bold #fb923c", "0.1"),
    (0.02, look.TEXT, "0.02"),
    (0, look.MUTED, "under 0.02"),
)
_SELECTED = "reverse"


class Selection(NamedTuple):
    reference: Lane
    lane: Lane
    token: int


def _visible(piece: str) -> str:
    return printable(piece.replace("\n", "⏎").replace("\t", "⇥"))


def answer(chosen: Selection | None, width: int, height: int) -> Drawing:
    if chosen is None:
        return Drawing([muted("Shown once a lane has been scored against the reference.")], "Damage")
    text = Text()
    for position, ((_, piece), diff) in enumerate(
        zip(chosen.reference.tokens, chosen.lane.diffs, strict=False)
    ):
        style = next(style for least, style, _ in _SCALE if diff.kl >= least) + (
            "" if diff.same_top else " underline"
        )
        selected = position == chosen.token
        shown = printable(piece.replace("\n", "⏎\n")) or "·" * (selected or not diff.same_top)
        text.append(shown, f"{style} {_SELECTED}" if selected else style)
    lines, rows = look.wrap_text(text, width), max(1, height - 2)
    row = next(
        (n for n, line in enumerate(lines) if any(_SELECTED in str(span.style) for span in line.spans)), 0
    )
    start = max(0, min(row - rows // 2, len(lines) - rows))
    legend = [
        muted("KL"),
        *(Text(name, style) for _, style, name in reversed(_SCALE)),
        Text("another top token", "underline"),
    ]
    body = [*lines[start : start + rows], *[Text()] * rows][:rows]
    title = one_line(f"{chosen.reference.label}'s answer, as {chosen.lane.title} sees it")
    return Drawing([*body, Text(), look.fit(legend, width)], title)


def _choice_rows(name: str, choices: Choices, width: int) -> list[Text]:
    words = min(17, width // 2)
    bar = max(1, min(30, width - words - 10))
    rows = (
        Text.assemble(
            cell(Text(f'"{_visible(piece)}"'), words),
            " ",
            look.bar(chance, bar, look.ACCENT, "━"),
            f"{percent(chance):>5}",
        )
        for piece, chance in choices
    )
    return [Text(one_line(name), "bold"), *rows]


def top_choices(chosen: Selection | None, width: int, height: int) -> Drawing:
    if chosen is None:
        return Drawing([], "Top choices")
    diff, half = chosen.lane.diffs[chosen.token], width // 2
    sides = (
        _choice_rows(chosen.reference.title, diff.reference, half),
        _choice_rows(chosen.lane.title, diff.lane, half),
    )
    lines = [Text.assemble(cell(left, half), right) for left, right in zip_longest(*sides, fillvalue=Text())]
    return Drawing(
        lines, f"Top choices for token {chosen.token + 1} of {len(chosen.lane.diffs)}, KL {diff.kl:.3f}"
    )


class Damage(LiveScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q", "dismiss", "back", key_display="esc"),
        Binding("left", "token(-1)", "token", show=False),
        Binding("right", "token(1)", "token", key_display="←→"),
        Binding("up", "lane(-1)", "lane", show=False),
        Binding("down", "lane(1)", "lane", key_display="↑↓"),
        Binding("w", "worst", "next worst token"),
    ]

    def __init__(self, source: Callable[[], RaceSnapshot]) -> None:
        super().__init__()
        self._source = source
        self._lane = -1  # The last lane is usually the most damaged.
        self._token = 0
        self._last_worst: int | None = None
        self._panels = [Panel(answer, "answer"), Panel(top_choices, "choices")]

    def compose(self) -> ComposeResult:
        yield from self._panels
        yield from self.bottom_rows()

    def _selection(self) -> Selection | None:
        race = self._source()
        compared = [lane for lane in race.lanes if lane.diffs]
        if not compared:
            return None
        lane = compared[self._lane % len(compared)]
        return Selection(race.lanes[0], lane, self._token % len(lane.diffs))

    def tick(self) -> None:
        chosen = self._selection()
        for panel in self._panels:
            panel.show(chosen)

    def action_token(self, step: int) -> None:
        self._token += step
        self.tick()

    def action_lane(self, step: int) -> None:
        self._lane += step
        self.tick()

    def action_worst(self) -> None:
        """The worst token, and from there each next worst."""
        if chosen := self._selection():
            ranked = sorted(
                range(len(chosen.lane.diffs)), key=lambda position: -chosen.lane.diffs[position].kl
            )
            rank = ranked.index(chosen.token) + 1 if self._token == self._last_worst else 0
            self._token = self._last_worst = ranked[rank % len(ranked)]
            self.tick()
