"""What gets installed and loaded on a new machine. pip is a stand-in: no test here installs anything."""

import io
import json
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from gputop_llm.core import events as ev
from gputop_llm.core.commands import SUGGESTED, Load
from gputop_llm.core.engines import ENGINES
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.folds.state import State
from gputop_llm.core.model import Rates
from gputop_llm.core.readings import Gpu, Host
from gputop_llm.core.recording import decode_event
from gputop_llm.engines.choice import NotInstalled
from gputop_llm.engines.exllamav2 import environment, routes
from gputop_llm.engines.exllamav2 import plugin as exllama
from gputop_llm.engines.llamacpp import install as llama
from gputop_llm.engines.local import first_run
from gputop_llm.engines.process.protocol import Outlet
from gputop_llm.engines.setup import pip_runner, provision
from gputop_llm.engines.setup.machine import Cards, Machine, Torch
from gputop_llm.engines.setup.toolchain import Nvcc
from gputop_llm.models.default_model import default_model
from gputop_llm.tui.panels import draw_verdict
from tests.support import cli, ends_soon

ADA, VOLTA, PASCAL, BLACKWELL, MAXWELL = (8, 9), (7, 0), (6, 1), (12, 0), (5, 2)
LLAMA_8B = "turboderp/Llama-3.1-8B-Instruct-exl2"


def gpu(free_gb, tb_s=1.0):
    total = 80 * 10**9
    used = total - int(free_gb * 1e9)
    return Gpu(0, memory_used_bytes=used, memory_total_bytes=total, nominal=Rates(tb_s * 1e12))


def machine(driver=(13, 0), cards=(ADA,), **changes):
    gpus = tuple(gpu(24) for _ in cards)
    return Machine(Cards(gpus, cards, driver), (3, 11), "x86_64", True, True)._replace(**changes)


def nvcc(major, minor=0):
    return Nvcc(Path(f"/toolkit-{major}"), (major, minor))


def quiet(*args, **kwargs):
    pass


@pytest.mark.parametrize(
    ("torch", "python", "name"),
    [
        (Torch("2.9.0", (12, 8)), (3, 12), "cu128.torch2.9.0-cp312-cp312"),
        (Torch("2.8.0+cu128", (12, 8)), (3, 11), "cu128.torch2.8.0-cp311-cp311"),
        (Torch("2.6.0", (12, 4)), (3, 12), "cu124.torch2.6.0-cp312-cp312"),
        (Torch("2.4.0+cu118", (11, 8)), (3, 12), "cu118.torch2.4.0-cp312-cp312"),
        (Torch("2.4.0", (12, 1)), (3, 13), None),
        (Torch("2.9.0", (12, 8)), (3, 14), None),
        (Torch("2.9.1", (12, 8)), (3, 12), None),
        (Torch("2.9.0+cu130", (13, 0)), (3, 12), None),
        (Torch("2.9.0+cpu", None), (3, 12), None),
    ],
)
def test_a_wheel_is_named_only_for_an_exact_match(torch, python, name):
    assert routes.wheel_name(torch, python, "x86_64") == (name and f"exllamav2-0.3.2+{name}-linux_x86_64.whl")
    assert routes.wheel_name(torch, python, "aarch64") is None


PIP_NVCC = ("exllamav2==0.3.2", "torch>=2.11,<=2.14.1", "cuda-toolkit[nvcc,cccl]")
NEW_WHEEL = ("exllamav2-0.3.2+cu128.torch2.9.0-cp311-cp311-linux_x86_64.whl", "torch==2.9.0")
OLD_WHEEL = ("exllamav2-0.3.2+cu124.torch2.6.0-cp311-cp311-linux_x86_64.whl", "torch==2.6.0")
CASES = {
    "a new driver alone": (machine(), [PIP_NVCC, NEW_WHEEL]),
    "Arm": (machine(processor="aarch64"), [PIP_NVCC]),
    "driver 570": (machine((12, 8), (BLACKWELL,)), [NEW_WHEEL]),
    "driver 550": (machine((12, 4)), [OLD_WHEEL]),
    "driver 535": (machine((12, 2)), [OLD_WHEEL]),
    "Volta, which CUDA 13 dropped": (machine(cards=(VOLTA,)), [NEW_WHEEL]),
    "Pascal beside a new card": (machine(cards=(ADA, PASCAL)), [OLD_WHEEL]),
    "no g++": (machine(has_cxx=False), [NEW_WHEEL]),
    "no Python headers": (machine(has_python_headers=False), [NEW_WHEEL]),
    "a CUDA 12 toolkit": (
        machine((12, 8), system_nvcc=nvcc(12, 8)),
        [NEW_WHEEL, ("exllamav2==0.3.2", "torch>=2.8,<2.11")],
    ),
    "a torch that has a wheel": (
        machine(torch=Torch("2.6.0", (12, 4))),
        [OLD_WHEEL],
    ),
    "a torch for CUDA 13": (
        machine(torch=Torch("2.12.0", (13, 0))),
        [("exllamav2==0.3.2", "torch==2.12.0", "cuda-toolkit[nvcc,cccl]==13.0.*")],
    ),
    "a torch too new for the driver": (machine((12, 8), torch=Torch("2.14.1", (13, 0))), [NEW_WHEEL]),
    "the tests' CPU torch": (
        machine(python=(3, 14), torch=Torch("2.13.0+cpu", None)),
        [("exllamav2==0.3.2", "torch>=2.11,<=2.14.1,!=2.13.0+cpu", "cuda-toolkit[nvcc,cccl]")],
    ),
    "a wheel for another torch": (
        machine(torch=Torch("2.12.0", (13, 0)), exllamav2="0.3.2+cu128.torch2.9.0"),
        [("exllamav2==0.3.2,!=0.3.2+cu128.torch2.9.0", "torch==2.12.0", "cuda-toolkit[nvcc,cccl]==13.0.*")],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_machine_gets_the_routes_that_work_on_it(case):
    given, expected = CASES[case]
    found = [tuple(name.rpartition("/")[2] for name in route.packages[:-2]) for route in routes.routes(given)]
    assert found == expected
    assert not routes.kernels_are_provided(given)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (machine(cards=()), "no NVIDIA GPU"),
        (machine(cards=(MAXWELL,)), "older than Pascal"),
        (machine((11, 4)), "525 or newer"),
        (machine(processor="aarch64", has_cxx=False), "no C++ compiler"),
        (machine(python=(3, 14), has_python_headers=False), "python3-dev"),
        (machine((12, 8), python=(3, 14)), "Python 3.10 to 3.13"),
    ],
)
def test_a_machine_with_no_route_is_told_why(given, words):
    assert routes.routes(given) == []
    assert words in " ".join(routes.why_no_route(given))


def test_doctors_fix_suits_the_driver(monkeypatch):
    monkeypatch.setattr(environment, "read_machine", lambda: machine((12, 8)))
    monkeypatch.setattr(environment, "version", lambda name: "0.2.9")
    assert f"/v0.3.2/{NEW_WHEEL[0]} torch==2.9.0 " in environment.obstacle().remedy


@pytest.mark.parametrize(
    ("gpus", "model"),
    [
        ([gpu(79, 3.35)], f"{LLAMA_8B}@8.0bpw"),
        ([gpu(9, 3.35)], f"{LLAMA_8B}@4.0bpw"),
        ([gpu(1), gpu(24)], f"{LLAMA_8B}@4.0bpw"),
        ([gpu(6)], "turboderp/Llama-3.2-3B-Instruct-exl2@4.0bpw"),
        ([gpu(3)], SUGGESTED),
        ([Gpu(0)], SUGGESTED),
        ([], SUGGESTED),
    ],
)
def test_the_default_model_follows_the_card(gpus, model):
    assert default_model(gpus) == model


def test_no_exl2_default_is_chosen_for_a_card_that_cannot_run_it(monkeypatch):
    monkeypatch.setattr(exllama, "read_machine", machine)
    assert provision.suggested_model() == f"{LLAMA_8B}@4.0bpw"
    monkeypatch.setattr(exllama, "read_machine", lambda: machine((11, 4)))
    assert provision.suggested_model() == SUGGESTED


@pytest.mark.parametrize(("visible", "expected"), [("1", [[1], [[9, 0]], [13, 0]]), ("", [[], [], None])])
def test_the_cards_are_read_from_the_driver(monkeypatch, visible, expected):
    monkeypatch.setenv("STANDIN_GPUS", "h100,h100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    code = (
        "import json; from gputop_llm.engines.setup.machine import read_cards; gpus, *rest = read_cards();"
        "print(json.dumps([[gpu.index for gpu in gpus], *rest]))"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == expected


@pytest.fixture
def host(monkeypatch, tmp_path):
    """A machine on which each pip command is noted, and fails if its title or a word is in `failing`."""
    host = SimpleNamespace(machine=machine(), calls=[], failing=set(), llama=set(), notices=[])

    def pip_install(title, arguments, report, settings=None):
        host.calls.append(SimpleNamespace(title=title, arguments=arguments, settings=settings))
        if host.failing & {title, *arguments}:
            raise pip_runner.InstallFailed(title, "it broke.")
        if settings:
            host.llama = {"cpu", "cuda"} if "-DGGML_CUDA=on" in settings["CMAKE_ARGS"] else {"cpu"}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in ("CUDACXX", "CMAKE_ARGS"):
        monkeypatch.delenv(name, raising=False)
    for module in (exllama, llama):
        monkeypatch.setattr(module, "pip_install", pip_install)
        monkeypatch.setattr(module, "read_machine", lambda: host.machine)
    monkeypatch.setattr(exllama, "read_cards", lambda: host.machine.cards)
    monkeypatch.setattr(llama, "_llama_backends", lambda: host.llama)
    monkeypatch.setattr(llama, "_llama_is_installed", lambda: bool(host.llama))
    monkeypatch.setattr(llama, "installed_version", lambda name: "0.3.38" if host.llama else None)
    return host


def test_the_next_route_is_tried_and_the_first_failure_is_told(host):
    host.failing = {"cuda-toolkit[nvcc,cccl]"}
    assert exllama.install_exllama(quiet)
    assert host.calls[1].arguments[0].endswith(NEW_WHEEL[0])
    host.failing.add("torch==2.9.0")
    with pytest.raises(Problem, match="with nvcc from pip failed: it broke"):
        exllama.install_exllama(quiet)


@pytest.mark.parametrize(
    "installed",
    [
        {"torch": Torch("2.14.1", (13, 0)), "exllamav2": "0.3.2", "pip_nvcc": nvcc(13)},
        {"torch": Torch("2.9.0", (12, 8)), "exllamav2": "0.3.2+cu128.torch2.9.0", "has_cxx": False},
    ],
)
def test_a_second_start_runs_no_pip(host, installed):
    host.machine = machine(**installed)
    assert exllama.install_exllama(quiet) and not host.calls


def test_a_cpu_build_of_llama_is_rebuilt_for_cuda_once(host):
    host.machine, host.llama = machine(system_nvcc=nvcc(12, 4)), {"cpu"}
    for _ in range(2):
        llama.upgrade_llama(quiet, host.notices.append)
    (call,) = host.calls
    assert call.settings["CUDACXX"] == "/toolkit-12/bin/nvcc"
    assert {"--force-reinstall", "--no-cache-dir"} <= set(call.arguments)
    assert "cuda" in host.llama and not host.notices


def test_a_failed_cuda_build_gives_the_cpu_build_and_is_repeated_only_on_request(host):
    host.machine, host.failing = machine(system_nvcc=nvcc(13)), {"Building llama.cpp for CUDA"}
    for _ in range(2):
        llama.install_llama(quiet, host.notices.append)
    assert [call.title for call in host.calls] == ["Building llama.cpp for CUDA", "Building llama.cpp"]
    assert host.llama == {"cpu"}
    assert len(host.notices) == 2 and all(
        "on the CPU" in note and "it broke" in note for note in host.notices
    )
    host.failing = set()
    llama.install_llama(quiet, host.notices.append, retry=True)
    assert "cuda" in host.llama


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (machine(), "no CUDA toolkit"),
        (machine(system_nvcc=nvcc(11, 5)), "needs 12 or newer"),
        (machine((12, 8), system_nvcc=nvcc(13)), "too old"),
        (machine(cards=(VOLTA,), system_nvcc=nvcc(13)), "too old"),
    ],
)
def test_llama_is_not_built_with_a_toolkit_that_cannot_work(host, given, words):
    host.machine = given
    llama.install_llama(quiet, host.notices.append)
    assert host.llama == {"cpu"} and len(host.calls) == 1
    assert words in host.notices[0]


@pytest.fixture
def worker(host, monkeypatch):
    """Runs the worker's first load, in which only SmolLM2 and GGUF models need llama.cpp."""

    def load_model(load, report, notify):
        if load.model == "no/such":
            raise BadInput("No such model.")
        if "exl2" not in load.model and not host.llama:
            raise NotInstalled("llama.cpp is not installed.", ENGINES["llamacpp"])
        notify("The GPU is unused.")
        return SimpleNamespace(model=load.model, info=SimpleNamespace(unused_gpu="The GPU is unused."))

    def load(model, **options):
        pipe, state = io.BytesIO(), State()
        state.apply(ev.LoadStarted(0, model))
        loaded = first_run.FirstLoad(Load(model, **options), Outlet(pipe)).run().model
        for line in pipe.getvalue().splitlines():
            state.apply(decode_event(line))
        return loaded, state.snapshot()

    monkeypatch.setattr(first_run, "load_model", load_model)
    monkeypatch.setattr(first_run, "fetch", quiet)
    monkeypatch.setattr(environment, "obstacle", quiet)
    return load


def test_nothing_is_installed_unless_asked(host, worker):
    with pytest.raises(NotInstalled):
        worker(SUGGESTED)
    assert not host.calls


def test_only_the_engine_that_the_model_needs_is_installed(host, worker):
    worker("owner/model-GGUF:Q4_0", install=True)
    worker(f"{LLAMA_8B}@4.0bpw", install=True, fallback=SUGGESTED)
    assert [call.title for call in host.calls] == ["Building llama.cpp", "Installing ExLlamaV2"]


def test_llama_is_not_built_for_a_model_that_does_not_exist(host, worker):
    host.machine = machine(cards=())
    with pytest.raises(BadInput):
        worker("no/such", install=True)
    assert not host.calls


@pytest.mark.parametrize("fault", ["hub", "pip", "engine"])
def test_the_default_falls_back_and_says_why(host, worker, monkeypatch, fault):
    def unreachable(*args):
        raise Problem("it broke.")

    host.llama = {"cpu"}
    if fault == "hub":
        monkeypatch.setattr(first_run, "fetch", unreachable)
    elif fault == "pip":
        host.failing = {"Installing ExLlamaV2"}
    else:
        monkeypatch.setattr(environment, "obstacle", lambda: environment.Obstacle("it broke", "Mend it."))
    loaded, snapshot = worker(f"{LLAMA_8B}@4.0bpw", install=True, fallback=SUGGESTED)
    assert loaded == snapshot.requested == SUGGESTED
    assert f"in place of {LLAMA_8B}@4.0bpw" in snapshot.notice and "it broke" in snapshot.notice


@pytest.fixture
def pip(monkeypatch, tmp_path):
    """Runs `pip_install` with a script for pip, and a folder of our own for site-packages."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(pip_runner, "_site_packages", lambda: tmp_path)
    monkeypatch.setattr(pip_runner, "_POLL_S", 0.02)
    monkeypatch.chdir(tmp_path)

    def run(script, report=quiet):
        monkeypatch.setattr(pip_runner, "installer", lambda: ["sh", "-c", textwrap.dedent(script)])
        with pip_runner.exclusive(quiet):
            pip_runner.pip_install("Building it", [], report)

    return run


def test_pips_output_becomes_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(pip_runner, "_site_packages", lambda: tmp_path)
    (tmp_path / "pip-unpack-x").mkdir()
    (tmp_path / "pip-unpack-x/torch-2.14.1.whl").write_bytes(bytes(500))
    (tmp_path / "torch-2.14.1.dist-info").mkdir()
    (tmp_path / "torch-2.14.1.dist-info/INSTALLER").touch()
    seen = []
    progress = pip_runner.PipProgress("It", tmp_path, lambda *args, in_bytes: seen.append((*args, in_bytes)))
    for line in (
        "Collecting torch",
        "  Downloading torch-2.14.1.whl.metadata (30 kB)",
        "  Downloading torch-2.14.1.whl (554.6 MB)",
        "  [12/300] Building CXX object",
        "Installing collected packages: numpy, torch",
    ):
        progress.read(line)
        progress.show()
    assert seen == [
        ("It: finding packages", None, None, False),
        ("It: downloading torch", 500, 554.6e6, True),
        ("It: compiling", 12, 300, False),
        ("It: unpacking", 1, 2, False),
    ]


def test_a_failed_build_is_one_message_with_the_compilers_cause(pip):
    script = """
        printf "/a/b/ggml.cu:3:10: \\033[31mfatal error:\\033[0m cublas_v2.h: No such file or directory\\n"
        echo "ERROR: Failed building wheel"; exit 1
    """
    with pytest.raises(pip_runner.InstallFailed) as failure:
        pip(script)
    message, _, log = str(failure.value).partition(" (see ")
    assert message == "Building it failed: ggml.cu:3:10: fatal error: cublas_v2.h: No such file or directory"
    assert "Failed building wheel" in Path(log.removesuffix(").")).read_text()
    assert not pip_runner.was_interrupted()


def test_quitting_leaves_no_compiler_and_the_next_start_mends_the_rest(pip, tmp_path):
    (tmp_path / "older-1.dist-info").mkdir()
    time.sleep(0.02)
    script = """
        mkdir half-1.dist-info whole-1.dist-info '~orch'; touch whole-1.dist-info/INSTALLER "$TMPDIR/big"
        setsid sleep 60 & echo $! > compiler.pid
        echo "[1/9] Building"; wait
    """
    compilers = []

    def quit_once_compiling(stage, *args, **kwargs):
        if "compiling" in stage:
            compilers.append(psutil.Process(int((tmp_path / "compiler.pid").read_text())))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pip(script, quit_once_compiling)
    assert ends_soon(compilers[0])
    assert pip_runner.was_interrupted() and not list(tmp_path.rglob("big"))
    pip("true")
    assert {path.name for path in tmp_path.glob("*-info")} == {"older-1.dist-info", "whole-1.dist-info"}
    assert not (tmp_path / "~orch").exists() and not pip_runner.was_interrupted()


def test_a_killed_pip_is_not_taken_for_a_route_that_cannot_work(pip):
    with pytest.raises(Problem, match="stopped by signal 9") as failure:
        pip("kill -9 $$")
    assert not isinstance(failure.value, pip_runner.InstallFailed)


def test_a_long_load_shows_its_progress_and_elapsed_time():
    state = State()
    state.apply(ev.LoadStarted(100, "model"))
    state.apply(ev.Progress(101, "Installing ExLlamaV2: downloading nvidia_cudnn_cu13", 1e8, 4e8, True))
    state.apply(ev.Sample(183, (), Host("host", 2)))
    text = " ".join(
        " ".join(line.plain for line in draw_verdict.decode(state.snapshot(), 37, 5).lines).split()
    )
    assert "1:23 so far" in text and "downloading nvidia_cudnn_cu13" in text and "400 MB" in text


def test_doctor_installs_nothing_for_engine_alone():
    done = cli("doctor", "--engine", "llamacpp")
    assert done.returncode == 2 and "Add --install" in done.stderr
