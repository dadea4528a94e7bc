"""Running the GPU check on a host with no network.

`gpu_kit.py gather [PYTHON_VERSION]` fills gpu-kit/ on a machine that has one. `gpu_kit.py run ...` unpacks
whatever the host lacks and starts the check. It needs nothing but the standard library and pip.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / "gpu-kit"
PACKAGES = ("cli", "core", "engines", "models", "sensors")
# Everything that the check imports, apart from torch and what torch itself needs.
WHEELS = (
    "huggingface-hub",
    "msgspec",
    "ninja",
    "numpy",
    "nvidia-ml-py",
    "pillow",
    "platformdirs",
    "psutil",
    "rich",
    "safetensors",
    "tokenizers<1",
)
EXLLAMA = "exllamav2==0.3.2"
TOKENIZER = "https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main/"
MOST_BYTES = 56 * 2**20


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
    pip(*download, *WHEELS)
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
    """The host's own packages stay in force, since they were installed to work with its torch."""
    name, carried = wheel.name.split("-")[:2]
    try:
        present = version(name).partition("+")[0]
    except PackageNotFoundError:
        return True
    unfit = {"exllamav2": present != carried, "tokenizers": not present.startswith("0.")}
    return unfit.get(name, False)


def run(*arguments: str) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch)
        if wheels := list(filter(is_needed, KIT.glob("*.whl"))):
            pip("install", "--no-index", "--no-deps", "--no-compile", "--target", site, *wheels)
        (site / "gputop_llm").mkdir()
        for name in PACKAGES:
            (site / "gputop_llm" / name).symlink_to(ROOT / name)
        env = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [scratch, os.environ.get("PYTHONPATH")])),
            "PATH": os.pathsep.join([os.environ.get("PATH", ""), str(site / "bin")]),
        }
        if (KIT / "tokenizer.json").exists():
            arguments = ("--tokenizer", str(KIT), *arguments)
        return subprocess.run(
            [sys.executable, "-m", "benchmarks.gpu_check", *arguments], cwd=ROOT, env=env, check=False
        ).returncode


if __name__ == "__main__":
    if sys.argv[1:2] == ["gather"]:
        gather(*sys.argv[2:])
    else:
        sys.exit(run(*sys.argv[2:]))
