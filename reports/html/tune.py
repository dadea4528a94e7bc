"""The page of a search for settings."""

from gputop_llm.core.folds.tune import TuneSnapshot
from gputop_llm.core.tuning.goal import PhaseName
from gputop_llm.core.units import clock, number
from gputop_llm.reports.html.blocks import Facts, Page, Section, Table, Tile, passage, sentences
from gputop_llm.reports.html.charts import Bar, Bars, bars
from gputop_llm.reports.html.setup import model_setup
from gputop_llm.reports.words import tune as words


def _rates(tune: TuneSnapshot, phase: PhaseName) -> Bars | None:
    rows = []
    for index, contender in enumerate(tune.contenders):
        mean = contender.search.mean(phase)
        ends = (
            (mean.value - mean.stdev, mean.value + mean.stdev) if mean.value and mean.stdev else (None, None)
        )
        tone = "accent" if index == tune.best else "unknown"
        text = ", ".join(filter(None, (words.rate(mean), words.result(tune, index))))
        rows.append(Bar(f"#{index + 1}: {words.label(tune, index)}", mean.value, text, tone, *ends))
    note = "Means of the turns in the search, with one standard deviation. The chosen settings are in colour."
    return bars(f"{phase.capitalize()}, tok/s", rows, note=note)


def _tiles(tune: TuneSnapshot) -> list[Tile]:
    if tune.best is None:
        return []
    phase, gain = tune.goal.phase, words.gain(tune)
    named = {tune.reference: "Starting point"} | (
        {} if tune.best == tune.reference else {tune.best: "Chosen"}
    )
    tiles = [
        Tile(name, number(words.quoted_turns(tune.contenders[index]).mean(phase).value), "tok/s", phase)
        for index, name in named.items()
    ]
    if gain and tune.best:
        tiles.append(Tile("Gain", f"{gain:.2f}x", "", f"in {phase}, measured afresh"))
    return [*tiles, Tile("Contenders", str(len(tune.contenders)), "", f"in {clock(tune.spent_s)}")]


def tune_page(tune: TuneSnapshot) -> Page:
    model = tune.model
    phases: list[PhaseName] = ["decode", "prefill"] if tune.goal.phase == "decode" else ["prefill", "decode"]
    figures = [
        Table(words.table(tune), left=3, chosen=tune.best),
        sentences(*words.remarks(tune)),
        Facts(words.TERMS, "Reading this"),
    ]
    sections = [
        Section("To use these settings", [passage("", command) for command in words.commands(tune)]),
        Section("Contenders", [_rates(tune, phase) for phase in phases]),
        Section("Figures", figures if tune.contenders else []),
        Section("Set-up at the starting point", [Facts(model_setup(model)) if model else None]),
    ]
    return Page(
        "Fastest settings",
        model.name if model else words.headline(tune),
        (f"{model.precision}, {model.title} on {model.device_names}. " if model else "") + words.job(tune),
        words.conclusion(tune) or ["No settings were measured."],
        _tiles(tune),
        sections,
        ["The search was stopped."] * tune.stopped
        + ([f"It failed: {tune.failure.message}"] if tune.failure else []),
    )
