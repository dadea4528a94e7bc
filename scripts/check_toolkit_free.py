"""Proves that ExLlamaV2's extension builds and loads with pip's compiler alone. It needs no GPU.

Usage: check_toolkit_free.py FOLDER. It installs the `exllama` extra into FOLDER/venv (about 6 GB), and
compiles for about 20 CPU-minutes in a mount namespace that hides every system toolkit. A second run resumes.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HIDE_TOOLKITS = """
for toolkit in /usr/local/cuda* /opt/cuda*; do
    if [ -d "$toolkit" ]; then mount -t tmpfs none "$toolkit"; fi
done
for nvcc in $(which -a nvcc); do mount --bind /dev/null "$nvcc"; done
exec "$@"
"""


def build() -> None:
    """Runs in the new environment, with the toolkits hidden."""
    from gputop_llm.engines.exllamav2 import environment
    from gputop_llm.engines.setup import toolchain

    assert toolchain.system_nvcc() is None, "a system toolkit is still visible"
    print(f"compiler: {toolchain.pip_nvcc()}", flush=True)
    printed = set()

    def report(stage: str, done: float | None = None, total: float | None = None, *_: object) -> None:
        if (stage, done) not in printed:
            printed.add((stage, done))
            print(stage, f"{done} of {total}" if total else "", flush=True)

    environment.import_library(report, print)  # type: ignore[arg-type]
    extension = sys.modules["exllamav2.ext"].ext_c
    assert extension.__file__.endswith(".so") and callable(extension.gemm_half_q_half)
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    runtimes = [path for path in mapped if "libcudart" in path]
    assert runtimes and all(path.startswith(sys.prefix) for path in runtimes), runtimes
    print(f"ok  {extension.__file__} is loaded, with {', '.join(runtimes)}")


def main(folder: Path) -> int:
    python = folder / "venv/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    # From a copy, so that the checkout's own build folder is left alone.
    source = folder / "source"
    shutil.rmtree(source, ignore_errors=True)
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "gpu-kit"))
    subprocess.run([python, "-m", "pip", "install", "--quiet", f"{source}[exllama]"], check=True)
    kept = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
    settings = {"TORCH_CUDA_ARCH_LIST": "9.0", "XDG_CACHE_HOME": str(folder / "cache")}
    script = source / "scripts" / Path(__file__).name
    hidden = ["unshare", "--map-root-user", "--mount", "sh", "-ec", HIDE_TOOLKITS, "sh"]
    return subprocess.run([*hidden, python, script, "--build"], env=settings | kept, check=False).returncode


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if sys.argv[1] == "--build":
        build()
    else:
        sys.exit(main(Path(sys.argv[1]).resolve()))
