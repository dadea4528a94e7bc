"""Speculation in the real llama.cpp, the real exllamav2 package and the real llama-server."""

import json
import os
import threading
from pathlib import Path

import pytest

from benchmarks.draft_speed import COPYING
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load, Sampling, Settings
from gputop_llm.core.errors import BadInput
from gputop_llm.core.folds.run_tally import RunTally
from gputop_llm.core.model import ModelInfo
from gputop_llm.engines.drafting.pairing import check_headers, check_vocabularies
from gputop_llm.engines.llamacpp.files import gguf_file
from gputop_llm.engines.local.loading import load_model
from gputop_llm.models.locate import locate_local
from gputop_llm.models.spec import LocalSpec
from gputop_llm.requests.race import Lanes, plan_race
from gputop_llm.tui.widgets.accepted_text import ACCEPTED, marked_rows
from gputop_llm.tui.widgets.wrapping import Wrapper
from tests import engine_process
from tests.engine_process import UNPAGED, nothing
from tests.support import GREEDY, cli_json, run, variant
from tests.tiny_models import write_tiny

PROMPT = list(range(100, 350))


def steps_of(engine, count, sampling=GREEDY, prompt=PROMPT, reuse=False):
    return list(engine.generate(prompt, Settings(count, sampling, ignore_eos=True), reuse, threading.Event()))


def totals_of(steps):
    return [step.totals for step in steps if isinstance(step, ev.Speculated)][-1]


def folded(info, steps):
    tally = RunTally(1, info, None, "", ev.RunStarted(0, len(PROMPT)))
    for step in steps:
        if isinstance(step, ev.Token):
            tally.token(step)
    tally.speculation = totals_of(steps)
    return tally.view("length")


def llama(folder, **options):
    return load_model(Load(str(folder), "llamacpp", 512, 1, measure="never", **options), nothing, nothing)


def with_a_poor_drafter(engine):
    """Spoil each draft's last token on every other pass, so that rewinding is tested too."""
    propose, calls = engine._speculator.propose, []

    def spoiled(left):
        calls.append(draft := propose(left))
        return [*draft[:-1], 77] if draft and len(calls) % 2 else draft

    engine._speculator.propose = spoiled
    return engine


@pytest.mark.slow
def test_llamacpp_keeps_the_plain_tokens_and_counts_the_draft_model(toy):
    plain, drafted = llama(toy()), with_a_poor_drafter(llama(toy(), draft=str(toy()), draft_tokens=3))
    for sampling in (Sampling(seed=3, top_k=2, repeat_penalty=1.3), GREEDY):
        steps_of(plain, 24, sampling)
        steps = steps_of(drafted, 24, sampling)
        assert drafted.last_run == plain.last_run
    totals = totals_of(steps)
    assert (
        0 < totals.accepted < totals.drafted == totals.draft_passes and totals.passes + totals.accepted == 23
    )
    assert drafted._cached == (PROMPT + drafted.last_run[1])[:-1]

    # The draft model is the model itself, so each of its passes reads as much.
    work, shape = folded(drafted.info, steps).decode.demand.work, drafted.info.shape
    assert work.weight_bytes == pytest.approx((totals.passes + totals.draft_passes) * shape.multiplied.bytes)
    positions = totals.passes + totals.drafted + totals.draft_positions
    assert work.matrix_flops == pytest.approx(2 * positions * shape.multiplied.matrix_parameters)


def exllama_answers(folder):
    """Answers that cross a page and end on the context's last token, and a second turn on that cache."""
    plain = engine_process.load(folder)
    drafted = with_a_poor_drafter(engine_process.load(folder, draft=str(folder), draft_tokens=9))
    answers = []
    for engine in (plain, drafted):
        steps = steps_of(engine, 30)
        first = engine.last_run[1]
        steps_of(engine, 12, prompt=(PROMPT + first + PROMPT)[:500], reuse=True)
        answers.append(first + engine.last_run[1])
    return answers, totals_of(steps), sum(isinstance(step, ev.Prefilled) for step in steps)


@pytest.mark.slow
@pytest.mark.parametrize("variables", [{}, UNPAGED], ids=["paged", "unpaged"])
def test_exllama_keeps_the_plain_tokens(on_standins, toy, variables):
    (plain, drafted), totals, prefills = on_standins(exllama_answers, toy("exl2", 8), **variables)
    assert drafted == plain and len(plain) == 42 and prefills == 1
    assert 0 < totals.accepted < totals.drafted and totals.passes + totals.accepted == 29


@pytest.mark.slow
def test_a_race_of_ngrams_against_plain_decoding(smol):
    flags = ["--draft", "ngram", "--draft-tokens", 4, "--no-quality", "-n", 32, "-t", 1, "-c", 512]
    race = cli_json("race", smol, "-p", COPYING, "--measure-roofs", "never", *flags)
    plain, drafted = race["lanes"]
    assert (plain["label"], plain["speculation"], drafted["label"]) == ("plain", None, "ngram")
    assert drafted["speculation"]["tokens_per_pass"] > 1.5
    assert "ngram wrote the same text as plain decoding." in race["conclusion"]


@pytest.mark.servers
@pytest.mark.parametrize("draft", ["ngram", "model"])
def test_llama_server_drafts(smol, monkeypatch, draft):
    monkeypatch.setenv("PATH", str(Path(".servers/llama.cpp/bin").absolute()), prepend=os.pathsep)
    flags = ["--engine", "llama-server", "--greedy", "-n", 32, "-t", 1]
    result = run(smol, *flags, "--draft", smol if draft == "model" else draft, prompt=COPYING)
    totals = result["speculation"]
    assert totals["drafter"] == draft and totals["tokens_per_pass"] > 1.3
    assert totals["passes"] + totals["accepted"] == result["generated_tokens"] - 1


@pytest.mark.slow
def test_what_cannot_work_is_refused_from_headers(toy, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    write_tiny(tmp_path / "other", packer=None)
    with pytest.raises(BadInput, match="its vocabulary has 259 tokens, not 49,152"):
        check_headers(Load(str(toy()), draft=str(tmp_path / "other")))
    with pytest.raises(BadInput, match="--draft takes ngram or a model"):
        check_headers(Load(str(toy()), draft="ngrams"))
    config = AutoConfig.for_model("mamba", vocab_size=64, hidden_size=32, num_hidden_layers=1)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "mamba")
    with pytest.raises(BadInput, match="mamba has recurrent layers"):
        check_headers(Load(str(tmp_path / "mamba"), draft="ngram"))


def test_a_vocabulary_of_the_same_size_must_have_the_same_tokens(toy, tmp_path):
    folder = locate_local(LocalSpec(toy(), None))
    file = locate_local(LocalSpec(gguf_file(folder, nothing), None))
    check_vocabularies(file, folder)
    tokenizer = json.loads((toy() / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {text: 49151 - token for text, token in tokenizer["model"]["vocab"].items()}
    other = variant(toy(), tmp_path / "reversed", files={"tokenizer.json": tokenizer})
    with pytest.raises(BadInput, match="49,152 of their 49,152 tokens differ"):
        check_vocabularies(file, locate_local(LocalSpec(other, None)))


def test_plain_decoding_is_always_a_races_first_lane():
    lanes = Lanes(["big"], draft=["ngram", "none", "a/small"], draft_tokens=3, no_quality=True)
    plan = plan_race(lanes, Load(""), Settings())
    assert plan.labels == ("plain", "ngram", "draft small")
    assert [(load.draft, load.draft_tokens) for load in plan.loads] == [
        (None, None),
        ("ngram", 3),
        ("a/small", 3),
    ]


def test_accepted_tokens_are_marked_wherever_the_rows_wrap():
    tally = RunTally(
        1, ModelInfo("m", "F16", "llamacpp", "", "", 512, None, ()), None, "", ev.RunStarted(0, 1)
    )
    passes = [["One"], [" two", "\r\n\tthree", " four"], [" five"], [" s\x1bx", " 七"]]
    for t, texts in enumerate(passes):
        for place, text in enumerate(texts):
            tally.token(ev.Token(t, text, same_pass=place > 0))
    turn, wrapper = tally.view().turn, Wrapper(10)
    wrapper.feed(turn.answer)
    rows = marked_rows(turn, wrapper.lines, 0, 9)
    assert ["".join(text for text, _ in row) for row in rows] == wrapper.lines
    assert [text for row in rows for text, style in row if style == ACCEPTED] == ["two", "three", "s\ufffdx"]
    assert marked_rows(turn, wrapper.lines, 1, 1) == rows[1:2]
