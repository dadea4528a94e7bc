"""Commands that add packages to this very environment, whether pip, pipx or uv made it."""

import re
import shlex
import sys
from importlib.metadata import PackageNotFoundError, distributions, requires


def _has_pip() -> bool:
    # Not find_spec: setuptools answers it by dropping its distutils, and ExLlamaV2 then fails to import.
    return any(distributions(name="pip"))


def installer() -> list[str]:
    """The words of an install command that come before the packages."""
    # The pip on PATH belongs to another environment, unless this one was activated. uv's have no pip.
    if _has_pip():
        return [sys.executable, "-m", "pip", "install"]
    return ["uv", "pip", "install", "--python", sys.executable]


def install_command(*arguments: str) -> str:
    return shlex.join([*installer(), *arguments])


def extra_packages(extra: str) -> list[str]:
    """The extra's own packages, since the checkout or wheel that it came from may be gone."""
    try:
        declared = [line.partition(";") for line in requires("gputop-llm") or ()]
    except PackageNotFoundError:  # The GPU check runs from a bare checkout.
        declared = []
    packages = [name.strip() for name, _, marker in declared if re.search(f"extra == .{extra}.", marker)]
    return packages or [f".[{extra}]"]


def extra_command(extra: str, rebuild: bool = False) -> str:
    flags = ["--force-reinstall", "--no-cache-dir"] if rebuild else []
    return install_command(*flags, *extra_packages(extra))


def doctor_command(*arguments: str) -> str:
    """This environment's own `doctor`, which need not be on PATH."""
    return shlex.join([sys.executable, "-m", "gputop_llm.cli", "doctor", *arguments])
