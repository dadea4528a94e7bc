"""`gputop-llm [MODEL]`: the dashboard."""

import argparse
from contextlib import nullcontext

from gputop_llm.cli import gpus
from gputop_llm.cli.display import add_display, prepare_display
from gputop_llm.cli.flags import add_flags, keywords
from gputop_llm.cli.output import EXITS, has_terminal, print_result
from gputop_llm.cli.parser import Parser
from gputop_llm.core.errors import BadInput, LateProblem
from gputop_llm.requests.run import DashboardRequest
from gputop_llm.store.provenance import program_version

_EPILOG = """\
commands:
  run MODEL -p TEXT   generate once: text on stdout, figures on stderr
  demo [MODEL]        what quantization gains and costs, for a room
  race A B [C ...]    speed, memory and damage of quantizations, side by side
  bench MODEL         curves over lengths, depth and batch size, with error bars
  tune MODEL          the fastest settings for this machine, as a line to paste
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
  gputop-llm                                       watch the GPUs and their processes
  gputop-llm HuggingFaceTB/SmolLM2-360M-Instruct   chat beside them
  gputop-llm turboderp/Llama-3.1-8B-Instruct-exl2@4.0bpw -p "Why is the sky blue?"
"""


def arguments() -> Parser:
    parser = Parser(
        "gputop-llm",
        "Watch a model generate beside live GPU readings, and see which limit binds it.",
        _EPILOG,
    )
    add_flags(parser, DashboardRequest)
    parser.add_argument("-1", "--once", action="store_true", help="print one report, as `gpus` does")
    parser.add_argument("--json", action="store_true", help="print that report as JSON")
    parser.add_argument("-V", "--version", action="store_true", help="print the version")
    gpus.add_fleet(parser)
    add_display(parser)
    return parser


def main(args: argparse.Namespace) -> int:
    if args.version:
        print(f"gputop-llm {program_version()}")
        return 0
    request = DashboardRequest(**keywords(args, DashboardRequest), dcgm=args.dcgm, prometheus=args.prometheus)
    if (request.prompt or request.prompt_file) and not (request.model or request.default_model):
        raise BadInput("A prompt needs a model: gputop-llm MODEL -p TEXT.")
    if args.once or args.json or not has_terminal():
        return _report(args, request)
    return _show(args, request)


def _report(args: argparse.Namespace, request: DashboardRequest) -> int:
    if request.record:
        raise BadInput("Without a terminal there is no dashboard to record. Record `run`, `race` or `bench`.")
    if request.model is None and not request.default_model:
        return gpus.main(args)
    from gputop_llm.calls.server_traffic import server_traffic
    from gputop_llm.models.spec import names_a_server

    if not request.model or not names_a_server(request.model) or request.prompt or request.prompt_file:
        raise BadInput(
            "The dashboard needs a terminal and prints no report of a model. "
            "Use `gputop-llm run MODEL -p TEXT`."
        )
    print_result(server_traffic(request.load(request.model), request.api_key()), args.json)
    return 0


def _show(args: argparse.Namespace, request: DashboardRequest) -> int:
    prompt, display = request.read_prompt(request.prompt), prepare_display(args)
    from gputop_llm.cli.dashboard_controller import DashboardController

    with (
        request.recorder("dashboard", saves=True) as recorder,
        DashboardController(request, recorder, args.low_bandwidth) as session,
    ):
        # The model starts loading while Textual is imported.
        if session.first_model:
            session.load(session.first_model)
        if prompt:
            session.ask(prompt)
        from gputop_llm.tui.first_frame import first_frame
        from gputop_llm.tui.monitor.view import View

        on_fleet, only = session.has_fleet and not session.first_model, tuple(request.only or ())
        is_monitor = not session.has_fleet and not session.first_model
        view = View(only, display.blocks, request.read_only)
        with first_frame(session, view, display) if is_monitor else nullcontext() as usual_modes:
            from gputop_llm.tui.terminal import show_dashboard

            ending = show_dashboard(session, prompt, on_fleet, display, only, request.read_only, usual_modes)
    if recorder.failure:
        raise LateProblem(recorder.failure)
    return EXITS[ending]
