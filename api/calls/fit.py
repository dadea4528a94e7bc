"""`gputop_llm.fit`."""

import os
from collections.abc import Callable
from functools import partial
from typing import cast

from msgspec.structs import replace

from gputop_llm.calls.fit_cards import chosen_cards
from gputop_llm.core.commands import DEFAULT_CONTEXT, Load
from gputop_llm.core.engines import ENGINES, EngineSpec, engines_that_run
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.fit.calibration import Measurement
from gputop_llm.core.fit.cards import Card
from gputop_llm.core.fit.footprint import FitEngine, Job
from gputop_llm.core.fit.prediction import Predictor, RunningCosts
from gputop_llm.models.built_in import DESIGNS, built_in_name
from gputop_llm.models.outline import Outline, read_outline
from gputop_llm.models.spec import names_a_server
from gputop_llm.reports.fit import fit_json, fit_text
from gputop_llm.reports.words.counts import shape_caveat
from gputop_llm.reports.words.fit import FitReport
from gputop_llm.requests.base import takes
from gputop_llm.requests.common import name_list
from gputop_llm.requests.fit import FitQuestion, FitRequest
from gputop_llm.results.fit import FitResult
from gputop_llm.sensors.own_devices import own_cards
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


def _outlines(question: FitQuestion, read: Callable[[str], Outline]) -> list[Outline]:
    """The model in each of the formats asked for."""
    model, quants = os.fspath(question.model), question.quant
    built_in = built_in_name(model)
    if not quants and built_in and question.engine:
        engine = _estimated_engine(question.engine)
        quants = quants if "GGUF" in engine.formats else [engine.usual_quant]
    if not quants:
        outline = read(model)
        return [outline.quantized(DESIGNS[built_in].usual_quant) if built_in == outline.name else outline]
    try:
        outline = read(model)
    except BadInput as error:
        # A repository of several GGUF files or EXL2 branches has the real sizes of each.
        try:
            return [read(f"{model}:{quant}") for quant in quants]
        except Problem:
            raise error from None
    by_format = {each.format: each for each in map(outline.quantized, quants)}
    return list(by_format.values())


def _estimated_engine(estimator: str) -> EngineSpec:
    """The engine behind a set of constants, whose name may add a variant: `llamacpp-2024`."""
    return next(engine for engine in ENGINES.values() if estimator.startswith(engine.estimator))


def _engine(asked: FitEngine | None, quant: str) -> FitEngine:
    """The constants that predict this format: those asked for, or those of the engine that would run it."""
    model_format = "EXL2" if quant.endswith("bpw") else quant
    if model_format not in ("EXL2", "GPTQ"):
        model_format = "GGUF"
    if not asked:
        return cast(FitEngine, engines_that_run(model_format)[0].estimator)
    engine = _estimated_engine(asked)
    if model_format not in engine.formats and quant not in ("F16", "BF16"):
        raise BadInput(f"{asked} does not run {quant}. Drop --engine, or give --quant {engine.usual_quant}.")
    return asked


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


def predict(
    question: FitQuestion, read: Callable[[str], Outline], own: dict[str, Card] | None = None
) -> FitReport:
    """`read` gives a model's outline, and `own` is this machine's cards if the caller has read them."""
    own = own or own_cards()
    cards = chosen_cards(question, own)
    measured, notes = _measurements(question, own)
    outlines = _outlines(question, read)
    shape = outlines[0].shape
    context = question.context or min(DEFAULT_CONTEXT, shape.trained_context or DEFAULT_CONTEXT)
    if context > (shape.trained_context or context):
        notes.append(f"The model was trained for {shape.trained_context:,} tokens, fewer than this context.")
    job = Job(context, question.batch, question.kv, tensor_parallel=question.split == "tensor")
    predictors = []
    for outline in outlines:
        engine = _engine(question.engine, outline.format)
        predictors.append((engine, Predictor(outline.shape, outline.format, replace(job, engine=engine))))
    rows = tuple(
        predictor.predict(card, count, _runs_on(card, engine, measured, own))
        for card, count in cards
        for engine, predictor in predictors
    )
    costs = RunningCosts(question.electricity, question.years)
    if caveat := shape_caveat(shape):
        notes.insert(0, caveat)
    return FitReport(
        outlines[0].name, shape.parameters, job, costs, rows, tuple(notes), shape.active_parameters, caveat
    )


@takes(FitRequest)
def fit(request: FitRequest) -> FitResult:
    """Predict whether a model fits each card, how fast it would run, and what that would cost."""
    report = predict(request, partial(_outline, request))
    return FitResult(fit_json(report), lambda width: fit_text(report))
