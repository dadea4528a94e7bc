"""`gputop_llm.fit`."""

import os
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from gputop_llm.calls.export_files import fit_export
from gputop_llm.calls.fit_cards import chosen_cards
from gputop_llm.calls.fit_estimators import Estimates, Ram
from gputop_llm.calls.fit_models import best_known_models, named_model
from gputop_llm.calls.outcome import conclude
from gputop_llm.core.commands import Load
from gputop_llm.core.errors import BadInput
from gputop_llm.core.fit.calibration import Measurement
from gputop_llm.core.fit.cards import Card
from gputop_llm.core.fit.choice import Choice
from gputop_llm.core.fit.prediction import RunningCosts
from gputop_llm.core.fit.shopping import Need, Search
from gputop_llm.core.units import counted
from gputop_llm.models.outline import Outline, read_outline
from gputop_llm.models.spec import names_a_server
from gputop_llm.reports.fit import fit_json, fit_text
from gputop_llm.reports.words.counts import shape_caveat
from gputop_llm.reports.words.fit import FitReport
from gputop_llm.requests.base import takes
from gputop_llm.requests.common import name_list
from gputop_llm.requests.exports import checked_exports
from gputop_llm.requests.fit import FitQuestion, FitRequest
from gputop_llm.results.fit import FitResult
from gputop_llm.sensors.own_devices import own_cards
from gputop_llm.store.exports import write_exports
from gputop_llm.store.measurements import measurements_in, stored_measurements


def _outline(request: FitRequest, model: str) -> Outline:
    if not names_a_server(model):
        return read_outline(model)
    if request.shape:
        return read_outline(os.fspath(request.shape))
    from gputop_llm.calls.server_traffic import look_at_server
    from gputop_llm.core.events import Loaded

    load = Load(model, measure="never", server=request.server_options())
    served = look_at_server(load, request.api_key(), Loaded).model
    if served is None or served.shape is None:
        raise BadInput("The server does not give its model's shape. Name the model itself instead.")
    return Outline(served.name, served.format, served.shape)


def _measurements(question: FitQuestion, own: dict[str, Card]) -> tuple[list[Measurement], list[str]]:
    """What calibrates the predictions, and notes on what could not be used."""
    if not question.calibrate:
        try:
            return [] if question.no_calibration else stored_measurements(), []
        except BadInput as problem:
            return [], [str(problem)]
    from gputop_llm.store.saved_results import load_result

    runs = [run for name in name_list(question.calibrate) for run in measurements_in(load_result(name), name)]
    absent = ", ".join(sorted({run.device for run in runs} - set(own)))
    note = f"Measurements on {absent} are not used: this machine has no such device."
    return runs, [note] if absent else []


def _runs_on(card: Card, engine: str, measured: list[Measurement], own: dict[str, Card]) -> list[Measurement]:
    """That card's measurements with that engine; for the CPU, those with the latest number of threads."""
    devices = {name for name, local in own.items() if local.name == card.name}
    runs = [run for run in measured if run.engine == engine and run.device in devices]
    return [run for run in runs if card.memory != "RAM" or run.threads == runs[-1].threads]


def _need(question: FitQuestion) -> Need | None:
    if not question.users and not question.min_tok_s:
        return None
    return Need(question.users or question.batch, question.min_tok_s or 0)


def _choices(question: FitQuestion, estimates: Estimates, card: Card, count: int) -> list[Choice]:
    """The rows for one kind of card. A search chooses how many of it, unless the question did."""
    need, job = _need(question), estimates.job
    if not need and question.budget is None:
        return [estimates.predict(card, count, job.batch)]
    is_fixed = count > 1 or not question.model or "local" in map(str.lower, question.gpu)
    may_offload = bool(question.ram_bytes) and job.engine.startswith("llamacpp")
    search = Search(question.budget, need, may_offload)
    return search.choices(estimates, card, count if is_fixed else None, job.batch)


def _rows(question: FitQuestion, cards: list[tuple[Card, int]], estimates: list[Estimates]) -> list[Choice]:
    rows = []
    for card, count in cards:
        for each in estimates:
            for row in _choices(question, each, card, count):
                if question.model:
                    rows.append(row)
                elif row.fits or row.offload:
                    rows.append(replace(row, model=each.outline.name))
    return rows


def _unpriced_note(question: FitQuestion, cards: list[tuple[Card, int]]) -> list[str]:
    names = [card.name for card, _ in cards if card.price_usd is None and card.memory != "RAM"]
    if question.budget is None or not names:
        return []
    which = ", ".join(names) if len(names) <= 3 else counted(len(names), "card")
    return [f"Left out, for want of a price: {which}. Give one with --price NAME=USD."]


def predict(
    question: FitQuestion, read: Callable[[str], Outline], own: dict[str, Card] | None = None
) -> FitReport:
    """`read` gives a model's outline, and `own` is this machine's cards if the caller has read them."""
    own = own or own_cards()
    cards = chosen_cards(question, own)
    measured, notes = _measurements(question, own)
    candidates = named_model(question, read) if question.model else best_known_models(question)
    runs, ram = partial(_runs_on, measured=measured, own=own), Ram(question)
    estimates = [Estimates(question, candidate, runs, ram) for candidate in candidates]
    if not question.model:
        estimates = [each for each in estimates if _is_trained_for_it(each)] or estimates
    job, outline = estimates[0].job, estimates[0].outline
    if not _is_trained_for_it(estimates[0]):
        trained = outline.shape.trained_context
        notes.append(f"The model was trained for {trained:,} tokens, fewer than this context.")
    rows = tuple(_rows(question, cards, estimates))
    report = FitReport(
        "", 0, job, RunningCosts(question.electricity, question.years), rows,
        (*notes, *_unpriced_note(question, cards)),
        fp8_cache=question.kv == "fp8", budget_usd=question.budget, need=_need(question),
        by_rent=bool(question.hourly), host=ram.host, cards=tuple(card for card, _ in cards),
    )  # fmt: skip
    if question.model:
        shape, caveat = outline.shape, shape_caveat(outline.shape)
        report = replace(
            report, model=outline.name, parameters=shape.parameters, count_caveat=caveat,
            active_parameters=shape.active_parameters, notes=(*filter(None, [caveat]), *report.notes),
        )  # fmt: skip
    return replace(report, rows=tuple(report.ranked)) if report.is_search else report


def _is_trained_for_it(estimates: Estimates) -> bool:
    return estimates.job.context <= (estimates.outline.shape.trained_context or estimates.job.context)


@takes(FitRequest)
def fit(request: FitRequest) -> FitResult:
    """Predict whether a model fits each card, how fast it would run, and what that would cost.

    With `budget` or `users`, search the cards. With no model, list the well-known ones that run on `gpu`.
    """
    paths = checked_exports(request.export)
    report = predict(request, partial(_outline, request))
    result = FitResult(fit_json(report), lambda width: fit_text(report))
    return conclude(result, None, False, write_exports(paths, partial(fit_export, result, report)))
