"""`gputop-llm replay`: a recording, in the same screens or as the same result."""

import argparse
import contextlib
import sys

from gputop_llm.calls.replay import read_recording
from gputop_llm.cli.display import add_display, prepare_display
from gputop_llm.cli.output import EXITS, print_json, say, wants_screen, width_of
from gputop_llm.cli.parser import Parser, add_plain, argument_type
from gputop_llm.core.errors import LateProblem
from gputop_llm.requests.exports import EXPORT
from gputop_llm.requests.values import within
from gputop_llm.runtime.player import FASTEST, SLOWEST, Player
from gputop_llm.store.recording import Recording

_EPILOG = """\
It needs no GPU and no engine. Space pauses, the arrows seek, + and - set the speed.

examples:
  gputop-llm run model.gguf -p Hello --record hello.jsonl
  gputop-llm replay hello.jsonl --speed 4
  gputop-llm replay hello.jsonl --export hello.html
"""


def arguments() -> Parser:
    parser = Parser("gputop-llm replay", "Play a recording made with --record or Ctrl+S.", _EPILOG)
    speed, start = argument_type(within(float, SLOWEST, FASTEST)), argument_type(within(float, 0, 10**9))
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--speed", type=speed, default=1, metavar="X", help="default: 1")
    parser.add_argument(
        "--from", dest="start", type=start, default=0, metavar="S", help="start this many seconds in"
    )
    parser.add_argument("--export", action="append", metavar="FILE", help=f"{EXPORT.help}; it does not play")
    parser.add_argument(
        "--no-text",
        action="store_true",
        default=None,
        help="keep prompts and answers out of an exported page",
    )
    add_plain(parser)
    add_display(parser)
    return parser


def _play(args: argparse.Namespace) -> int:
    with contextlib.closing(Recording(args.file)) as recording:
        display = prepare_display(args)
        from gputop_llm.tui.terminal import show_replay

        with contextlib.closing(Player(recording, args.speed, args.start)) as player:
            return EXITS[show_replay(player, display)]


def main(args: argparse.Namespace) -> int:
    if wants_screen(args) and not args.export:
        return _play(args)
    replayed = read_recording(args.file, args.export, args.no_text)
    if args.json:
        print_json(replayed.result.to_dict())
    else:
        for text, is_output in replayed.parts(width_of(sys.stdout)):
            say(text, sys.stdout if is_output else sys.stderr)
    for note in replayed.notes:
        say(f"note: {note}")
    if replayed.unsaved:
        raise LateProblem(replayed.unsaved)
    return 0
