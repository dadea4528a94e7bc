"""The runs since the program started, newest first."""

from rich.text import Text

from gputop_llm.core.folds.run import Phase, Run
from gputop_llm.core.folds.state import KEPT_RUNS, Snapshot
from gputop_llm.core.text import one_line
from gputop_llm.core.units import duration, percent, whole
from gputop_llm.tui.look import COLOURS, LETTERS, cell, muted
from gputop_llm.tui.widgets.panel import Drawing

_FIGURES = (("in", 6), ("out", 5), ("TTFT", 7), ("prefill", 8), ("decode", 8), ("roof", 4))
_FIXED = 4 + sum(width + 1 for _, width in _FIGURES)


def _rate(phase: Phase) -> Text:
    if phase.verdict.tie:
        return Text.assemble(phase.rate_text, " ", ("=", "bold"))
    bound = phase.verdict.bound if phase.tokens else None
    return Text.assemble(phase.rate_text, " ", (LETTERS[bound], f"bold {COLOURS[bound]}"))


def _model(run: Run, width: int) -> Text:
    """The format survives when the name is cut, since it is what differs between quantizations."""
    model = run.model
    name = Text(one_line(model.name))
    name.truncate(max(1, width - len(model.format) - 1), overflow="ellipsis")
    return Text.assemble(name, f" {model.format}")


def runs(snapshot: Snapshot, width: int, height: int, most: int = KEPT_RUNS) -> Drawing:
    title = Text.assemble("Runs", muted("  tok/s; Memory, Compute or Overhead-bound"))
    if not snapshot.runs:
        return Drawing([muted("Finished runs are listed here, to compare prompts and models.")], "Runs")
    model_width = max(6, min(34, (width - _FIXED) * 3 // 5))
    prompt_width = width - _FIXED - model_width - 2

    def row(label: Text | str, model: Text, figures: list[Text | str], prompt: Text | str) -> Text:
        columns = [cell(text, size, right=True) for text, (_, size) in zip(figures, _FIGURES, strict=True)]
        last = [Text.assemble(" ", cell(prompt, prompt_width))] if prompt_width >= 6 else []
        return Text(" ").join([cell(label, 3, right=True), cell(model, model_width), *columns, *last])

    lines = [row(muted("#"), muted("model"), [muted(name) for name, _ in _FIGURES], muted("prompt"))]
    for run in reversed(snapshot.runs[-most:]):
        figures: list[Text | str] = [
            whole(run.prompt_tokens), f"{'~' * run.estimated}{run.generated_tokens:,}",
            duration(run.ttft_s), _rate(run.prefill), _rate(run.decode),
            percent(run.decode.verdict.ceiling_fraction),
        ]  # fmt: skip
        ending = {"cancelled": "(stopped) ", "error": "(failed) "}.get(run.finish_reason or "", "")
        lines.append(row(str(run.number), _model(run, model_width), figures, ending + run.prompt[:200]))
    return Drawing(lines, title)
