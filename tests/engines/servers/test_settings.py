"""What is learnt of a server besides its traffic: its flags, its model's header, and what is loaded."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlparse

import msgspec
import pytest

from gputop_llm.core.address import parse_address
from gputop_llm.core.commands import Generate, Load, ServerOptions
from gputop_llm.engines.servers.describe import describe
from gputop_llm.engines.servers.dialect import Served
from gputop_llm.engines.servers.flags import from_words
from gputop_llm.engines.servers.kinds import dialect_of, identify, read_counters
from gputop_llm.sensors.http import Http
from tests.engines.servers.cases import CASES, scrapes
from tests.engines.servers.hosting import hosted
from tests.standins.servers import Server

SECRET = "hunter2-hunter2"


@contextmanager
def process_with(words, cwd=None, **env):
    command = [sys.executable, "-S", "-c", "print(flush=True);input()", *words]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=cwd, env=os.environ | env, **pipes) as process:
        process.stdout.readline()
        try:
            yield process.pid
        finally:
            process.stdin.write(b"\n")


def described(served, pid, **load):
    asked = Load("localhost:1", measure="never", server=ServerOptions(pid=pid), **load)
    return describe(parse_address(asked.model), served, asked, None, False, lambda *args: None)[0]


def flags_of(kind, line):
    return from_words(dialect_of(kind).known_flags, line.split())


def test_a_relative_path_and_a_quantized_cache(smol):
    served = Served("llama-server", "m", source=smol.name)
    variables = {"LLAMA_ARG_CACHE_TYPE_K": "q4_0", "LLAMA_ARG_CACHE_TYPE_V": "q8_0"}
    with process_with(["-ctk", "f16", "-ctk", "q8_0", "-ub", "128"], smol.parent, **variables) as pid:
        model, overridden = described(served, pid), described(served, pid, kv="q4")
    assert (model.kv_bytes_per_token, overridden.kv_bytes_per_token, model.prefill_chunk) == (
        12_240,
        6480,
        128,
    )


@pytest.mark.parametrize("kind", ["llama-server", "vllm", "sglang", "ollama", "openai"])
def test_no_secret_of_a_command_line_is_kept(kind):
    config = json.dumps({"method": "ngram", "hf_token": SECRET, "model": f"https://me:{SECRET}@host/m"})
    words = ["--api-key", SECRET, "--speculative-config", config, "-t", f"--hf-token={SECRET}", "--tp=2"]
    with process_with(words, LLAMA_API_KEY=SECRET, HF_TOKEN=SECRET) as pid:
        model = described(Served(kind, "m"), pid)
    assert model.server.flags and SECRET not in msgspec.json.encode(model).decode()
    assert model.server.drafter == ("ngram" if kind == "vllm" else None)


@pytest.mark.parametrize(
    ("kind", "line", "drafter", "offloads"),
    [
        ("llama-server", "-ngl 99 -ncmoe 0 --spec-type none", None, False),
        ("llama-server", "--spec-type ngram-simple,ngram-mod --n-cpu-moe 4", "ngram", True),
        ("llama-server", "-md small.gguf -ngl 20", "model", True),
        ("llama-server", "--spec-type draft-mtp -ot exps=CPU", "model", True),
        ("vllm", "--spec_method eagle3 --cpu-offload-gb=8", "model", True),
        ("sglang", "--speculative-algorithm NGRAM --cpu-offload-gb 0", "ngram", False),
    ],
)
def test_speculation_and_offload_are_read_from_flags(kind, line, drafter, offloads):
    dialect, flags = dialect_of(kind), flags_of(kind, line)
    assert (dialect.drafter(flags), dialect.offloads(flags, 30)) == (drafter, offloads)


def test_ollama_quantizes_its_cache_only_with_flash_attention():
    sizes = []
    for flash in ("1", "0"):
        with process_with([], OLLAMA_KV_CACHE_TYPE="q8_0", OLLAMA_FLASH_ATTENTION=flash) as pid:
            sizes.append(described(Served("ollama", "m"), pid).kv_element_bytes)
    assert sizes == [34 / 32, 2]


@pytest.mark.parametrize(
    ("kind", "path", "page", "size"),
    [
        ("vllm", "/metrics", scrapes("vllm-speculation")[0].replace('"auto"', '"fp8_e4m3"'), 1),
        (
            "sglang",
            "/server_info",
            {"kv_cache_dtype": "fp8_e5m2", "speculative_algorithm": "EAGLE", "api_key": SECRET},
            1,
        ),
        (
            "tabbyapi",
            "/v1/model",
            {"id": "tiny", "parameters": {"cache_mode": "8,4", "draft": {"id": "d"}}},
            6.5 / 8,
        ),
    ],
    ids=["vllm", "sglang", "tabbyapi"],
)
def test_pages_tell_the_cache_and_speculation(kind, path, page, size):
    with Server(kind) as server:
        server.pages[path] = page
        with hosted(server.address) as session:
            model = session.snapshot().model
    assert model.kv_element_bytes == size and model.server.drafter and SECRET not in repr(model)


async def look(server, asked=None):
    http, address = Http(None, None, ""), parse_address(server.address)
    try:
        served = await identify(http, address, asked)
        return served, await read_counters(http, address, served)
    finally:
        await http.close()


def paths(server):
    return {urlparse(path).path for path, *_ in server.asked}


@contextmanager
def router():
    pages = json.loads((CASES / "llama-router.json").read_text())
    not_loaded = 400, pages["/slots?model=large&autoload=false"]
    with Server("llama-server") as server:
        server.pages |= pages | {"/props?model=large&autoload=false": not_loaded}
        yield server


@pytest.mark.parametrize(
    ("asked", "model", "state"),
    [(None, "small", "asleep"), ("small", "small", "asleep"), ("large", "large", "not loaded")],
)
async def test_watching_a_router_wakes_nothing(asked, model, state):
    with router() as server:
        served, counters = await look(server, asked)
    assert (served.model, served.source, served.unchosen) == (model, f"/models/{model}.gguf", None)
    assert state in counters.missing and paths(server) == {"/v1/models", "/props"}


@pytest.mark.parametrize("outcome", ["loaded", "unloaded"])
def test_a_routers_model_is_loaded_before_it_is_timed(outcome):
    with router() as server:
        listing, states = server.pages["/v1/models"], []

        def models():
            if states:
                listing["data"][0]["status"]["value"] = states.pop(0)
            return listing

        def load():
            states.extend(["loading", "loading", outcome])
            return {"success": True}

        server.pages |= {"/v1/models": models, "/models/load": load, "/tokenize": {"tokens": []}}
        server.reply = lambda body, reply=server.reply: (500, "too early") if states else reply(body)
        with hosted(server.address, model="large") as session:
            if outcome == "loaded":
                assert session.run().generated_tokens == 5 and "/models/load" in paths(server)
            else:
                session.host.handle(Generate("x"))
                assert "could not load large" in session.snapshot().failure.message


async def test_watching_llama_swap_asks_for_nothing_upstream():
    command = f"llama-server --port 5801\n# a comment\n-m '/m/a b.gguf' -ctk q8_0 --api-key {SECRET}"
    with Server() as server:
        server.pages |= {
            "/v1/models": {"data": [{"id": name, "owned_by": "llama-swap"} for name in "ab"]},
            "/running": {"running": [{"model": "b", "state": "ready", "cmd": command}]},
            "/metrics": (503, "no monitor"),
        }
        (served, counters), (other, _) = await look(server), await look(server, "a")
    assert (served.model, served.source, served.flags) == ("b", "/m/a b.gguf", (("--cache-type-k", "q8_0"),))
    assert "port 5801" in counters.missing and paths(server) == {"/v1/models", "/running"}
    assert served.loaded and not other.loaded


@pytest.mark.parametrize("left_out", [None, []])
async def test_ollama_is_asked_once_for_its_arrays(left_out):
    def show():
        verbose = server.asked[-1][1].get("verbose")
        arrays = {"lfm2.attention.head_count_kv": [0, 8], "tokenizer.ggml.tokens": ["a", "b"]}
        tensor = {"name": "token_embd.weight", "type": "F16", "shape": [32, 2]}
        return {"model_info": arrays if verbose else dict.fromkeys(arrays, left_out), "tensors": [tensor]}

    with Server("ollama") as server:
        server.pages["/api/show"] = show
        (first, _), (second, _) = await look(server), await look(server)
    assert first.header.metadata == {"lfm2.attention.head_count_kv": (0, 8), "tokenizer.ggml.tokens": None}
    assert first == second and sum("verbose" in (body or ()) for _, body, _ in server.asked) == 1
