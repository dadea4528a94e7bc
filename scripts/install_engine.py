"""Installs an engine for `make`, behind one line of progress. It runs in .venv, once the base is there.

Usage: install_engine.py best | ENGINE | ENGINE-cpu. It prints the name of the engine that can now run.
"""

import sys

from gputop_llm.cli.doctor import install_engine
from gputop_llm.core.errors import Problem

if __name__ == "__main__":
    try:
        wanted = sys.argv[1]
        engine = None if wanted == "best" else wanted.removesuffix("-cpu")
        print(install_engine(engine, cuda=not wanted.endswith("-cpu")))
    except Problem as problem:
        sys.exit(str(problem))
    except KeyboardInterrupt:
        sys.exit(130)
