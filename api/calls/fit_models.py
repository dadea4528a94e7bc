"""The models that `fit` is asked about: each in its formats, with the engine that would run it."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

from gputop_llm.core.engines import ENGINES, EngineSpec, engines_that_run
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.fit.footprint import FitEngine
from gputop_llm.core.fit.serving_memory import SERVING_ENGINES
from gputop_llm.models.built_in import BEST_KNOWN, DESIGNS, built_in_name, design_header
from gputop_llm.models.formats.gguf_header import GgufHeader
from gputop_llm.models.formats.quantized_sizes import GGUF_QUANTS, Resize, parse_quant
from gputop_llm.models.formats.served_sizes import SERVED_BITS, served_name, served_resize
from gputop_llm.models.outline import Outline, outline_of
from gputop_llm.requests.fit import FitQuestion

_ONLY_SERVED = ("FP8", "AWQ", "NVFP4")
_SERVED = ", ".join(SERVED_BITS)


class Candidate(NamedTuple):
    outline: Outline
    engine: FitEngine


def _estimated_engine(estimator: str) -> EngineSpec:
    """The engine behind a set of constants, whose name may add a variant: `llamacpp-2024`."""
    return next(engine for engine in ENGINES.values() if estimator.startswith(engine.estimator))


def _local_engine(question: FitQuestion, quant: str) -> FitEngine:
    """The constants that predict this format: those asked for, or those of the engine that would run it."""
    if question.kv == "fp8" or question.memory_share:
        flag = "--kv fp8" if question.kv == "fp8" else "--gpu-memory-utilization"
        raise BadInput(f"{flag} is for vllm and sglang, which run {_SERVED}. For other engines, drop it.")
    model_format = "EXL2" if quant.endswith("bpw") else quant
    if model_format not in ("EXL2", "GPTQ"):
        model_format = "GGUF"
    if not question.engine:
        return cast(FitEngine, engines_that_run(model_format)[0].estimator)
    engine = _estimated_engine(question.engine)
    if model_format not in engine.formats and quant not in ("F16", "BF16"):
        raise BadInput(
            f"{question.engine} does not run {quant}. Drop --engine, or give --quant {engine.usual_quant}."
        )
    return question.engine


def _server_for(question: FitQuestion, quant: str | None = None) -> FitEngine | None:
    """The serving engine that was named, or that the question implies. `quant` is as typed."""
    name = served_name(quant) if quant else None
    if question.engine in SERVING_ENGINES:
        return question.engine
    if question.engine and name in _ONLY_SERVED:
        raise BadInput(f"{question.engine} does not run {name}. Drop --engine, or give vllm or sglang.")
    wants_a_server = question.kv == "fp8" or question.memory_share
    is_about_serving = wants_a_server or (question.users and question.kv == "f16")
    implied = name in _ONLY_SERVED or (is_about_serving and (name or not quant))
    return "vllm" if implied and not question.engine else None


def _unserved(engine: str, what: str) -> BadInput:
    return BadInput(f"{engine} does not run {what} here. Give --quant with one of: {_SERVED}.")


def _check_cache(question: FitQuestion, engine: str) -> None:
    if question.kv not in ("f16", "fp8"):
        raise BadInput(f"{engine} has no {question.kv} cache. Give --kv fp8 or f16.")


def _format_for(question: FitQuestion, typed: str) -> tuple[str, Resize, FitEngine]:
    """A format's proper name, how it sizes a matrix, and the engine that would run it."""
    if engine := _server_for(question, typed):
        name = served_name(typed)
        if name is None:
            raise _unserved(engine, typed)
        _check_cache(question, engine)
        return name, served_resize(name), engine
    quant, resize = parse_quant(typed)
    return quant, resize, _local_engine(question, quant)


def _is_servable(outline: Outline) -> bool:
    """Whether its sizes are those of a checkpoint. A GGUF's MXFP4 has Q8_0 where a checkpoint has BF16."""
    if isinstance(outline.headers, GgufHeader):
        return outline.format in ("F16", "BF16")
    is_exl2 = outline.format == "EXL2" or outline.format.endswith("bpw")
    return bool(served_name(outline.format)) or not (is_exl2 or outline.format in GGUF_QUANTS)


def _in_format(question: FitQuestion, outline: Outline, typed: str) -> Candidate:
    quant, resize, engine = _format_for(question, typed)
    if quant == outline.format and (engine not in SERVING_ENGINES or _is_servable(outline)):
        return Candidate(outline, engine)
    if outline.headers is None:
        raise BadInput(
            f"Only the {outline.format} sizes of {outline.name} are known. Name its files or its hub id."
        )
    return Candidate(outline_of(outline.name, outline.headers, resize)._replace(format=quant), engine)


def _usual_formats(question: FitQuestion, name: str) -> Sequence[str]:
    """A built-in shape's formats on the engine asked for, the most usual first."""
    design = DESIGNS[name]
    if _server_for(question):
        smaller = dict.fromkeys((design.released_as, "FP8", "AWQ"))
        return ["MXFP4"] if design.usual_quant == "MXFP4" else list(smaller)
    if question.engine and "GGUF" not in _estimated_engine(question.engine).formats:
        return [_estimated_engine(question.engine).usual_quant]
    return ["MXFP4"] if design.usual_quant == "MXFP4" else [design.usual_quant, "Q8_0"]


def _as_stored(question: FitQuestion, outline: Outline) -> Candidate:
    engine = _server_for(question)
    if engine and _is_servable(outline):
        _check_cache(question, engine)
        return Candidate(outline, engine)
    if engine and question.engine:
        raise _unserved(engine, f"this {outline.format} file")
    return Candidate(outline, _local_engine(question, outline.format))


def named_model(question: FitQuestion, read: Callable[[str], Outline]) -> list[Candidate]:
    """The model in each of the formats asked for."""
    model, quants = os.fspath(question.model or ""), question.quant
    stem, _, suffix = model.partition(":")
    if built_in_name(stem) and served_name(suffix):
        model, quants = stem, quants or [suffix]
    try:
        outline = read(model)
    except BadInput as error:
        if not quants:
            raise
        # A repository of several GGUF files or EXL2 branches has the real sizes of each.
        try:
            outlines = [read(f"{model}:{quant}") for quant in quants]
        except Problem:
            raise error from None
        return [_as_stored(question, each) for each in outlines]
    if not quants and built_in_name(model) == outline.name:
        quants = _usual_formats(question, outline.name)[:1]
    candidates = [_in_format(question, outline, quant) for quant in quants] or [_as_stored(question, outline)]
    return list({each.outline.format: each for each in candidates}.values())


def best_known_models(question: FitQuestion) -> Iterator[Candidate]:
    for name in BEST_KNOWN:
        header = design_header(DESIGNS[name])
        formats = [_format_for(question, typed) for typed in question.quant or _usual_formats(question, name)]
        for quant, resize, engine in {each[0]: each for each in formats}.values():
            yield Candidate(outline_of(name, header, resize)._replace(format=quant), engine)
