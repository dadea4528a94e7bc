"""The flags and the environment that decide how a screen looks."""

import argparse
import contextlib
import gc
import os
from pathlib import Path

from gputop_llm.cli.parser import Parser
from gputop_llm.core.display import Display
from gputop_llm.core.errors import Problem


def add_display(parser: Parser) -> None:
    add = parser.add_argument_group("display").add_argument
    add(
        "-U",
        "--ascii",
        action="store_true",
        default=None,
        help="only ASCII; the default in a locale without UTF-8",
    )
    add("--no-color", action="store_true", help="no colours, as with NO_COLOR")
    add("--light", action="store_true", help="a light background")
    add("--blocks", action="store_true", help="charts of block characters, for a font without braille")
    add("--low-bandwidth", action="store_true", help="one frame a second, for a slow link")


def _locale_lacks_utf8() -> bool:
    """Python rewrites LC_CTYPE under the C locale; the kernel keeps what was really passed."""
    given = dict(os.environ)
    with contextlib.suppress(OSError):
        entries = Path("/proc/self/environ").read_bytes().decode(errors="replace").split("\0")
        given = {name: value for name, _, value in (entry.partition("=") for entry in entries)}
    locale = next(filter(None, map(given.get, ("LC_ALL", "LC_CTYPE", "LANG"))), "utf8")
    return "utf8" not in locale.lower().replace("-", "")


def prepare_display(args: argparse.Namespace) -> Display:
    """Call it before Textual is imported, which reads the environment once."""
    gc.disable()  # Importing makes no garbage; the app turns it on again.
    for name in ("COLUMNS", "LINES"):  # They would override the real size.
        os.environ.pop(name, None)
    colour = not args.no_color and not os.environ.pop("NO_COLOR", "")  # Textual counts an empty one as set.
    if not colour:
        os.environ["NO_COLOR"] = "1"
    # GNU screen garbles 24-bit colour, whatever COLORTERM says of the terminal outside it.
    in_screen = "STY" in os.environ or (
        os.environ.get("TERM", "").startswith("screen") and "TMUX" not in os.environ
    )
    if in_screen or args.low_bandwidth:
        os.environ.pop("COLORTERM", None)
    only_ascii = _locale_lacks_utf8() if args.ascii is None else args.ascii
    return Display(only_ascii, colour, args.light, args.low_bandwidth, getattr(args, "blocks", False))


def raise_unless_quit(ending: str) -> None:
    """Tell the library how a screen ended, in the exceptions that it expects."""
    if ending == "signal":
        raise KeyboardInterrupt
    if ending == "crash":
        raise Problem("The screen failed; its report is above. Use --plain, and please report this.")
