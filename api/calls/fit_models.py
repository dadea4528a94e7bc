"""The models that `fit` is asked about: each in its formats, with the engine that would run it."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

from gputop_llm.core.engines import ENGINES, EngineSpec, engines_that_run
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.fit.footprint import FitEngine
from gputop_llm.core.fit.serving_memory import SERVING_ENGINES
from gputop_llm.models.built_in import BEST_KNOWN, DESIGNS, built_in_name, design_header
from gputop_llm.models.formats.quantized_sizes import GGUF_QUANTS, parse_quant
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
    is_about_serving = question.users or question.kv == "fp8" or question.memory_share
    implied = name in _ONLY_SERVED or (is_about_serving and (name or not quant))
    return "vllm" if implied and not question.engine else None


def _served_format(question: FitQuestion, engine: str, typed: str) -> str:
    name = served_name(typed)
    if name is None:
        raise BadInput(f"{engine} does not run {typed} here. Give --quant with one of: {_SERVED}.")
    if question.kv not in ("f16", "fp8"):
        raise BadInput(f"{engine} has no {question.kv} cache. Give --kv fp8 or f16.")
    return name


def _in_format(question: FitQuestion, outline: Outline, typed: str) -> Candidate:
    """`outline` needs only its name and headers, unless it is in that format already."""
    engine = _server_for(question, typed)
    if engine:
        quant = _served_format(question, engine, typed)
        resize = served_resize(quant)
    else:
        quant, resize = parse_quant(typed)
        engine = _local_engine(question, quant)
    # A GGUF's MXFP4 has Q8_0 beside the experts, where a served one has BF16.
    is_sized_so = quant == outline.format and (quant != "MXFP4" or engine not in SERVING_ENGINES)
    if is_sized_so or (quant == outline.format and not _is_gguf(outline)):
        return Candidate(outline, engine)
    if outline.headers is None:
        raise BadInput(
            f"Only the {outline.format} sizes of {outline.name} are known. Name its files or its hub id."
        )
    return Candidate(outline_of(outline.name, outline.headers, resize)._replace(format=quant), engine)


def _is_gguf(outline: Outline) -> bool:
    from gputop_llm.models.formats.gguf_header import GgufHeader

    return isinstance(outline.headers, GgufHeader)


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
    is_local_format = outline.format.endswith("bpw") or outline.format == "EXL2"
    is_local_format |= not served_name(outline.format) and outline.format in GGUF_QUANTS
    is_local_format |= _is_gguf(outline) and outline.format not in ("F16", "BF16")
    engine = _server_for(question)
    if not engine or (is_local_format and not question.engine):
        return Candidate(outline, _local_engine(question, outline.format))
    _served_format(question, engine, f"{outline.format} files" if is_local_format else "BF16")
    return Candidate(outline, engine)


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
        outline = outline_of(name, design_header(DESIGNS[name]))
        for quant in dict.fromkeys(question.quant or _usual_formats(question, name)):
            yield _in_format(question, outline, quant)
