"""The tune screen's panels."""

from rich.text import Text

from gputop_llm.core.folds.tune import TuneSnapshot
from gputop_llm.core.units import clock
from gputop_llm.reports.words import tune as words
from gputop_llm.tui import look
from gputop_llm.tui.widgets.panel import Drawing

_STYLES = {"won": f"bold {look.GOOD}", "failed": look.BAD, "damaged": look.WARM, "too_slow": look.WARM}
_LEAST_BAR = 6


def header(tune: TuneSnapshot, width: int, height: int) -> Drawing:
    title = Text.assemble(("Tune  ", f"bold {look.ACCENT}"), (words.headline(tune), "bold"))
    ending = "stopped" if tune.stopped else "failed" if tune.failure else "finished"
    state = (
        clock(tune.elapsed_s) if tune.running or not tune.start else f"{ending} in {clock(tune.elapsed_s)}"
    )
    return Drawing([look.spread(title, look.muted(state), width)])


def progress(tune: TuneSnapshot, width: int, height: int) -> Drawing:
    if not tune.running:
        return Drawing([])
    loaded = tune.progress.fraction if tune.progress else None
    share = min(1, tune.spent_s / tune.goal.budget_s) if tune.cell else loaded
    right = Text.assemble(look.bar(share, width // 6, look.GOOD), f" {words.time_left(tune)}")
    return Drawing([look.spread(Text(words.doing(tune)), right, width)])


def _lines(tune: TuneSnapshot, width: int) -> list[Text]:
    rows = words.table(tune)
    sizes = [max(map(len, column)) for column in zip(*rows, strict=True)]
    spare = width - sum(sizes) - 2 * len(sizes)
    sizes[1] = max(8, sizes[1] + min(0, spare))
    rates = [each.search.mean(tune.goal.phase).value for each in tune.contenders]
    fastest = max(filter(None, rates), default=None)

    def columns(row: list[str], styles: list[str]) -> Text:
        cells = (look.cell(Text(text, styles[n]), sizes[n], right=n > 2) for n, text in enumerate(row))
        return Text("  ").join(cells)

    lines = [Text.assemble(" ", columns(rows[0], [look.MUTED] * len(sizes)))]
    for index, (row, each) in enumerate(zip(rows[1:], tune.contenders, strict=True)):
        is_best = index == tune.best
        mark = ">" if tune.turn and tune.turn.index == index else "*" if is_best else " "
        styles = [
            look.MUTED,
            "bold" if is_best else "",
            _STYLES.get(each.outcome or "", look.MUTED),
            "",
            "",
            "",
        ]
        line = Text.assemble((mark, f"bold {look.GOOD}"), columns(row, styles))
        if spare > _LEAST_BAR:
            colour = look.GOOD if is_best else look.ACCENT
            line.append_text(
                Text.assemble("  ", look.bar(look.share(rates[index], fastest), spare - 1, colour, "━"))
            )
        lines.append(line)
    return lines


def table(tune: TuneSnapshot, width: int, height: int) -> Drawing:
    """Never more than `height` lines, and always the contender being measured."""
    top, *lines = _lines(tune, width)
    room = max(1, height - 1)
    focus = tune.turn.index if tune.turn else tune.best or 0
    start = max(0, min(focus - room + 2, len(lines) - room, focus))
    more = look.muted("F5 shows all") if room < len(lines) else ""
    return Drawing([top, *lines[start : start + room]], words.job(tune), more)


def whole_table(tune: TuneSnapshot, width: int, height: int) -> Drawing:
    return Drawing(_lines(tune, width), words.job(tune))


def outcome(tune: TuneSnapshot, width: int, height: int) -> Drawing:
    if tune.failure:
        return Drawing(look.wrap(tune.failure.message, width, look.BAD), "Failed")
    lines = [line for sentence in words.conclusion(tune) for line in look.wrap(sentence, width, "bold")]
    for command in words.commands(tune)[: 1 if tune.running else 2]:
        lines += look.wrap(command, width, look.ACCENT)
    hint = "" if tune.running or not lines else look.muted("printed whole when you leave")
    return Drawing(lines or [look.muted("Shown after the first turn.")], "Best", hint)


def remarks(tune: TuneSnapshot, width: int, height: int) -> Drawing:
    return Drawing(
        [line for text in words.remarks(tune) for line in look.wrap(text, width, look.MUTED)], "Notes"
    )
