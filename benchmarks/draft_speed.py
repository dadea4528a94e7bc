"""The targets for speculation: n-grams gain on a copying task, and cost next to nothing on prose."""

from collections.abc import Iterator
from functools import partial

from benchmarks.contenders import MODEL, model_file
from benchmarks.gpu_check.bench import settled
from benchmarks.ratios import Result, against, median_ratio
from gputop_llm.core.commands import Load, Sampling, Settings
from gputop_llm.runtime.chat import ChatSession

COPYING = """Repeat this code exactly, with no comment:

def read_settings(path):
    with open(path, encoding="utf-8") as file:
        lines = [line.strip() for line in file if line.strip()]
    settings = {}
    for line in lines:
        key, _, value = line.partition("=")
        settings[key.strip().lower()] = value.strip()
    return settings
"""
PROSE = (
    "Explain why the sky is blue, and why sunsets are red.",
    "Write a short story about a lighthouse keeper.",
    "What caused the fall of the Western Roman Empire?",
)
_TOKENS = 64
_COPYING_TURNS = 3


def _session(draft: str | None, threads: int) -> ChatSession:
    model = str(model_file(MODEL, "F16"))
    load = Load(model, "llamacpp", 1024, threads, measure="never", draft=draft)
    return ChatSession(load, Settings(_TOKENS, Sampling(temperature=0)), 1)


def _rate(session: ChatSession, prompt: str, answers: set[str]) -> float:
    session.clear()
    session.ask(prompt)
    run = settled(session).run
    assert run and run.decode.tok_s
    answers.add(run.answer)
    return run.decode.tok_s


def drafting(threads: int, _: int) -> Iterator[Result]:
    with _session(None, threads) as plain, _session("ngram", threads) as drafted:
        for session in (plain, drafted):
            session.load(str(model_file(MODEL, "F16")))
            settled(session)
        answers: set[str] = set()

        def ratios(prompt: str, turns: int) -> list[float]:
            return against(
                partial(_rate, plain, prompt, answers), partial(_rate, drafted, prompt, answers), turns
            )

        yield median_ratio("n-grams / plain, copying", ratios(COPYING, _COPYING_TURNS), 1.5)
        yield median_ratio(
            "n-grams / plain, prose", [each for text in PROSE for each in ratios(text, 3)], 0.97
        )
    prompts = 1 + len(PROSE)
    yield Result(
        "different greedy answers",
        f"{len(answers)} to {prompts} prompts",
        "one each",
        len(answers) == prompts,
    )
