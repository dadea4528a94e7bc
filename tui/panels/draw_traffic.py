"""Everyone's requests on a server, by its own counters."""

from rich.text import Text

from gputop_llm.core.events import Traffic
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.folds.traffic import batch_text, figures, lacks_passes
from gputop_llm.core.text import one_line
from gputop_llm.core.units import MISSING
from gputop_llm.reports.words.advice import no_verdict
from gputop_llm.reports.words.explain import evidence
from gputop_llm.reports.words.server_advice import watching_advice
from gputop_llm.tui import look
from gputop_llm.tui.look import MUTED, figure, muted
from gputop_llm.tui.panels.draw_verdict import roof_bars, verdict_badge
from gputop_llm.tui.widgets.panel import Drawing

# The panel keeps this height whatever it says, so that the screen does not jump.
_FULL_LINES = 6
# Below this, the missing figures would crowd out the reason why they are missing.
_NARROW = 58


def _flowed(parts: list[Text], width: int) -> list[Text]:
    lines: list[Text] = []
    for part in parts:
        if lines and lines[-1].cell_len + 2 + part.cell_len <= width:
            lines[-1] = Text.assemble(lines[-1], "  ", part)
        else:
            lines.append(part)
    return lines


def _figures(seen: Traffic, with_missing: bool) -> list[Text]:
    return [
        figure(text, name=name)
        for name, text in figures(seen)
        if with_missing or not text.startswith(MISSING)
    ]


def _advice_lines(snapshot: Snapshot, width: int, room: int) -> list[Text]:
    """The first piece of advice, and as many more as fit whole."""
    lines: list[Text] = []
    for advice in watching_advice(snapshot):
        # It would come and go with each answer of our own, and move the screen.
        if snapshot.run and advice.cause == "no_speculation":
            continue
        wrapped = look.wrap(advice.text, width, look.WARM)
        if lines and len(lines) + len(wrapped) > room:
            break
        lines += wrapped
    return lines


def _why_no_verdict(seen: Traffic) -> str:
    if seen.running == 0:
        return "Idle."
    if seen.running is None or (lacks_passes(seen) and seen.missing):
        return ""  # What is missing says why.
    return "A verdict needs a second of steady decoding."


def _in_brief(snapshot: Snapshot, seen: Traffic, width: int) -> list[Text]:
    known = _figures(seen, with_missing=False)
    line = look.fit(known, width, "  ") if known else look.cell(muted(seen.missing or ""), width)
    return [line, *_advice_lines(snapshot, width, room=1)]


def _in_full(snapshot: Snapshot, seen: Traffic, width: int, rows: int) -> list[Text]:
    phase = snapshot.in_flight
    lines = _flowed(_figures(seen, with_missing=width >= _NARROW), width)
    if phase is None or snapshot.model is None:
        words = _why_no_verdict(seen)
    elif phase.verdict.bound == "unknown":
        words = no_verdict(snapshot.model, phase)
    else:
        lines += roof_bars(phase, width)
        words = batch_text(seen)
    advice = _advice_lines(snapshot, width, room=rows - len(lines))
    remarks = Text.assemble(words + " " * bool(words), muted(one_line(seen.missing or "")))
    return [*lines[: max(0, rows - len(advice))], *advice, *look.wrap_text(remarks, width)]


def traffic(snapshot: Snapshot, width: int, height: int) -> Drawing:
    """In full until a prompt of our own has run, and then in one line and any advice."""
    model, seen, phase = snapshot.model, snapshot.traffic, snapshot.in_flight
    title = Text("Server traffic", f"bold {look.TEXT}")
    if model is None or model.server is None:
        return Drawing([], title)
    if phase:
        title = Text.assemble(title, " ", verdict_badge(phase.verdict))
    rows = 1 if snapshot.run else _FULL_LINES - (width >= 100)
    if seen is None:
        lines = [muted("Reading its counters.")]
    elif seen.error:
        title.append("  lost; reconnecting", f"bold {look.BAD}")
        lines = look.wrap(seen.error, width, look.BAD)
    elif snapshot.run:
        return Drawing(_in_brief(snapshot, seen, width), title)
    else:
        lines = _in_full(snapshot, seen, width, rows)
        if phase and phase.verdict.bound != "unknown":
            title.append(f" {evidence(phase)}", MUTED)
    return Drawing([*lines, *[Text()] * rows][:rows], title)
