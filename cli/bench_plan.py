"""From a bench's arguments to its cells."""

import argparse
from typing import NamedTuple

from gputop_llm.cli import options
from gputop_llm.cli.saved_results import saved_cells
from gputop_llm.core.commands import Load
from gputop_llm.core.errors import BadInput
from gputop_llm.core.sweep import MOST_CELLS, MOST_STREAMS, Cell, Limits, grid
from gputop_llm.models.spec import names_a_server

DEFAULT_REPEATS = 3
_MOST_TOKENS = 2**22


class BenchPlan(NamedTuple):
    load: Load
    cells: tuple[Cell, ...] | None
    """None for the default sweep, which depends on the model's speed."""
    repeats: int = DEFAULT_REPEATS
    limits: Limits = Limits()


def add_sweep_options(parser: options.Parser) -> None:
    parser.add_argument("model", type=options.model_name, metavar="MODEL", help=options.MODEL_HELP)
    add, usual = parser.add_argument_group("sweep (each LIST as in 1,4,16)").add_argument, Cell()
    for flag, low, high, meaning in (
        ("--prompt-tokens", 1, _MOST_TOKENS, f"prompt lengths (beside another list: {usual.prompt_tokens})"),
        ("--gen-tokens", 1, _MOST_TOKENS, f"answer lengths (beside another list: {usual.gen_tokens})"),
        ("--depth", 0, _MOST_TOKENS, "tokens in the cache before the prompt"),
        ("--batch", 1, MOST_STREAMS, "streams at once; for a server, concurrent requests"),
    ):
        add(
            flag,
            type=options.listed(options.within(int, low, high)),
            action="extend",
            metavar="LIST",
            help=meaning,
        )
    add(
        "--rate",
        type=options.listed(options.within(float, 0.001, 10**5)),
        action="extend",
        metavar="LIST",
        help="for a server: requests a second, arriving at random",
    )
    add(
        "--requests",
        type=options.within(int, 1, MOST_STREAMS),
        metavar="N",
        help="per repeat at each --rate (default: ten seconds' worth, at least 20)",
    )
    add("--like", metavar="FILE", help="measure the cells of a saved result, to compare with it")
    add(
        "--repeat", type=options.within(int, 1, 1000), default=DEFAULT_REPEATS, metavar="N", help="default: 3"
    )
    add(
        "--max-ttft",
        type=options.seconds,
        metavar="S",
        help="a limit on the time to first token: 0.5 or 500ms",
    )
    add(
        "--min-tok-s",
        type=options.within(float, 0.001, 10**9),
        metavar="N",
        help="a limit on a stream's rate",
    )


def _loads(args: argparse.Namespace) -> list[tuple[int, float | None]]:
    if not args.rate:
        return [(batch, None) for batch in args.batch or [1]]
    if args.batch:
        raise BadInput(
            "--rate and --batch are two kinds of load. Drop --batch; --requests sets how many arrive."
        )
    return [(args.requests or min(MOST_STREAMS, max(20, round(10 * rate))), rate) for rate in args.rate]


def plan_bench(args: argparse.Namespace, load: Load) -> BenchPlan:
    usual, cells = Cell(), None
    if args.prompt_tokens or args.gen_tokens or args.depth or args.batch or args.rate:
        if args.like:
            raise BadInput("--like gives the whole sweep. Drop it, or drop the lists.")
        loads = _loads(args)
        axes = (
            args.prompt_tokens or [usual.prompt_tokens],
            args.gen_tokens or [usual.gen_tokens],
            args.depth or [0],
        )
        count = len(axes[0]) * len(axes[1]) * len(axes[2]) * len(loads)
        if count > MOST_CELLS:
            raise BadInput(f"These lists make {count:,} cells, and the most is {MOST_CELLS}. Shorten them.")
        cells = grid(*axes, loads)
    elif args.like:
        cells = saved_cells(args.like)
    if any(cell.rate for cell in cells or ()) and not names_a_server(load.model):
        raise BadInput(
            "Arrival rates need a server, which takes requests at any time. Use --batch for a local model."
        )
    if args.requests and not args.rate:
        raise BadInput("--requests applies to --rate. Add that, or use --batch.")
    return BenchPlan(load, cells, args.repeat, Limits(args.max_ttft, args.min_tok_s))
