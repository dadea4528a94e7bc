"""Passwords and headers: where they are sent, and that they are shown and stored nowhere."""

import base64
import os

import pytest

import gputop_llm
from benchmarks.terminal import Terminal
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.sensors.credentials import AUTH_VARIABLE, headers_for, read_credentials
from tests.standins.servers import Server, delta, event, exporter_text
from tests.support import PROGRAM, cli, cli_json

PASSWORD, HEADER_SECRET = "pä55:w0rd-of-alice", "s3cret-of-the-proxy"
ENCODED = base64.b64encode(f"alice:{PASSWORD}".encode()).decode()
BASIC = f"Basic {ENCODED}"
ENTRY = f'{{user = "alice", password = "{PASSWORD}", headers = {{X-Proxy-Key = "{HEADER_SECRET}"}}}}'
ECHO = f"{PASSWORD} {ENCODED} {HEADER_SECRET}"


def leaks(text):
    return any(secret in text for secret in (PASSWORD, ENCODED, HEADER_SECRET, "w0rd-of"))


def received(server, header, path=""):
    return {headers.get(header) for asked, _, headers in server.asked if asked.startswith(path)}


def demand_password(server, path, page):
    refusal = (401, "Unauthorized", {"WWW-Authenticate": 'Basic realm="x"'})
    server.pages[path] = lambda: page if server.asked[-1][2].get("Authorization") == BASIC else refusal


def auth_file(folder, address, encoding="utf-8"):
    (folder / "auth.toml").write_text(f'version = 1\r\n"{address}" = {ENTRY}\r\n', encoding)
    return folder / "auth.toml"


@pytest.fixture
def exporter():
    with Server() as server:
        demand_password(server, "/metrics", exporter_text(1))
        yield server


@pytest.mark.parametrize(
    ("address", "covered", "not_covered"),
    [
        ("prom:9091", ["http://prom:9091/api/v1/query", "https://prom:9091/"], ["http://prom:9090/"]),
        ("Node1", ["http://node1:9400/metrics"], ["http://node1:8000/", "http://node10:9400/"]),
        (
            "https://m.test/a/graph",
            ["https://m.test:443/a/api"],
            ["http://m.test:443/a", "https://m.test/ab"],
        ),
        ("node*:9400", ["http://node-12:9400/"], ["http://node1.other.test:9400/", "http://anode:9400/"]),
        ("10.0.0.*:9400", ["http://10.0.0.7:9400/"], ["http://10.0.0.7.test:9400/", "http://10x0.0.7:9400/"]),
        ("[::1]:8000/metrics", ["http://[::1]:8000/metrics?model=a"], ["http://[::1]:8000/v1/models"]),
    ],
)
def test_an_entry_covers_only_its_own_addresses(monkeypatch, address, covered, not_covered):
    monkeypatch.setenv(AUTH_VARIABLE, f'"{address}" = {ENTRY}')
    credentials = read_credentials(None)
    assert [url for url in covered + not_covered if headers_for(credentials, url)] == covered
    assert not leaks(repr(credentials))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"\nalice:{PASSWORD}\n", "not valid TOML at line 2"),
        (f'"{PASSWORD}" = {{}}\n"{PASSWORD}" = {{}}', "not valid TOML"),
        (f'password = "{PASSWORD}"', "Entry 1 of GPUTOP_LLM_AUTH must be a quoted address"),
        (f'a = {{"{PASSWORD}" = "x"}}', "must be a quoted address"),
        (f'a = {{password = "{PASSWORD}"}}', "needs both a user"),
        (f'a = {{user = "u", password = "p", token = "{HEADER_SECRET}"}}', "Keep one"),
        (f'a = {{headers = {{K = "{HEADER_SECRET}\\nB: c"}}}}', "HTTP cannot carry"),
        (f'a = {{headers = {{"K: {HEADER_SECRET}" = "x"}}}}', "HTTP cannot carry"),
        ('a = {headers = {Content-Length = "1"}}', "sets itself"),
        (f'a = {{}}\n"http://alice:{PASSWORD}@a" = {{}}', "Entry 2 of GPUTOP_LLM_AUTH does not begin with"),
        ("version = 2", "Upgrade"),
    ],
)
def test_a_bad_entry_is_explained_without_being_repeated(monkeypatch, text, words):
    monkeypatch.setenv(AUTH_VARIABLE, text)
    with pytest.raises(BadInput, match=words) as raised:
        read_credentials(None)
    assert not leaks(str(raised.value)) and raised.value.__cause__ is None


def test_a_password_in_place_of_the_file_and_a_pipe_are_refused(tmp_path, exporter):
    os.mkfifo(tmp_path / "pipe")
    for name in (f"alice:{PASSWORD}", tmp_path / "pipe"):
        with pytest.raises(BadInput, match="ordinary file") as raised:
            gputop_llm.gpus(dcgm=exporter.address, auth_file=name)
        assert not leaks(str(raised.value))


@pytest.mark.parametrize("source", ["dcgm", "prometheus"])
@pytest.mark.parametrize("form", ["http://alice:{secret}@{at}", "alice:{secret}@{at}", "{at}/?key={secret}"])
def test_a_secret_in_an_address_is_refused_and_not_repeated(exporter, source, form):
    with pytest.raises(BadInput) as raised:
        gputop_llm.gpus(**{source: form.format(secret=HEADER_SECRET, at=exporter.address)})
    assert not leaks(str(raised.value)) and exporter.asked == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_the_named_exporter_gets_the_password(exporter, tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("GPUTOP_LLM_METRICS_KEY", "for-the-rest")
    with Server() as other:
        other.pages["/metrics"] = exporter_text(1, first=1)
        file = auth_file(tmp_path, exporter.address, encoding)
        result = gputop_llm.gpus(dcgm=[exporter.address, other.address], auth_file=file)
    assert (len(result.gpus), result.error) == (16, None)
    assert received(exporter, "X-Proxy-Key") == {HEADER_SECRET}
    assert received(other, "Authorization") == {"Bearer for-the-rest"}
    assert received(other, "X-Proxy-Key") == {None}


@pytest.mark.slow
def test_the_command_line_says_what_to_write_and_then_takes_it(exporter, tmp_path, monkeypatch):
    advice = cli("gpus", "--dcgm", exporter.address).stderr
    entry = advice[advice.index('"http') :].replace("...", "alice", 1)
    monkeypatch.setenv(AUTH_VARIABLE, entry)
    assert "refused its credentials" in gputop_llm.gpus(dcgm=exporter.address).error
    monkeypatch.delenv(AUTH_VARIABLE)
    (tmp_path / "a.toml").write_text(entry.replace("...", PASSWORD))
    done = cli("gpus", "--dcgm", exporter.address, "--auth-file", tmp_path / "a.toml")
    assert "8 GPUs on 1 host" in done.stdout


def test_mimir_gets_its_tenant_with_both_queries(monkeypatch):
    series = {"metric": {"__name__": "DCGM_FI_DEV_GPU_TEMP_CELSIUS", "gpu": "0"}, "value": [0, "30"]}
    with Server() as mimir:
        mimir.pages["/prometheus/api/v1/query"] = lambda: (
            {"data": {"result": [series]}} if "X-Scope-Orgid" in mimir.asked[-1][2] else (401, "no org id\n")
        )
        address = f"http://{mimir.address}/prometheus"
        assert "needs a tenant" in gputop_llm.gpus(prometheus=address).error
        monkeypatch.setenv(AUTH_VARIABLE, f'"{address}" = {{headers = {{X-Scope-OrgID = 42}}}}')
        (gpu,) = gputop_llm.gpus(prometheus=address).gpus
    assert gpu.temperature_c == 30 and gpu.age_s >= 30
    assert [headers.get("X-Scope-Orgid") for _, _, headers in mimir.asked] == [None, "42", "42"]


def test_an_echo_is_hidden_and_a_redirect_gets_nothing(exporter, monkeypatch):
    monkeypatch.setenv(AUTH_VARIABLE, f'"{exporter.address}" = {ENTRY}')
    with Server() as elsewhere:
        for page in (
            (500, {"error": [ECHO]}),
            (302, "", {"Location": f"http://{elsewhere.address}/{ENCODED}"}),
        ):
            exporter.pages["/metrics"] = page
            error = gputop_llm.gpus(dcgm=exporter.address).error
            assert "[key]" in error and not leaks(error)
    assert elsewhere.asked == []


@pytest.fixture
def server_with_guarded_metrics():
    with Server("vllm") as server:
        demand_password(server, "/metrics", "vllm:num_requests_running 3\nvllm:generation_tokens_total 1\n")
        yield server


@pytest.mark.slow
def test_a_server_s_metrics_page_alone_can_have_the_password(
    server_with_guarded_metrics, tmp_path, monkeypatch
):
    server = server_with_guarded_metrics
    monkeypatch.setenv("GPUTOP_LLM_API_KEY", "the-api-key")
    with pytest.raises(Problem, match="needs a user and a password") as raised:
        gputop_llm.traffic(server.address)
    advised_address = str(raised.value).split('"')[1]
    result = gputop_llm.traffic(server.address, auth_file=auth_file(tmp_path, advised_address))
    assert result.server.running == 3 and "tiny" in str(result) and server.generations == []
    assert received(server, "Authorization", "/v1") == {"Bearer the-api-key"}


@pytest.mark.slow
def test_the_command_line_reads_guarded_metrics_as_the_library_does(server_with_guarded_metrics, tmp_path):
    address = server_with_guarded_metrics.address
    file = auth_file(tmp_path, address)
    printed = cli_json(address, "--auth-file", file)
    returned = gputop_llm.traffic(address, auth_file=file).to_dict()
    assert printed["server"]["running"] == 3
    assert (printed["server"], printed.keys()) == (returned["server"], returned.keys())


def test_traffic_loads_no_local_model():
    with pytest.raises(BadInput, match="not a server's address"):
        gputop_llm.traffic("some/model")


def test_a_recording_holds_no_secret_that_a_server_echoes(tmp_path):
    with Server("vllm") as server, pytest.raises(Problem) as raised:
        server.reply = lambda body: [event(delta(content=ECHO)), event({"error": ECHO})]
        file = auth_file(tmp_path, server.address)
        gputop_llm.run(server.address, "Hello", auth_file=file, record=tmp_path / "run.jsonl")
    recording = (tmp_path / "run.jsonl").read_text()
    assert received(server, "Authorization") == {BASIC}
    assert "[key]" in recording and not leaks(recording + str(raised.value))


@pytest.mark.slow
def test_the_dashboard_takes_the_file_from_the_settings(exporter, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUTOP_LLM_AUTH_FILE", str(auth_file(tmp_path, exporter.address)))
    with Terminal(
        [*PROGRAM, "--dcgm", exporter.address, "--record", str(tmp_path / "fleet.jsonl")]
    ) as terminal:
        terminal.wait_for("8 GPUs on 1 host")
    assert received(exporter, "Authorization") == {BASIC}
    assert not leaks((tmp_path / "fleet.jsonl").read_text())
