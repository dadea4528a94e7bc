"""`gputop-llm [MODEL]`: the dashboard."""

import argparse

from gputop_llm.cli import options
from gputop_llm.cli.display import add_display, prepare_display
from gputop_llm.cli.output import EXITS, has_terminal, program_version
from gputop_llm.cli.prompt import read_prompt
from gputop_llm.cli.server_options import add_fleet, add_server
from gputop_llm.core.errors import BadInput

_EPILOG = """\
commands:
  run MODEL -p TEXT   generate once: text on stdout, figures on stderr
  race A B [C ...]    speed, memory and damage of quantizations, side by side
  bench MODEL         curves over lengths, depth and batch size, with error bars
  compare OLD NEW     two saved results side by side; a regression gate
  fit MODEL           will it fit, how fast would it run, and on which card
  replay FILE         play what --record or Ctrl+S saved
  gpus                one report of every GPU
  quantize MODEL      write a quantization (EXL2 or GGUF) to a new path
  cache [clear]       the converted and quantized models
  completion SHELL    a completion script for bash, zsh or fish
  doctor              what is installed, what is missing, and the fix

examples:
  gputop-llm localhost:8000                        watch a running server
  gputop-llm --prometheus http://monitor:9090      watch a fleet
  gputop-llm                                       watch the GPUs
  gputop-llm HuggingFaceTB/SmolLM2-360M-Instruct   chat beside them
  gputop-llm turboderp/Llama-3.1-8B-Instruct-exl2@4.0bpw -p "Why is the sky blue?"
"""


def arguments() -> options.Parser:
    parser = options.Parser(
        "gputop-llm",
        "Watch a model generate beside live GPU readings, and see which limit binds it.",
        _EPILOG,
    )
    parser.add_argument("model", nargs="?", type=options.model_name, metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument(
        "--default-model", action="store_true", help="without a MODEL, load one that suits this machine"
    )
    options.add_prompt(parser)
    parser.add_argument("-1", "--once", action="store_true", help="print one report, as `gpus` does")
    parser.add_argument("--json", action="store_true", help="print that report as JSON")
    parser.add_argument(
        "--interval",
        type=options.within(float, 0.2, 60),
        metavar="S",
        help="seconds between readings (default: 0.5, or 2 with --low-bandwidth)",
    )
    parser.add_argument("-V", "--version", action="store_true", help="print the version")
    options.add_recording(parser)
    add_server(parser)
    add_fleet(parser)
    options.add_loading(parser)
    options.add_generation(parser)
    add_display(parser)
    return parser


def main(args: argparse.Namespace) -> int:
    if args.version:
        print(f"gputop-llm {program_version()}")
        return 0
    args.fallback = None
    if args.model is None and getattr(args, "default_model", False):
        _choose_model(args)
    if args.model is None and (args.prompt or args.prompt_file):
        raise BadInput("A prompt needs a model: gputop-llm MODEL -p TEXT.")
    if args.once or args.json or not has_terminal():
        return _report(args)
    return _show(args, read_prompt(args))


def _choose_model(args: argparse.Namespace) -> None:
    from gputop_llm.core.commands import SUGGESTED
    from gputop_llm.engines.setup.provision import suggested_model

    args.model = SUGGESTED if args.engine == "llamacpp" else suggested_model()
    args.fallback = SUGGESTED if args.model != SUGGESTED else None


def _report(args: argparse.Namespace) -> int:
    if args.record:
        raise BadInput("Without a terminal there is no dashboard to record. Record `run`, `race` or `bench`.")
    if args.model is None:
        from gputop_llm.cli import gpus

        return gpus.main(args)
    from gputop_llm.cli.server_report import report_server
    from gputop_llm.models.spec import names_a_server

    if not names_a_server(args.model) or args.prompt or args.prompt_file:
        raise BadInput(
            "The dashboard needs a terminal and prints no report of a model. Use `gputop-llm run MODEL -p "
            "TEXT`."
        )
    return report_server(args)


def _show(args: argparse.Namespace, prompt: str | None) -> int:
    display = prepare_display(args)
    from gputop_llm.cli.dashboard_session import DashboardSession
    from gputop_llm.cli.journal import Journal

    with Journal("dashboard", args, saves=True) as journal, DashboardSession(args, journal) as session:
        # The model starts loading while Textual is imported.
        if args.model:
            session.load(args.model)
        if prompt:
            session.ask(prompt)
        from gputop_llm.tui.terminal import show_dashboard

        ending = show_dashboard(session, prompt, session.has_fleet and not args.model, display)
    return EXITS[ending]
