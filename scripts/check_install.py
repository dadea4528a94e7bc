"""Installs the wheel and the git URL outside the checkout, with pip, pipx and uv, and runs the main jobs.

Usage: check_install.py [PYTHON ...]. The git URL is this checkout's last commit. By default, it uses
whichever of Python 3.10 to 3.13 are on the PATH.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def call(*command: object, cwd: Path, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(
        [*map(str, command)],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def install(tools: Path, installer: str, python: str, source: str, home: Path) -> Path:
    if installer == "pip":
        call(python, "-m", "venv", home / "venv", cwd=home)
        call(home / "venv/bin/pip", "install", source, cwd=home)
        return home / "venv/bin/gputop-llm"
    places = {
        "PIPX_HOME": "pipx",
        "PIPX_BIN_DIR": "bin",
        "PIPX_MAN_DIR": "man",
        "UV_TOOL_DIR": "uv",
        "UV_TOOL_BIN_DIR": "bin",
    }
    verb = ["tool", "install"] if installer == "uv" else ["install"]
    call(
        tools / installer,
        *verb,
        "--python",
        python,
        source,
        cwd=home,
        env={name: str(home / place) for name, place in places.items()},
    )
    return home / "bin/gputop-llm"


def exercise(program: Path, home: Path, address: str) -> None:
    """These need the worker, the device table, the style sheet, the templates and the settings parser."""
    (home / "gputop-llm").mkdir()
    (home / "gputop-llm/settings.toml").write_text("max_tokens = 7\n")

    def ours(*arguments: object) -> str:
        return call(
            program, *arguments, cwd=home, env={"XDG_CONFIG_HOME": str(home), "XDG_STATE_HOME": str(home)}
        )

    answer = ours("run", address, "-p", "Hi", "--shape", "llama-3-8b", "--record", "r", "--json")
    assert json.loads(answer)["generated_tokens"] == 7 and ours("replay", "r", "--json") == answer
    assert json.loads(ours("fit", "llama-3-8b", "--gpu", "4090", "--json"))["rows"][0]["fits"]
    assert "Host" in ours("gpus")
    ours("race", address, address, "--export", "race.svg", "--export", "race.html")


def try_the_hint(program: Path, home: Path, tools: Path) -> None:
    """The command that `doctor` gives for llama.cpp must resolve, in the program's own environment."""
    report = subprocess.run([program, "doctor", "--json"], cwd=home, capture_output=True, check=False).stdout
    (fix,) = (check["fix"] for check in json.loads(report)["checks"] if check["name"] == "llama.cpp")
    command = fix.split("`")[1]
    assert str(program.resolve().parent) in command, command
    path = f"{os.environ['PATH']}{os.pathsep}{tools}"
    call("sh", "-c", f"{command} --dry-run", cwd=home, env={"PATH": path})


def main(pythons: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        call(sys.executable, "-m", "venv", "tools", cwd=scratch)
        tools = scratch / "tools/bin"
        call(tools / "pip", "install", "aiohttp", "pipx", "uv", cwd=scratch)
        call("git", "clone", ROOT, "clone", cwd=scratch)
        call(tools / "pip", "wheel", "--no-deps", "./clone", cwd=scratch)
        sources = {
            "wheel": str(next(scratch.glob("*.whl"))),
            "git URL": f"git+{(scratch / 'clone').as_uri()}",
        }
        serve = [str(tools / "python"), str(ROOT / "tests/standins/paced_server.py"), "200"]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                address = f"127.0.0.1:{int(server.stdout.readline())}"
                ways = list(product(("pip", "pipx", "uv"), sources))
                # Every way and every Python, each at least once.
                for turn in range(max(len(ways), len(pythons))):
                    (installer, source), python = ways[turn % len(ways)], pythons[turn % len(pythons)]
                    (home := scratch / str(turn)).mkdir()
                    program = install(tools, installer, python, sources[source], home)
                    exercise(program, home, address)
                    try_the_hint(program, home, tools)
                    print(
                        f"ok  {installer}, {source}, {call(python, '--version', cwd=home).strip()}",
                        flush=True,
                    )
            finally:
                server.kill()


def working_pythons() -> list[str]:
    """pyenv puts a shim on the PATH for every version that it has, and only the active ones start."""
    found = filter(None, (shutil.which(f"python3.{minor}") for minor in range(10, 14)))
    return [each for each in found if not subprocess.run([each, "-V"], capture_output=True).returncode]


if __name__ == "__main__":
    main(sys.argv[1:] or working_pythons() or [sys.executable])
