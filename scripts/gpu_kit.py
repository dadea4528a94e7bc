"""Running the GPU check on a host with no network.

`gpu_kit.py gather [PYTHON_VERSION]` fills gpu-kit/ on a machine that has one. `gpu_kit.py run ...` unpacks
whatever the host lacks and starts the check. It needs nothing but the standard library and pip.
"""

import argparse
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NoReturn

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / "gpu-kit"
# What ExLlamaV2 imports, apart from torch and what torch itself needs.
ENGINE_NEEDS = ("ninja", "numpy", "pillow", "safetensors", "tokenizers<1")
EXLLAMA = "exllamav2==0.3.2"
TOKENIZER = "https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main/"
MOST_BYTES = 56 * 2**20


def project() -> dict[str, Any]:
    toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "pip._vendor.tomli")
    return dict(toml.loads((ROOT / "pyproject.toml").read_text()))


def requirements() -> list[str]:
    return [*project()["project"]["dependencies"], *ENGINE_NEEDS]


def pip(*arguments: object) -> None:
    subprocess.run(
        [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *map(str, arguments)],
        check=True,
    )


def gather(python: str = "3.12") -> None:
    shutil.rmtree(KIT, ignore_errors=True)
    platforms = [
        f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_24", "_2_17", "2014", "2010")
    ]
    download = ["download", "--only-binary=:all:", f"--python-version={python}", *platforms, "--dest", KIT]
    pip(*download, *requirements())
    pip(*download, "--no-deps", EXLLAMA)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        with urllib.request.urlopen(TOKENIZER + name, timeout=120) as response:
            (KIT / name).write_bytes(response.read())
    size = sum(path.stat().st_size for path in KIT.iterdir())
    print(
        f"{KIT.name}/ holds {size / 2**20:.0f} MiB for Python {python}. Copy it to the GPU host with the "
        "checkout."
    )
    if size > MOST_BYTES:
        sys.exit("That leaves too little of the 64 MiB for the checkout. Drop a wheel that the host has.")


def is_needed(wheel: Path) -> bool:
    """The host's own packages stay in force if they will do, since they were installed to suit its torch."""
    name = wheel.name.partition("-")[0]
    try:
        present = version(name)
    except PackageNotFoundError:
        return True
    parse = importlib.import_module("pip._vendor.packaging.requirements").Requirement
    return any(
        not wanted.specifier.contains(present, prereleases=True)
        for wanted in map(parse, [*requirements(), EXLLAMA])
        if wanted.name.replace("-", "_").lower() == name.lower()
    )


def unpack_wheels(work: Path) -> Path:
    """Into a folder that lasts: torch compiles the extension again if its sources move or are rewritten."""
    site = work / f"site-py{sys.version_info[0]}.{sys.version_info[1]}"
    wheels = sorted(filter(is_needed, KIT.glob("*.whl")))
    stamp, names = site / "wheels.txt", "".join(f"{wheel.name}\n" for wheel in wheels)
    if not stamp.exists() or stamp.read_text() != names:
        shutil.rmtree(site, ignore_errors=True)
        site.mkdir()
        try:
            if wheels:
                pip("install", "--no-index", "--no-deps", "--no-compile", "--target", site, *wheels)
        except subprocess.CalledProcessError:
            sys.exit(
                "pip could not unpack the kit. If a wheel is not supported, gather it again for this host's "
                f"Python: make gpu-kit ARGS={sys.version_info[0]}.{sys.version_info[1]}"
            )
        stamp.write_text(names)
    return site


def link_sources(site: Path) -> None:
    """Makes the checkout importable under the names that pyproject.toml gives its folders."""
    shutil.rmtree(site / "gputop_llm", ignore_errors=True)
    for package, folder in project()["tool"]["setuptools"]["package-dir"].items():
        target = site.joinpath(*package.split("."))
        target.mkdir(parents=True, exist_ok=True)
        for source in (ROOT / folder).iterdir():
            if source.name != "__pycache__":
                (target / source.name).symlink_to(source)


def work_folder(arguments: tuple[str, ...]) -> Path:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "gputop-llm-check")
    work: Path = ROOT / parser.parse_known_args(arguments)[0].work
    work.mkdir(mode=0o700, parents=True, exist_ok=True)
    return work


def run(*arguments: str) -> NoReturn:
    work = work_folder(arguments)
    # Code is run from there, and on a shared host anyone can make a folder in /tmp.
    if work.stat().st_uid != os.getuid():
        sys.exit(f"{work} belongs to another user. Give --work a folder of your own.")
    site = unpack_wheels(work)
    link_sources(site)
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "PATH": os.pathsep.join([os.environ.get("PATH", ""), str(site / "bin")]),
    }
    if (site / "exllamav2").exists():
        env.setdefault("TORCH_EXTENSIONS_DIR", str(site / "extensions"))
    if (KIT / "tokenizer.json").exists():
        arguments = ("--tokenizer", str(KIT), *arguments)
    os.chdir(ROOT)
    # In place of this process, so that a signal from `timeout` reaches the check itself.
    os.execve(sys.executable, [sys.executable, "-m", "benchmarks.gpu_check", *arguments], env)


if __name__ == "__main__":
    if sys.argv[1:2] == ["gather"]:
        gather(*sys.argv[2:])
    else:
        run(*sys.argv[2:])
