"""The real huggingface_hub, against a small hub on this machine."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlparse

import pytest
from huggingface_hub import constants

import gputop_llm
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.units import decimal
from gputop_llm.models import hub as hub_module
from gputop_llm.models.hub_headers import read_hub_headers
from gputop_llm.models.spec import HubSpec, LocalSpec, choose_gguf, parse_spec
from tests.engines.test_llamacpp import converted
from tests.support import cli, cli_json, run, variant


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, length=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        path = urlparse(self.path).path
        self.server.asked.append(path)
        for ending, refusals in self.server.busy.items():
            if path.endswith(ending) and refusals:
                status, wait = refusals.pop(0)
                return self.reply(b"", status, **({"Retry_After": wait} if wait else {}))
        if path == "/api/models":
            return self.search(set(parse_qs(urlparse(self.path).query)["filter"]))
        _, name, *rest = path.removeprefix("/api/models").strip("/").split("/")
        branches = self.server.repos.get(name)
        if branches is None:
            return self.reply(
                b"",
                403 if name == "gated" else 404,
                X_Error_Code="GatedRepo" if name == "gated" else "RepoNotFound",
            )
        if rest == ["refs"]:
            refs = [{"name": branch, "ref": branch, "targetCommit": "0"} for branch in branches]
            return self.reply(json.dumps({"branches": refs, "tags": [], "converts": []}).encode())
        branch = rest[1] if rest else "main"
        if branch not in branches:
            return self.reply(b"", 404, X_Error_Code="RevisionNotFound")
        commit, files = hashlib.sha1(branch.encode()).hexdigest(), branches[branch]
        if path.startswith("/api"):
            siblings = [
                {"rfilename": file, "size": self.server.claimed or len(data)} for file, data in files.items()
            ]
            if not self.server.lists_sizes:
                siblings = [{"rfilename": file} for file in files]
            return self.reply(
                json.dumps({"id": f"acme/{name}", "sha": commit, "siblings": siblings}).encode()
            )
        data = files["/".join(rest[2:])]
        if self.server.sends == "ranges" and "Range" in self.headers:
            part = data[: int(self.headers["Range"].removeprefix("bytes=0-")) + 1]
            return self.reply(part, 206, Content_Range=f"bytes 0-{len(part) - 1}/{len(data)}")
        if self.server.sends == "no size":
            return self.reply(data[:1], 206, Content_Range="bytes 0-0/*")
        return self.reply(data, X_Repo_Commit=commit, ETag=hashlib.sha256(data).hexdigest())

    do_HEAD = do_GET

    def search(self, wanted):
        if self.server.tags is None:
            return self.reply(b"", 404)
        found = [
            {
                "id": f"acme/{name}",
                "siblings": [{"rfilename": file} for file in self.server.repos[name]["main"]],
            }
            for name, tags in self.server.tags.items()
            if wanted <= tags
        ]
        return self.reply(json.dumps(found).encode())


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.repos, server.asked, server.claimed, server.tags = {}, [], None, None
    server.busy, server.lists_sizes, server.sends = {}, True, "whole files"
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def waits(hub, monkeypatch, tmp_path):
    """Points this process at the stand-in hub too. The waits between retries are listed, not slept."""
    endpoint, asked_for = f"http://127.0.0.1:{hub.server_port}", []
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf/hub"))
    monkeypatch.setattr(hub_module, "time", SimpleNamespace(sleep=asked_for.append))
    return asked_for


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def cached_models():
    code = "from gputop_llm.models.hub import cached_models; print(*cached_models())"
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()


@pytest.mark.slow
def test_an_exl2_branch_is_listed_fetched_and_then_needs_no_network(hub, toy, cuda):
    hub.repos["exl2"] = {
        "main": {"README.md": b"x"},
        "4.0bpw": files_of(toy("exl2", 4)) | {"modeling.py": b"x"},
    }
    assert "Name a branch, as in acme/exl2@4.0bpw" in run("acme/exl2", status=2)["error"]
    assert "has no branch 5.0bpw" in run("acme/exl2@5.0bpw", status=2)["error"]
    assert run("acme/exl2@4.0bpw")["model"]["name"] == "exl2@4.0bpw"
    assert not any(path.endswith(".py") for path in hub.asked)
    hub.asked.clear()
    assert run("acme/exl2@4.0bpw")["generated_tokens"] == 8
    assert (hub.asked, cached_models()) == ([], ["acme/exl2@4.0bpw"])


@pytest.mark.slow
def test_a_race_finds_exl2_branches_by_their_bits(hub, toy, cuda):
    hub.repos["exl2"] = {"main": {}, "8_0": files_of(toy("exl2", 8)), "4.0bpw-h6": files_of(toy("exl2", 4))}
    lanes = cli_json(
        "race", "acme/exl2", "--quants", "8bpw,4.0,5bpw", "--no-quality", "--max-tokens", 2, status=1
    )["lanes"]
    assert [lane["model"]["name"] for lane in lanes[:2]] == ["exl2@8_0", "exl2@4.0bpw-h6"]
    assert "no EXL2 branch of 5 bits. Its branches: 4.0bpw-h6, 8_0" in lanes[2]["error"]


def located(*names):
    """For each name, the model that is fetched and the quantization still to be made from it."""
    code = (
        "import sys; from gputop_llm.models import hub, locate, spec\n"
        "for name in sys.argv[1:]:\n"
        "    found = locate.locate(hub.with_exl2_branch(spec.parse_spec(name)), lambda *a, **k: 0, id)\n"
        "    print(found.name, found.quant)"
    )
    done = subprocess.run([sys.executable, "-c", code, *names], capture_output=True, text=True, check=True)
    return done.stdout.splitlines()


def test_a_calibrated_branch_wins_and_other_bits_are_left_to_be_made_even_offline(hub, toy):
    hub.repos["both"] = {"main": files_of(toy()), "4.0bpw": files_of(toy("exl2", 4))}
    names, expected = ("acme/both:3bpw", "acme/both:4bpw"), ["both 3BPW", "both@4.0bpw None"]
    assert located(*names) == expected
    hub.shutdown()
    hub.server_close()
    assert located(*names) == expected


@pytest.mark.parametrize(
    ("architecture", "name", "words"),
    [
        ("SmolLM3ForCausalLM", "acme/new", "does not know the architecture SmolLM3ForCausalLM"),
        ("LlamaForCausalLM", "acme/new:4.5bpw", "Choose from 2.0bpw, 3.0bpw"),
    ],
)
def test_on_a_gpu_a_refusal_comes_before_the_weights_and_before_torch(
    hub, toy, cuda, tmp_path, architecture, name, words
):
    hub.repos["new"] = {"main": files_of(variant(toy(), tmp_path / "new", architectures=[architecture]))}
    assert words in run(name, status=2)["error"]
    assert not any(path.endswith(".safetensors") for path in hub.asked)
    assert not (tmp_path / "worker.pid").exists()


def test_the_whole_size_is_stated_before_the_first_file(hub, toy, tmp_path):
    files = files_of(toy())
    hub.repos["plain"] = {"main": files}
    done = cli("quantize", "acme/plain", "--quant", "8bpw", "--out", tmp_path / "out")
    size = decimal(sum(map(len, files.values())), "B")
    assert f"Downloading {size} in all: config.json (1 of 4)" in done.stderr.splitlines()[:2]


def test_a_quantization_that_a_gguf_repository_lacks_is_made_from_its_f16(hub, toy):
    hub.repos["gguf"] = {"main": {"m.f16.gguf": converted(toy()).read_bytes(), "m.Q8_0.gguf": b"x"}}
    assert run("acme/gguf:Q4_0")["model"]["format"] == "Q4_0"


@pytest.mark.slow
def test_one_gguf_is_picked_by_its_quantization(hub, toy):
    hub.repos["gguf"] = {"main": {"m.Q8_0.gguf": converted(toy(), "Q8_0").read_bytes(), "m.Q4_0.gguf": b"x"}}
    assert "one of Q4_0, Q8_0" in run("acme/gguf", status=2)["error"]
    assert run("acme/gguf:q8_0")["model"]["format"] == "Q8_0"
    assert cached_models() == ["acme/gguf:Q8_0"]


@pytest.mark.slow
def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(hub, toy):
    hub.repos["other"] = {
        "main": files_of(toy()) | {"config.json": b'{"architectures": ["MambaForCausalLM"]}'}
    }
    assert "MambaForCausalLM" in run("acme/other", status=2)["error"]
    assert not any(path.endswith(".safetensors") for path in hub.asked) and cached_models() == []


def test_a_download_larger_than_the_disk_is_not_started(hub):
    hub.repos["huge"], hub.claimed = {"main": {"m.gguf": b"x"}}, 10**18
    assert "Not enough disk space" in run("acme/huge", status=1)["error"]


@pytest.mark.slow
def test_a_missing_repository_a_gated_one_and_no_network(hub):
    assert "neither a local path nor a model on the hub" in run("acme/typo", status=2)["error"]
    assert "hf auth login" in run("acme/gated", status=2)["error"]
    hub.shutdown()
    hub.server_close()
    assert "Cannot reach" in run("acme/any", status=1)["error"]


TINY = HubSpec("acme/tiny", None, None)


@pytest.fixture(scope="module")
def tiny_files(toy):
    return {"gguf": {"tiny-Q4_0.gguf": converted(toy(), "Q4_0").read_bytes()}, "folder": files_of(toy())}


@pytest.mark.parametrize("kind", ["gguf", "folder"])
@pytest.mark.parametrize("sends", ["ranges", "whole files"])
def test_a_mirror_that_lists_no_sizes_gives_the_same_fit(tiny_files, hub, waits, kind, sends):
    hub.repos["tiny"] = {"main": tiny_files[kind]}
    listed = gputop_llm.fit("acme/tiny", gpu="RTX 4090").to_dict()
    hub.lists_sizes, hub.sends = False, sends
    assert gputop_llm.fit("acme/tiny", gpu="RTX 4090").to_dict() == listed
    name, data = max(tiny_files[kind].items(), key=lambda file: len(file[1]))
    assert hub_module.model_files(TINY)[0][name] == len(data)


def test_a_mirror_that_tells_no_size_at_all_is_named_as_the_cause(hub, waits):
    hub.repos["tiny"], hub.lists_sizes, hub.sends = {"main": {"m.gguf": b"GGUF"}}, False, "no size"
    with pytest.raises(Problem, match="does not tell the size"):
        read_hub_headers(TINY)


def test_a_busy_hub_is_asked_again_for_the_list_the_headers_and_the_branches(tiny_files, hub, waits):
    hub.repos["tiny"] = {"main": tiny_files["gguf"], "4.0bpw": {}}
    hub.busy = {"/tiny": [(429, 7), (503, None)], ".gguf": [(503, "tomorrow")], "/refs": [(429, 3)]}
    assert read_hub_headers(TINY).tensors
    assert hub_module.with_exl2_branch(parse_spec("acme/tiny:4bpw")).revision == "4.0bpw"
    assert waits == [7, 2, 1, 3]


@pytest.mark.parametrize(
    ("refusal", "waited", "words"),
    [
        ((503, None), [1, 2, 4], "too busy to serve acme/tiny (HTTP 503). Try again in a minute."),
        ((429, 300), [], "too busy to serve acme/tiny (HTTP 429). Try again in 300 s; `hf auth login`"),
        ((418, None), [], "refused acme/tiny (HTTP 418)"),
    ],
)
def test_a_hub_that_stays_busy_is_said_to_be_busy(hub, waits, refusal, waited, words):
    hub.busy = {"/tiny": [refusal] * 9}
    with pytest.raises(Problem) as raised:
        read_hub_headers(TINY)
    assert words in str(raised.value) and waits == waited


def test_a_download_that_stays_refused_is_not_blamed_on_the_network(hub, waits, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=waits.append))
    hub.repos["tiny"], hub.busy = {"main": {"m.gguf": b"x"}}, {".gguf": [(503, None)] * 99}
    with pytest.raises(Problem, match="too busy"):
        hub_module.fetch(TINY, lambda *args, **options: None, id)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" a/b ", HubSpec("a/b", None, None)),
        ("a/b-1.5@4.0bpw", HubSpec("a/b-1.5", "4.0bpw", None)),
        ("a/b@refs/pr/1:q4_k_m", HubSpec("a/b", "refs/pr/1", "Q4_K_M")),
        ("https://huggingface.co/a/b/tree/4.0bpw", HubSpec("a/b", "4.0bpw", None)),
    ],
)
def test_hub_names(text, expected):
    assert parse_spec(text) == expected


def test_paths_win_and_a_mistyped_one_never_reaches_the_hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my model:v2").mkdir()
    assert parse_spec("~/my model:v2") == LocalSpec(tmp_path / "my model:v2", None)
    assert parse_spec("~/my model:v2:q8_0") == LocalSpec(tmp_path / "my model:v2", "Q8_0")
    for typo in ("models/x.gguf", "./nowhere", "/no/where", "rn", "", "~nobody/x", "a\0b"):
        with pytest.raises(BadInput, match="No model at"):
            parse_spec(typo)


def test_a_quantization_matches_whole_names_and_first_parts_only():
    names = [
        "m-BF16.gguf",
        "m-F16.gguf",
        "mmproj-F16.gguf",
        "big/m-Q4_K_M-00001-of-00002.gguf",
        "big/m-Q4_K_M-00002-of-00002.gguf",
    ]
    assert choose_gguf(names, "F16", "repo") == "m-F16.gguf"
    assert choose_gguf(names, "Q4_K_M", "repo") == names[3]
    with pytest.raises(BadInput, match="has no Q4_K file"):
        choose_gguf(names, "Q4_K", "repo")
