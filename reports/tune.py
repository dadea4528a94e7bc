"""A search for settings as JSON, Markdown and plain text. Programs rely on the keys: add, never rename."""

import textwrap

import msgspec

from gputop_llm.core.commands import Load
from gputop_llm.core.folds.tune import TuneSnapshot, Turns
from gputop_llm.core.model import ModelInfo
from gputop_llm.reports.formats import (
    UNLIMITED_WIDTH,
    Json,
    aligned,
    json_text,
    markdown_fenced,
    markdown_inline,
    markdown_table,
)
from gputop_llm.reports.run_json import model_json
from gputop_llm.reports.words import tune as words
from gputop_llm.reports.words.tune_commands import SETTINGS, run_command, server_command

SUFFIXES = (".json", ".md")


def _settings(load: Load, first: ModelInfo | None) -> Json:
    """The keywords of `gputop_llm.run`, with the defaults that were in force spelled out."""
    given: Json = {name: getattr(load, name) for name in ("model", "engine", *SETTINGS)}
    if first:
        threads = load.threads or first.threads
        given |= {"engine": first.engine, "context": first.context, "threads": threads}
        given |= {
            "prefill_threads": load.prefill_threads or threads,
            "chunk": load.chunk or first.prefill_chunk,
        }
    return given


def _rates(turns: Turns) -> Json:
    decode, prefill = turns.mean("decode"), turns.mean("prefill")
    return {
        "decode_tok_s": decode.value,
        "prefill_tok_s": prefill.value,
        "decode_tok_s_stdev": decode.stdev,
        "prefill_tok_s_stdev": prefill.stdev,
        "turns": len(turns.decode),
    }


def _choice(tune: TuneSnapshot, index: int) -> Json:
    contender = tune.contenders[index]
    return {
        "settings": _settings(contender.load, tune.model),
        **_rates(words.quoted_turns(contender)),
        "measured_afresh": bool(contender.proof.decode),
        "kl": contender.kl,
        "command": run_command(contender.load),
        "llama_server_command": server_command(tune, index),
        "error": contender.error,
    }


def _trial(tune: TuneSnapshot, index: int) -> Json:
    contender = tune.contenders[index]
    return {
        "label": words.label(tune, index),
        "settings": _settings(contender.load, tune.model),
        **_rates(contender.search),
        "against": contender.against,
        "judged_by": contender.phase,
        "ratio": contender.ratio,
        "outcome": contender.outcome,
        "kl": contender.kl,
        "error": contender.error,
    }


def tune_json(tune: TuneSnapshot) -> Json:
    goal, start = tune.goal, tune.start
    cell = msgspec.structs.asdict(tune.cell) if tune.cell else {}
    return {
        "kind": "tune",
        "model": model_json(tune.model, start.load.model if start else None),
        "job": {
            "aim": goal.aim,
            "context": tune.model and tune.model.context,
            "depth": goal.depth,
            "batch": goal.batch,
            "prompt_tokens": None if goal.own_prompt else cell.get("prompt_tokens"),
            "gen_tokens": cell.get("gen_tokens"),
            "budget_s": goal.budget_s,
            "max_kl": goal.max_kl,
        },
        "baseline": _choice(tune, 0) if tune.contenders else None,
        "best": None if tune.best is None else _choice(tune, tune.best),
        "gain": words.gain(tune),
        "trials": [_trial(tune, index) for index in range(len(tune.contenders))],
        "skipped": [
            {"setting": skip.knob, "reason": words.skip_reason(skip.reason)} for skip in tune.skipped
        ],
        "conclusion": words.conclusion(tune),
        "seconds": tune.spent_s,
        "program_version": start and start.program_version,
        "date": start and start.date,
        "interrupted": tune.stopped,
        "error": tune.failure and tune.failure.message,
    }


def _markdown(tune: TuneSnapshot) -> str:
    def bullets(lines: list[str]) -> str:
        return "\n".join(f"- {markdown_inline(line)}" for line in lines)

    parts = [
        "# Fastest settings",
        markdown_inline(f"{words.headline(tune)}. {words.job(tune)}."),
        bullets(words.conclusion(tune)),
        *map(markdown_fenced, words.commands(tune)),
        "## Contenders",
        markdown_table(words.table(tune), 3),
        bullets(words.remarks(tune)),
        markdown_table([["figure", "meaning"], *words.TERMS], 2),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def tune_file(tune: TuneSnapshot, suffix: str) -> str:
    return json_text(tune_json(tune)) + "\n" if suffix == ".json" else _markdown(tune)


def tune_text(tune: TuneSnapshot, width: int = UNLIMITED_WIDTH) -> str:
    """The commands come last and are never wrapped, so that they can be pasted."""
    if tune.best is None:
        return ""

    def wrapped(sentences: list[str]) -> str:
        return "\n".join(textwrap.fill(each, max(width, 40), break_on_hyphens=False) for each in sentences)

    parts = [
        f"{words.headline(tune)}\n{words.job(tune)}",
        "\n".join(aligned(words.table(tune), 3)),
        wrapped(words.remarks(tune)),
        wrapped(words.conclusion(tune)),
        *words.commands(tune),
    ]
    return "\n\n".join(filter(None, parts))
