"""What every stored result says of its origin."""

import time


def program_version() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("gputop-llm")
    except PackageNotFoundError:  # The GPU check runs from a bare checkout.
        return "unknown"


def now_text() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
