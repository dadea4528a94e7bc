"""`gputop-llm cache`: the conversions and quantizations that were made here."""

import argparse
import sys

from gputop_llm.cli.output import print_json, say
from gputop_llm.cli.parser import Parser, add_json
from gputop_llm.core.units import counted, decimal
from gputop_llm.models.conversion.derived import derived_files, derived_folder, remove_derived

_EPILOG = """\
Downloads are in the Hugging Face cache, which `hf cache` manages; this never touches them.

examples:
  gputop-llm cache clear Q4_0"""


def arguments() -> Parser:
    parser = Parser("gputop-llm cache", "List or clear the converted and quantized models.", _EPILOG)
    parser.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    parser.add_argument(
        "match", nargs="?", default="", metavar="TEXT", help="only the files whose name holds this"
    )
    add_json(parser)
    return parser


def main(args: argparse.Namespace) -> int:
    files = {path: size for path, size in derived_files().items() if args.match.lower() in path.name.lower()}
    clearing = args.action == "clear"
    if clearing:
        files = {path: size for path, size in files.items() if remove_derived(path)}
    if args.json:
        listed = [{"name": path.name, "bytes": size} for path, size in files.items()]
        print_json({"folder": str(derived_folder()), "files": listed, "removed": clearing})
        return 0
    for path, size in files.items():
        say(f"{decimal(size, 'B'):>8}  {path.name}", sys.stdout)
    total = f"{counted(len(files), 'file')}, {decimal(sum(files.values()), 'B')}"
    say(f"{'Removed ' if clearing else ''}{total} in {derived_folder()}", sys.stdout)
    return 0
