"""The real llama-server, Ollama and Prometheus, on free local ports. `make test-servers` installs them."""

import json
import os
import re
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread

import psutil
import pytest

from benchmarks.contenders import model_file
from benchmarks.gpu_check.bench import wait_until
from benchmarks.terminal import Terminal
from gputop_llm.core.commands import Settings
from gputop_llm.engines.servers.dialect import Ask
from gputop_llm.engines.servers.kinds import dialect_of
from tests.standins.servers import Server, exporter_text
from tests.support import PROGRAM, SMOL, cli_json

pytestmark = pytest.mark.servers

INSTALLED = Path(__file__).parents[3] / ".servers"
PROMPT = "Write a long story about a lighthouse keeper."
MESSAGES = [{"role": "user", "content": PROMPT}]
Q8_0_BYTES = 143_025_408
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(address, path, body=None):
    with _direct.open(f"http://{address}{path}", body and json.dumps(body).encode(), timeout=120) as reply:
        return reply.read().decode()


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def running(command, address, ready, folder, cwd=None, **env):
    def answers():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(OSError):
            return fetch(address, ready)

    with (folder / "log").open("a") as log:
        process = subprocess.Popen(
            map(str, command), stdout=log, stderr=log, cwd=cwd, env=os.environ | {"HOME": str(folder)} | env
        )
    try:
        assert wait_until(answers, 400), (folder / "log").read_text()
        yield address
    finally:
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.Error):
                each.kill()
        process.wait()


def llama_server(folder, address, *flags):
    command = [
        INSTALLED / "llama.cpp/bin/llama-server",
        "-m",
        model_file(SMOL, "Q8_0"),
        "-t",
        1,
        "-c",
        4096,
        "-np",
        4,
    ]
    return running([*command, "--port", address.split(":")[1], *flags], address, "/health", folder)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("llama"), free_address(), "--metrics") as address:
        yield address


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    folder, address, program = (
        tmp_path_factory.mktemp("ollama"),
        free_address(),
        INSTALLED / "ollama/bin/ollama",
    )
    env = {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "OLLAMA_MODELS": str(folder / "models")}
    (folder / "Modelfile").write_text(f"FROM {model_file(SMOL, 'Q8_0')}\nPARAMETER num_thread 1\n")
    with running([program, "serve"], address, "/", folder, **env):
        create = [program, "create", "smol", "-f", folder / "Modelfile"]
        subprocess.run(create, env=os.environ | env | {"HOME": str(folder)}, check=True, capture_output=True)
        yield address


def generate(address, *flags):
    return cli_json("run", address, "-p", PROMPT, "--greedy", "--max-tokens", 150, *flags)


def assert_agrees(result, prompt_tokens, generated_tokens):
    assert (result["prompt_tokens"], result["generated_tokens"]) == (prompt_tokens, generated_tokens)
    assert generated_tokens > 80 and not result["estimated"]
    assert result["decode"]["tok_s"] == pytest.approx(result["server"]["decode_tok_s"], rel=0.05)
    assert result["model"]["weight_bytes_per_token"] == Q8_0_BYTES
    assert result["server"]["local"] and result["decode"]["evidence"] == "counted"


def test_llama_server_counts_and_rate(llama):
    request = {"messages": MESSAGES, "temperature": 0, "max_tokens": 150, "cache_prompt": False}
    own = json.loads(fetch(llama, "/v1/chat/completions", request))
    result = generate(llama)
    assert_agrees(result, own["usage"]["prompt_tokens"], own["usage"]["completion_tokens"])
    assert (result["text"], result["cached_tokens"]) == (own["choices"][0]["message"]["content"], 0)


def test_a_plain_completion_that_is_not_utf8_still_arrives(llama):
    ours = dialect_of("llama-server").extras(Ask("Once", [], Settings(3, raw=True)))
    forced = {"prompt": "Once", "max_tokens": 3, "logit_bias": [[242, 1000]]}  # The byte 0x98.
    (choice,) = json.loads(fetch(llama, "/v1/completions", ours | forced))["choices"]
    assert choice["text"] == "\N{REPLACEMENT CHARACTER}" * 3


def test_ollama_counts_and_rate(ollama):
    assert "no flag" in cli_json(ollama)["server"]["missing"] and '"models":[]' in fetch(ollama, "/api/ps")
    result = generate(ollama, "--model", "smol")
    assert result["cached_tokens"] == 0 and result["prefill"]["tok_s"]
    assert (
        json.loads(fetch(ollama, "/api/generate", {"model": "smol", "keep_alive": 0}))["done_reason"]
        == "unload"
    )
    assert wait_until(lambda: '"models":[]' in fetch(ollama, "/api/ps"), 30)
    options = {"temperature": 0, "num_predict": 150, "repeat_penalty": 1}
    own = json.loads(
        fetch(
            ollama, "/api/chat", {"model": "smol", "messages": MESSAGES, "stream": False, "options": options}
        )
    )
    assert_agrees(result, own["prompt_eval_count"], own["eval_count"])
    assert generate(ollama)["prefill"]["tok_s"] is None


def test_ollamas_settings_are_read(ollama):
    assert cli_json(ollama)["server"]["flags"]["num_thread"] == "1"


@pytest.mark.parametrize("server", ["llama", "ollama"])
def test_a_bench_has_exact_counts(request, server):
    sweep = ["--prompt-tokens", 24, "--gen-tokens", 12, "--batch", "1,2", "--depth", "0,32", "--repeat", 2]
    for row in cli_json("bench", request.getfixturevalue(server), *sweep)["rows"]:
        assert row["decode"]["tok_s"] > 0 and row["peak_memory_bytes"] > Q8_0_BYTES
        # Ollama does not say how much of a depth it had cached.
        assert row["prefilled_tokens"] == (None if server == "ollama" and row["depth"] else 24)
        assert row["generated_tokens"] == 12 or (
            server == "ollama" and any("Short" in text for text in row["warnings"])
        )


def test_the_two_servers_race(llama, ollama):
    lanes = cli_json("race", llama, ollama, "--max-tokens", 16)["lanes"]
    assert [(lane["model"]["engine"], lane["generated_tokens"]) for lane in lanes] == [
        ("llama-server", 16),
        ("ollama", 16),
    ]


def test_watching_sees_other_peoples_requests(llama):
    body = {"prompt": "Once upon a time", "max_tokens": 250, "ignore_eos": True}
    others = [Thread(target=fetch, args=[llama, "/v1/completions", body]) for _ in range(2)]
    for other in others:
        other.start()
    seen = cli_json(llama, "--bandwidth", 5, "--tflops", 1)["server"]
    for other in others:
        other.join()
    assert (seen["running"], seen["waiting"], seen["batch"]) == (2, 0, 2) and seen["decode_tok_s"] > 0
    assert seen["ceiling_fraction"] == pytest.approx(seen["decode_tok_s"] / 2 * Q8_0_BYTES / 5e9, rel=0.05)


def llama_in(folder, *flags):
    """Started in a folder of two models, which its flags name by relative paths."""
    (folder / "models").mkdir()
    for name in ("other", "small"):
        (folder / f"models/{name}.gguf").symlink_to(model_file(SMOL, "Q8_0"))
    address = free_address()
    command = [INSTALLED / "llama.cpp/bin/llama-server", "-t", 1, "-c", 2048, "-np", 1, "--metrics"]
    command += ["--port", address.split(":")[1], *flags]
    return running(command, address, "/health", folder, cwd=folder, HF_HOME=str(folder))


def test_llama_server_with_speculation(tmp_path):
    def passes_so_far():
        return int(re.search(r"(?m)^llamacpp:n_decode_total (\d+)", fetch(address, "/metrics"))[1])

    repeated = "The quick brown fox jumps over the lazy dog near the old river bank today. " * 5
    roofs = ["--bandwidth", 5, "--tflops", 10]
    flags = ["-m", "models/small.gguf", "--spec-type", "ngram-simple", "-ctk", "q8_0", "-ctv", "q8_0"]
    with llama_in(tmp_path, *flags) as address:
        before = passes_so_far()
        result = cli_json("run", address, "-p", repeated, "--raw", "--greedy", "--max-tokens", 96, *roofs)
        passes = passes_so_far() - before - 1  # One is the prefill's.
        body = {"prompt": repeated, "max_tokens": 1900, "temperature": 0, "ignore_eos": True, "stream": True}
        with _direct.open(
            f"http://{address}/v1/completions", json.dumps(body).encode(), timeout=120
        ) as other:
            other.readline()
            looks = (cli_json(address, *roofs)["server"] for _ in range(8))
            seen = next(look for look in looks if (look["tokens_per_pass"] or 0) > 2)
    speculation, decode = result["speculation"], result["decode"]
    assert (speculation["passes"], speculation["drafter"]) == (passes, "ngram") and passes < 48
    assert speculation["accepted"] == 95 - passes and result["model"]["kv_bytes_per_token"] == 12_240
    assert decode["bytes_s"] * decode["seconds"] == pytest.approx(passes * Q8_0_BYTES, rel=0.03)
    passes_a_second = seen["decode_tok_s"] / seen["tokens_per_pass"]
    assert seen["flags"]["--spec-type"] == "ngram-simple"
    assert seen["ceiling_fraction"] == pytest.approx(passes_a_second * Q8_0_BYTES / 5e9, rel=0.05)


def test_a_router_is_watched_without_waking_and_loads_before_a_run(tmp_path):
    def states():
        return {
            each["id"]: each["status"]["value"] for each in json.loads(fetch(address, "/v1/models"))["data"]
        }

    def run():
        roofs = ["--bandwidth", 5, "--tflops", 1]
        result = cli_json("run", address, "--model", "small", "-p", "Hi", "--max-tokens", 8, *roofs)
        assert result["server"]["local"] and result["peak_memory_bytes"] > Q8_0_BYTES
        # Loading would come on top of the server's own time for the prompt.
        assert result["ttft_s"] < 1.25 * result["server"]["prefill_s"] + 0.25

    with llama_in(tmp_path, "--models-dir", "models", "--sleep-idle-seconds", 2) as address:
        assert "not loaded" in cli_json(address, "--model", "small")["server"]["missing"]
        assert set(states().values()) == {"unloaded"}
        run()
        assert wait_until(lambda: states()["small"] == "sleeping", 30)
        seen = cli_json(address)["server"]
        assert states() == {"other": "unloaded", "small": "sleeping"} and "asleep" in seen["missing"]
        assert (seen["model"]["name"], seen["model"]["weight_bytes_per_token"]) == ("small", Q8_0_BYTES)
        run()


def test_a_key_a_prompt_too_long_and_a_restart(tmp_path, monkeypatch):
    address = free_address()
    monkeypatch.setenv("GPUTOP_LLM_API_KEY", "the-right-key")
    with Terminal([*PROGRAM, address]) as terminal:
        for words in ("Idle", "answers again"):
            with llama_server(tmp_path, address, "--api-key", "the-right-key"):
                terminal.wait_for(words)
                terminal.wait_for("--metrics")
                assert "context" in cli_json("run", address, "-p", "word " * 5000, status=1)["error"]
                with monkeypatch.context() as patch:
                    patch.setenv("GPUTOP_LLM_API_KEY", "the-wrong-key")
                    assert "refused the key" in cli_json("run", address, "-p", "Hi", status=1)["error"]
            terminal.wait_for("lost; reconnecting")


def test_prometheus_gives_512_gpus_with_their_ages(tmp_path):
    address = free_address()
    with Server() as exporter:
        exporter.pages["/metrics"] = exporter_text(64)
        job = {"job_name": "dcgm", "static_configs": [{"targets": [exporter.address]}]}
        (tmp_path / "p.yml").write_text(
            json.dumps({"global": {"scrape_interval": "2s"}, "scrape_configs": [job]})
        )
        flags = [
            f"--config.file={tmp_path}/p.yml",
            f"--storage.tsdb.path={tmp_path}/db",
            f"--web.listen-address={address}",
        ]
        with running([INSTALLED / "prometheus/bin/prometheus", *flags], address, "/-/ready", tmp_path):
            assert wait_until(
                lambda: "node63" in fetch(address, "/api/v1/query?query=DCGM_FI_PROF_DRAM_ACTIVE"), 60
            )
            through, direct = (
                cli_json("gpus", *source)["gpus"]
                for source in (["--prometheus", address], ["--dcgm", exporter.address])
            )
            with Terminal([*PROGRAM, "--prometheus", address]) as terminal:
                terminal.wait_for("512 GPUs on 64 hosts")
    assert len(through) == 512 and all(0 < gpu["age_s"] < 20 for gpu in through)
    assert [gpu | {"age_s": 0} for gpu in through] == [gpu | {"age_s": 0} for gpu in direct]
