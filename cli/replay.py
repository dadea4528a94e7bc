"""`gputop-llm replay`: a recording, in the same screens or as the same result."""

import argparse
import contextlib
import sys

from gputop_llm.cli import options
from gputop_llm.cli.bench import print_bench
from gputop_llm.cli.display import add_display, prepare_display
from gputop_llm.cli.gpu_report import print_sample
from gputop_llm.cli.output import EXITS, has_terminal, print_json, say
from gputop_llm.cli.player import FASTEST, SLOWEST, Player
from gputop_llm.cli.race_export import race_text
from gputop_llm.cli.recording import IMPOSSIBLE, Header, Recording
from gputop_llm.cli.replay_json import folded, replay_json
from gputop_llm.cli.run_text import print_figures
from gputop_llm.core.folds.replay import ReplayState
from gputop_llm.core.text import one_line

_EPILOG = """\
It needs no GPU and no engine. Space pauses, the arrows seek, + and - set the speed.

examples:
  gputop-llm run model.gguf -p Hello --record hello.jsonl
  gputop-llm replay hello.jsonl --speed 4
"""


def _print(header: Header, sitting: ReplayState) -> None:
    snapshot, race, bench = sitting.state.snapshot(), sitting.race.snapshot(), sitting.bench.snapshot()
    say(one_line(f"Replay of a {header.command} recorded {header.date}"))
    if header.command == "dashboard" and snapshot.sample:
        print_sample(snapshot.sample)
    for run in snapshot.runs:
        say(run.answer, sys.stdout)
        print_figures(run, header.explain, snapshot.probe if run is snapshot.runs[-1] else ())
    if snapshot.failure:
        say(f"It failed: {snapshot.failure.message}")
    if race.lanes:
        say(race_text(race), sys.stdout)
    print_bench(bench, as_json=False)


def arguments() -> options.Parser:
    parser = options.Parser("gputop-llm replay", "Play a recording made with --record or Ctrl+S.", _EPILOG)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument(
        "--speed", type=options.within(float, SLOWEST, FASTEST), default=1, metavar="X", help="default: 1"
    )
    parser.add_argument(
        "--from",
        dest="start",
        type=options.within(float, 0, 10**9),
        default=0,
        metavar="S",
        help="start this many seconds in",
    )
    options.add_results(parser)
    add_display(parser)
    return parser


def main(args: argparse.Namespace) -> int:
    with contextlib.closing(Recording(args.file)) as recording:
        if has_terminal() and not args.json and not args.plain:
            display = prepare_display(args)
            from gputop_llm.tui.terminal import show_replay

            with contextlib.closing(Player(recording, args.speed, args.start)) as player:
                return EXITS[show_replay(player, display)]
        try:
            sitting, cut_short = folded(recording)
            if args.json:
                print_json(replay_json(recording.header, sitting, cut_short))
            else:
                _print(recording.header, sitting)
        except IMPOSSIBLE:
            raise recording.impossible() from None
    if cut_short:
        say(f"note: {args.file} was cut short, as by a crash. It is replayed up to the cut.")
    if recording.header.partial:
        say(f"note: {args.file} lacks its start, which was no longer held when it was saved.")
    return 0
