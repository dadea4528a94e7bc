"""Builds .venv for `make`, and installs only what is missing.

Usage: install.py base | run | llama | dev. `base` has no engine, `run` adds the best one for this machine,
and `dev` adds what the tests need. It needs nothing but the standard library.
"""

import hashlib
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin/python")
# Any recent torch passes the tests, which need no GPU. This is the one they are checked with.
TEST_TORCH = "torch==2.13.0"
# The first whose --config-settings reaches an editable install as it should.
OLDEST_PIP = (23, 1)
ENGINES = {"run": "best", "llama": "llamacpp", "dev": "llamacpp-cpu"}


def say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def pip_install(title: str, *arguments: str) -> None:
    """Runs pip behind one line of progress, and shows its output only if it fails."""
    say(title)
    command = [PYTHON, "-m", "pip", "install", "--verbose", "--disable-pip-version-check", *arguments]
    started, lines = time.monotonic(), []
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as pip:
        for line in pip.stdout or ():
            lines.append(line)
            step = re.match(r"\s*(Collecting \S+|Downloading \S+|Installing collected)", line)
            if step and sys.stderr.isatty():
                say(f"\r  {time.monotonic() - started:4.0f} s  {step[1][:65]}\x1b[K", end="")
    if sys.stderr.isatty():
        say("\r\x1b[K", end="")
    if pip.returncode:
        sys.exit(
            "".join(line[:300] for line in lines[-30:])
            + "\nThe installation failed; pip's last lines are above."
        )


class Stamp:
    """Remembers the inputs that a step last succeeded with."""

    def __init__(self, step: str, *inputs: object) -> None:
        self._file = VENV / f"{step}.stamp"
        text = repr((inputs, str(ROOT), (ROOT / "pyproject.toml").read_text()))
        self._digest = hashlib.sha256(text.encode()).hexdigest()

    @property
    def fresh(self) -> bool:
        return self._file.exists() and self._file.read_text() == self._digest

    def renew(self) -> None:
        self._file.write_text(self._digest)


def source_files() -> list[str]:
    """Of the top-level folders that pyproject.toml makes packages of."""
    packages = re.findall(
        r'^"gputop_llm[.\w]*" = "(\w+)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE
    )
    paths = (path for name in packages for path in (ROOT / name).rglob("*"))
    return sorted(str(path) for path in paths if path.suffix in (".py", ".tcss", ".csv", ".txt"))


def install_project(title: str, extras: str, *flags: str) -> None:
    # A strict editable install is a tree of links, which mypy can follow. It lists every file by name.
    stamp = Stamp(extras) if extras else Stamp("base", source_files())
    if not stamp.fresh or not any(ROOT.glob("build/__editable__*")):
        target = f".[{extras}]" if extras else "."
        pip_install(title, "--editable", target, "--config-settings", "editable_mode=strict", *flags)
        stamp.renew()


def pip_is_too_old() -> bool:
    found = (re.match(r"pip-(\d+)\.(\d+)", info.name) for info in VENV.glob("lib/*/site-packages/pip-*"))
    return any((int(pip[1]), int(pip[2])) < OLDEST_PIP for pip in found if pip)


def install_base() -> None:
    if not (VENV / "bin/pip").exists():
        say("Making .venv")
        if subprocess.run([sys.executable, "-m", "venv", VENV], check=False).returncode:
            sys.exit("Could not make a virtual environment. On Debian and Ubuntu, install python3-venv.")
    if pip_is_too_old():
        pip_install("Updating pip", "--no-compile", "pip>=24")
    # Byte-compiling every module would take longer than the rest; Python compiles those that it imports.
    install_project("Installing gputop-llm", "", "--no-compile")


def install_test_tools() -> None:
    if not any(VENV.glob("lib/*/site-packages/torch")):
        pip_install("Installing torch for the tests", TEST_TORCH)
    install_project("Installing the test tools and ExLlamaV2", "dev")
    compiled = Stamp("compiled", source_files())
    if sys.dont_write_bytecode and not compiled.fresh:
        # Otherwise every process that a test or a benchmark starts would compile its imports anew.
        folders = [ROOT / "build", *VENV.glob("lib/*/site-packages")]
        subprocess.run([PYTHON, "-m", "compileall", "-qq", "-j0", *folders], capture_output=True, check=False)
        compiled.renew()


def main(purpose: str) -> None:
    install_base()
    if purpose == "dev":
        install_test_tools()
    if purpose in ENGINES:
        command = [PYTHON, str(ROOT / "scripts/install_engine.py"), ENGINES[purpose]]
        sys.exit(subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode)


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except KeyboardInterrupt:
        sys.exit(130)
