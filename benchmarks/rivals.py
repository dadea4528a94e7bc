"""The programs that ours is measured against, each installed apart on first use."""

import subprocess
import sys
from pathlib import Path

_FOLDER = Path(__file__).parents[1] / ".rivals"
_VERSIONS = {"llama-benchy": "0.4.0", "nvitop": "1.7.2"}


def rival(name: str) -> str:
    program = _FOLDER / name / "bin" / name
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", _FOLDER / name], check=True)
        install = [program.with_name("pip"), "install", "--quiet", f"{name}=={_VERSIONS[name]}"]
        subprocess.run(install, check=True, capture_output=True)
    return str(program)
