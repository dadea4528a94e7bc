"""Flags and commands as people type them."""

import json

import pytest

import gputop_llm
from gputop_llm.cli import bench, dashboard, fit, run
from gputop_llm.cli.main import main
from gputop_llm.core.errors import BadInput, InputNote


def parsed(command, line):
    return command.arguments().parse_words(["model", *line.split("|")])


@pytest.mark.parametrize("command", [run, dashboard])
@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--context|8,192", "context", 8192),
        ("--context|8 192", "context", 8192),
        ("--context|2K", "context", 2048),
        ("-c|1.5k", "context", 1536),
        ("--max-tokens|1k", "max_tokens", 1024),
        ("-n|7", "max_tokens", 7),
        ("-t|3", "threads", 3),
        ("-ngl|12", "gpu_layers", 12),
        ("-ngl|0", "gpu_layers", 0),
        ("-ngl|-1", "gpu_layers", None),
        ("--gpu-layers|-1", "gpu_layers", None),
        ("--gpu-layers|All", "gpu_layers", None),
        ("--engine|llama.cpp", "engine", "llamacpp"),
        ("--engine|Llama-CPP", "engine", "llamacpp"),
        ("--engine|llama_cpp_python", "engine", "llamacpp"),
        ("--engine|ExLlama", "engine", "exllamav2"),
        ("--measure-roofs|Never", "measure_roofs", "never"),
        ("--temperature|0,7", "temperature", 0.7),
        ("--bandwidth|1,008", "bandwidth", 1008),
    ],
)
def test_an_ordinary_spelling_is_read(command, line, name, value):
    args = parsed(command, line)
    assert getattr(args, name) == value
    assert not getattr(args, "once", False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--price|3090=1.500", "ambiguous. Write 1500, or 1.5000"),
        ("--hourly|1,125", "ambiguous. Write 1125, or 1.1250"),
        ("--context|8.192", "not a whole number"),
        ("--context|8,19", "not a whole number"),
        ("--engine|llama", "not one of"),
    ],
)
def test_a_doubtful_value_is_refused(line, message):
    with pytest.raises(BadInput, match=message):
        parsed(fit, line)


def test_a_price_that_is_not_in_doubt_is_read():
    args = parsed(fit, "--price|3090=$1,500|--price|1.50|--hourly|1.125")
    assert (args.price, args.hourly) == ([("3090", 1500), ("", 1.5)], [("", 1.125)])
    assert gputop_llm.fit("llama-3-8b", gpu="3090", price=1.125).rows[0].price_usd == 1.125


@pytest.mark.parametrize(
    ("typed", "cells", "joined"),
    [("8,192", [8, 192], 8192), ("16,384", [16, 384], 16384), ("512,1,500", [512, 1, 500], 1500)],
)
def test_a_list_that_may_be_one_number_says_how_it_was_read(typed, cells, joined):
    with pytest.warns(InputNote, match=f"write {joined}"):
        assert parsed(bench, f"--prompt-tokens|{typed}").prompt_tokens == cells


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_usual_list_gets_no_note():
    args = parsed(bench, "--prompt-tokens|64,128,512,2k|--depth|0,512|--batch|8,128")
    assert (args.prompt_tokens, args.depth, args.batch) == ([64, 128, 512, 2048], [0, 512], [8, 128])


def test_a_note_is_one_line_on_stderr(capsys, tmp_path):
    (cards := tmp_path / "cards.csv").write_text("name,Cost\nRTX 3090,700\n")
    assert main(["fit", "llama-3-8b", "--gpu", "3090", "--devices", str(cards), "--json"]) == 0
    output, errors = capsys.readouterr()
    assert json.loads(output)["rows"] and errors.count("note: ") == 1 and "'Cost' was not read" in errors


@pytest.mark.parametrize(("words", "usage"), [(["help"], "[MODEL]"), (["help", "bench"], "bench MODEL")])
def test_help_is_a_command_and_leads_with_examples(capsys, words, usage):
    with pytest.raises(SystemExit, match="0"):
        main(words)
    shown = capsys.readouterr().out
    assert shown.startswith(f"usage: gputop-llm {usage} [flags]\n")
    assert shown.index("examples:") < shown.index("--threads")


@pytest.mark.parametrize("words", [["bnech", "model"], ["Bench"], ["help", "bnech"]])
def test_a_mistyped_command_is_suggested(capsys, words):
    assert main(words) == 2
    assert "Did you mean `gputop-llm bench`?" in capsys.readouterr().err


def test_a_folder_named_like_a_command_is_still_a_model(capsys, monkeypatch, tmp_path):
    (tmp_path / "bnech").mkdir()
    monkeypatch.chdir(tmp_path)
    main(["bnech"])
    assert "needs a terminal" in capsys.readouterr().err
