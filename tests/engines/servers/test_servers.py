"""Servers as models, against stand-ins. Each trap of the wire formats has a test."""

import asyncio
import json
import signal
import subprocess
from itertools import pairwise
from statistics import median

import pytest

from benchmarks.gpu_check.bench import wait_until
from gputop_llm.core.address import is_address, parse_address
from gputop_llm.core.commands import KEY_VARIABLE, Settings
from gputop_llm.core.errors import Problem
from gputop_llm.engines.servers.completions import Completions
from gputop_llm.engines.servers.dialect import Ask, Served
from gputop_llm.engines.servers.reply import Reply
from gputop_llm.sensors import http
from tests.standins.servers import OWNERS, WORDS, Server, delta, event, line, script, usage
from tests.support import PROGRAM, cli, cli_json, token_times

KINDS = [*OWNERS, "openai"]
KEY = "sk-0123456789abcdef"
DONE = event("[DONE]")
ROOFS = ["--bandwidth", 50, "--tflops", 1]


def ask(server, *arguments, status=0, tokens=30):
    address = server if isinstance(server, str) else server.address
    return cli_json("run", address, "-p", "one two three", "--max-tokens", tokens, *arguments, status=status)


def replying(steps, kind="openai", *arguments, status=0):
    with Server(kind) as server:
        server.reply = lambda body: steps
        return ask(server, *arguments, status=status)


def spaced(*parts, gap=0.02):
    return [step for part in parts for step in (gap, part)]


@pytest.mark.parametrize(
    ("typed", "api"),
    [
        ("localhost:8000", "http://localhost:8000/v1"),
        (" LOCALHOST:8000/v1/ ", "http://localhost:8000/v1"),
        (":8000", "http://localhost:8000/v1"),
        ("0.0.0.0:8000/", "http://127.0.0.1:8000/v1"),
        ("[::1]:8000/v1/chat/completions", "http://[::1]:8000/v1"),
        ("gpu-box:11434/api/chat", "http://gpu-box:11434/v1"),
        ("https://example.org/llm/v1", "https://example.org/llm/v1"),
        ("example.org/v1", "https://example.org/v1"),
        ("http://example.org/v2/openai/chat/completions", "http://example.org/v2/openai"),
    ],
)
def test_addresses_as_people_type_them(typed, api):
    assert is_address(typed) and parse_address(typed).api == api


@pytest.mark.parametrize(
    "typed", ["owner/name", "owner/name:40", "m.gguf:Q4_0", "https://huggingface.co/a/b", "model:4"]
)
def test_a_model_is_no_address(typed):
    assert not is_address(typed)


@pytest.mark.parametrize("kind", KINDS)
def test_each_server_is_recognised_and_timed(kind, tmp_path):
    """Also the role-only chunk, the ping and the late usage chunk: none of them is timed."""
    with Server(kind) as server:
        result = ask(f"{server.address}/v1/", "--record", tmp_path / "r")
    assert (result["model"]["engine"], result["prompt_tokens"], result["generated_tokens"]) == (kind, 8, 30)
    assert result["text"] == "".join((WORDS * 4)[:30]) and not result["estimated"]
    stamps = token_times(tmp_path / "r")
    lags = [stamp - left for left, stamp in zip(server.word_times, stamps, strict=True)]
    assert min(lags) >= 0 and median(lags) < 0.05
    assert result["ttft_s"] >= 0.06 and result["decode"]["tok_s"] == pytest.approx(
        29 / (stamps[-1] - stamps[0])
    )
    assert result["server"]["decode_tok_s"] == (
        None if kind in ("vllm", "sglang", "openai") else pytest.approx(100)
    )
    assert result["decode"]["bound"] == "unknown" and "--shape" in result["decode"]["advice"]
    assert len(server.generations) == 1 and not any("health" in path for path, *_ in server.asked)
    assert cli_json("replay", tmp_path / "r") == result


async def complete(server, kind, raw=False):
    client, said = http.Http(None, None, ""), []
    reply = Reply(client.quoted, lambda t, text, count, reasoning: said.append(text))
    request = Ask("a b", [{"role": "user", "content": "a b"}], Settings(4, raw=raw))
    try:
        await Completions(client, parse_address(server.address), 5).complete(
            Served(kind, "tiny"), request, reply
        )
    finally:
        await client.close()
    return "".join(said), reply.generated, reply.finish


@pytest.mark.parametrize("kind", KINDS)
async def test_a_stream_split_at_every_byte(kind):
    def whole(body):
        return b"".join(step for step in script(kind, body) if isinstance(step, bytes))

    with Server(kind) as server:
        server.reply = lambda body: spaced(*(bytes([byte]) for byte in whole(body)), gap=0.0003)
        assert await complete(server, kind) == ("".join(WORDS[:4]), 4, "length")


@pytest.mark.parametrize(("end", "space"), [("\n", " "), ("\r\n", " "), ("\r", " "), ("\n", "")])
async def test_line_ends_cut_in_two_anywhere(end, space):
    parts = (delta(content="é\u2028"), delta(content="🦙"), delta("stop"), "[DONE]")
    whole = f":{end}".encode() + b"".join(event(part, end, space) for part in parts)
    with Server() as server:
        for cut in range(1, len(whole)):
            server.reply = lambda body, cut=cut: [whole[:cut], 0.001, whole[cut:]]
            assert await complete(server, "openai") == ("é\u2028🦙", 2, "stop")


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_counts_and_is_shown_apart(field):
    if field == "thinking":
        last = line({"done": True, "done_reason": "length", "eval_count": 3})
        kind, steps = "ollama", [*spaced(*[line({"message": {"content": "", field: "hm "}})] * 3), last]
    else:
        kind, steps = (
            "openai",
            [*spaced(*[event(delta(**{field: "hm "}))] * 3), event(delta("length") | usage(9, 3)), DONE],
        )
    result = replying(steps, kind)
    assert (result["text"], result["reasoning"], result["generated_tokens"]) == ("", "hm hm hm ", 3)
    assert result["decode"]["tokens"] == 2


def test_reasoning_goes_to_stderr_and_a_tool_call_is_output():
    call = delta(tool_calls=[{"function": {"name": "f", "arguments": "{}"}}])
    with Server() as server:
        server.reply = lambda body: spaced(
            event(delta(reasoning="hm\x1b[2J")), event(call), event(delta("tool_calls")), DONE
        )
        done = cli("run", server.address, "-p", "x")
    assert (
        done.stdout == "f{}\n"
        and "reasoning: hm" in done.stderr
        and "\x1b" not in done.stderr
        and "~2 out" in done.stderr
    )


@pytest.mark.slow
def test_chunks_are_not_tokens():
    chunks = spaced(*[event(delta(content="a b c d "))] * 5)
    guessed = replying([*chunks, event(delta("length")), DONE])
    assert guessed["estimated"] and guessed["decode"]["estimated"]
    assert (guessed["generated_tokens"], guessed["prompt_tokens"], guessed["prefill"]["tok_s"]) == (
        5,
        None,
        None,
    )
    corrected = replying([*chunks, event(delta("length") | usage(9, 20)), DONE])
    assert (corrected["generated_tokens"], corrected["decode"]["tokens"], corrected["estimated"]) == (
        20,
        16,
        False,
    )
    running = spaced(*(event(delta(content="a b c d ") | usage(9, 4 * n)) for n in range(1, 6)))
    assert replying([*running, event(delta("length")), DONE], "vllm")["decode"]["tokens"] == 16


def test_a_stop_token_is_counted_but_has_no_time():
    result = replying([*spaced(*[event(delta(content="a"))] * 3), event(delta("stop") | usage(9, 4)), DONE])
    assert (result["generated_tokens"], result["decode"]["tokens"]) == (4, 2)


@pytest.mark.parametrize(
    ("kind", "ending", "words"),
    [
        ("vllm", [event({"error": {"message": "KV cache is full"}}), DONE], "KV cache is full"),
        ("llama-server", [event({"error": "slot died"})], "slot died"),
        ("ollama", [line({"error": "runner stopped"})], "runner stopped"),
        ("openai", [None], "was cut"),
        ("openai", [event(delta()), DONE], "no finish reason"),
        ("sglang", [event(delta("abort")), DONE], "ended the request early"),
        ("openai", [event("{nonsense")], "not a completion chunk"),
        ("openai", [b"data: " + b"x" * 2**21], "chunk of over 1 MiB"),
        ("openai", spaced(*[b": ping\n\n"] * 50, gap=0.1), "timed out after 1 s"),
    ],
    ids=range(9),
)
def test_a_failed_stream_keeps_its_text_but_is_no_result(kind, ending, words):
    word = line({"message": {"content": "a"}}) if kind == "ollama" else event(delta(content="a"))
    result = replying([*spaced(word, word, word), 0.05, *ending], kind, "--timeout", 1, status=1)
    assert words in result["error"] and (result["text"], result["finish_reason"]) == ("aaa", "error")
    assert (result["decode"]["tok_s"], result["ttft_s"], result["time_per_token"]) == (None, None, None)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rate"), [("vllm", None), ("llama-server", 100)])
def test_a_buffering_proxy(kind, rate):
    with Server(kind) as server:
        server.reply = lambda body: [
            0.2,
            b"".join(step for step in script(kind, body) if isinstance(step, bytes)),
        ]
        result = ask(server)
        row = cli_json("bench", server.address, "--batch", 2, "--repeat", 1)["rows"][0]
    assert (result["ttft_s"], result["decode"]["tok_s"]) == (None, rate and pytest.approx(rate))
    assert (row["ttft_s"], row["decode"]["tok_s"]) == (None, None) and "burst" in row["warnings"][0]


@pytest.mark.slow
def test_cached_tokens_never_inflate_the_prefill_rate():
    with Server("llama-server") as server:
        server.reply = lambda body: script("llama-server", body, cached=6)
        assert ask(server)["prefill"]["tok_s"] == pytest.approx(2 / 0.05)
        assert server.generations[0]["cache_prompt"] is False
    with Server("ollama") as server:
        prefill = ask(server)["prefill"]
        assert prefill["tok_s"] is None and "At most 160 tok/s" in prefill["note"]


def test_a_strict_server_with_only_plain_completions():
    with Server() as server:
        server.endpoints = {"/v1/completions"}
        server.reply = lambda body: (
            (400, {"error": "unknown field"}) if "stream_options" in body else script("openai", body)
        )
        assert ask(server, tokens=5)["generated_tokens"] == 5
        server.reply = lambda body: (
            {"choices": [{"text": "all at once", "finish_reason": "stop"}]} | usage(3, 9)
        )
        result = ask(server)
    assert (result["text"], result["generated_tokens"], result["decode"]["tok_s"]) == ("all at once", 9, None)


@pytest.mark.slow
def test_choosing_among_several_models():
    with Server("vllm", ("a", "b")) as server:
        assert "one of: a, b" in ask(server, status=2)["error"]
        assert "no model 'c'" in ask(server, "--model", "c", status=2)["error"]
        assert not server.generations
        lanes = cli_json("race", server.address, "--model", "b,a", "--max-tokens", 5)["lanes"]
    assert [body["model"] for body in server.generations] == [lane["label"] for lane in lanes] == ["b", "a"]
    assert lanes[1]["quality"]["kl_mean"] is None and "no logits" in lanes[1]["quality"]["missing"]
    with Server("tabbyapi", ("unloaded", "loaded")) as server:
        assert ask(server, tokens=2)["model"]["name"] == "loaded"


@pytest.mark.slow
def test_a_tunnel_gets_no_local_reading_or_roof(smol, monkeypatch):
    """The test process listens on this machine, as ssh would, beside a busy GPU."""
    monkeypatch.setenv("STANDIN_GPUS", "h100")
    with Server("vllm") as server:
        unknown, given = (
            ask(server, "--shape", smol, tokens=90),
            ask(server, "--shape", smol, *ROOFS, tokens=90),
        )
    assert unknown["model"]["parameters"] == 134_515_008 and not unknown["server"]["local"]
    assert (unknown["decode"]["bound"], unknown["decode"]["counters"], unknown["decode"]["power_w"]) == (
        "unknown",
        None,
        None,
    )
    assert [(device["kind"], device["reading"]) for device in unknown["devices"]] == [("remote", None)]
    assert (given["decode"]["bound"], given["decode"]["roofs"]) == ("memory", "given")


@pytest.mark.slow
def test_a_server_on_our_gpu_gets_its_readings(smol, monkeypatch, tmp_path):
    import os

    monkeypatch.setenv("STANDIN_GPUS", "h100")
    monkeypatch.setenv("STANDIN_WORKER_FILE", str(tmp_path / "pid"))
    (tmp_path / "pid").write_text(str(os.getpid()))
    with Server("vllm") as server:
        result = ask(server, "--shape", smol, tokens=90)
    assert (
        result["server"]["local"] and result["decode"]["roofs"] == "nominal" and result["decode"]["power_w"]
    )
    assert result["devices"][0]["name"].startswith("H100")


def test_a_refused_connection_and_a_model_still_loading():
    with Server("llama-server") as server:
        server.pages["/v1/models"] = (503, {"error": {"message": "Loading model"}})
        assert "still loading" in ask(server, status=1)["error"]
    assert "refused the connection" in ask(server, status=1)["error"]


@pytest.mark.slow
def test_the_key_is_sent_and_never_shown(monkeypatch, tmp_path):
    (tmp_path / "key").write_text(f"{KEY}\r\n", "utf-16")
    with Server("vllm") as server, Server("vllm") as other:
        server.key = KEY
        assert "needs a key" in ask(server, status=1)["error"]
        monkeypatch.setenv(KEY_VARIABLE, KEY + "x")
        outputs = [ask(server, "--record", tmp_path / "0", status=1)]
        assert "refused the key" in outputs[0]["error"]
        replies = [
            (0, spaced(event(delta(content=KEY)), event(delta("stop")))),
            (1, [event({"error": f"bad {KEY}"})]),
            (1, (500, f"{'x' * 295}{KEY}")),
            (1, (307, "", {"Location": f"http://{other.address}/v1/chat/completions?key={KEY}"})),
        ]
        for position, (status, reply) in enumerate(replies, 1):
            server.reply = lambda body, reply=reply: reply
            outputs.append(
                ask(
                    server,
                    "--api-key-file",
                    tmp_path / "key",
                    "--record",
                    tmp_path / str(position),
                    status=status,
                )
            )
        assert "redirects to" in outputs[-1]["error"] and not other.asked
        for typed in (
            [f"http://me:{KEY}@{server.address}"],
            [f"{server.address}?key={KEY}"],
            [server.address, "--api-key", KEY],
            [server.address, "--api-key-file", KEY],
        ):
            outputs.append(cli_json("run", *typed, "-p", "x", status=2))
    assert KEY[:5] not in json.dumps(outputs) + "".join((tmp_path / str(n)).read_text() for n in range(5))


@pytest.mark.slow
def test_tls_is_verified(tmp_path):
    pem = tmp_path / "server.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", pem, "-out", pem, *subject],
        capture_output=True,
        check=True,
    )
    with Server("vllm", certificate=pem) as server:
        url = f"https://{server.address}"
        assert "--ca-file" in ask(url, status=1)["error"] and not server.asked
        assert ask(url, "--ca-file", pem, tokens=2)["generated_tokens"] == 2
        assert "PEM certificate" in ask(url, "--ca-file", __file__, status=2)["error"]


async def test_a_reply_has_a_size_limit_and_a_timeout(monkeypatch):
    monkeypatch.setattr(http, "MAX_REPLY_BYTES", 1000)
    monkeypatch.setattr(http, "QUERY_TIMEOUT_S", 0.2)
    client = http.Http(None, None, "")
    with Server() as server:
        server.pages |= {"/big": "x" * 2000, "/slow": lambda: asyncio.run(asyncio.sleep(1))}
        for page, words in (("big", "the most that is read"), ("slow", "timed out")):
            with pytest.raises(Problem, match=words):
                await client.text(f"http://{server.address}/{page}")
    await client.close()


def test_an_interrupt_stops_the_request():
    with Server("vllm") as server:
        command = [*PROGRAM, "run", server.address, "-p", "x", "--max-tokens", "9000", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert wait_until(lambda: server.generations, 30)
            process.send_signal(signal.SIGINT)
            assert json.loads(process.stdout.read())["finish_reason"] == "cancelled"
    assert process.returncode == 130


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_bench_sends_concurrent_fresh_requests_of_exact_length(kind):
    with Server(kind) as server:
        sweep = ["--prompt-tokens", 40, "--gen-tokens", 20, "--batch", 4, "--repeat", 2]
        (row,) = cli_json("bench", server.address, *sweep)["rows"]
    assert (row["prefilled_tokens"], row["generated_tokens"], row["peak_memory_bytes"]) == (40, 20, None)
    assert row["decode"]["tok_s"] > 2.5 * row["decode"]["tok_s_per_stream"]
    timed = server.generations[-8:]
    assert len({(body.get("prompt") or body["messages"][0]["content"]).split()[0] for body in timed}) == 8
    forcing = {"tabbyapi": {"min_tokens": 20, "loop_detect_window": 0}, "ollama": {}}.get(
        kind, {"ignore_eos": True}
    )
    assert all(forcing.items() <= body.items() for body in timed)


@pytest.mark.slow
def test_early_ends_are_flagged_and_failed_requests_left_out():
    with Server("vllm") as server:
        replies = iter(range(99))
        server.reply = lambda body: (
            (500, "boom")
            if body["max_tokens"] == 20 and next(replies) == 0
            else script("vllm", body, count=10)
        )
        (row,) = cli_json("bench", server.address, "--gen-tokens", 20, "--batch", 3, "--repeat", 1)["rows"]
        assert "came short" in cli("run", server.address, "-p", "x", "--ignore-eos").stderr
    assert (row["failed_requests"], row["ttft"]["count"], row["generated_tokens"]) == (1, 2, 10)
    assert "boom" in row["warnings"][0] and "2 of 2 ended early" in row["warnings"][1]


@pytest.mark.slow
def test_poisson_arrivals_and_goodput(tmp_path):
    with Server("vllm") as server:
        slow = iter(range(999))
        server.reply = lambda body: [0.6 * (next(slow) % 2), *script("vllm", body)]
        load = ["--rate", 50, "--requests", 100, "--gen-tokens", 5, "--repeat", 1, "--max-ttft", "500ms"]
        (row,) = cli_json("bench", server.address, *load, "--record", tmp_path / "r")["rows"]
    assert row["goodput_per_s"] == pytest.approx(row["requests_per_s"] / 2)
    (trial,) = (
        json.loads(text) for text in (tmp_path / "r").read_text().splitlines() if '"Measured"' in text
    )
    gaps = sorted(b["sent_t"] - a["sent_t"] for a, b in pairwise(trial["streams"]))
    assert 0.012 < sum(gaps) / 99 < 0.032 and gaps[90] > 4 * gaps[10]
    assert "need a server" in cli_json("bench", "a/b", "--rate", 1, status=2)["error"]
