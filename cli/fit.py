"""`gputop-llm fit`: will it fit, how fast would it run, and on which card."""

import argparse
import textwrap

from gputop_llm.calls.fit import fit
from gputop_llm.cli.flags import add_flags, keywords
from gputop_llm.cli.output import print_outcome
from gputop_llm.cli.parser import Parser, add_json
from gputop_llm.models.built_in import DESIGNS
from gputop_llm.requests.fit import FitRequest

_EPILOG = f"""\
{textwrap.fill(f"built-in shapes: {', '.join(DESIGNS)}", 80, break_on_hyphens=False)}

examples:
  gputop-llm fit llama-3-8b --quant Q4_K_M --context 8k
  gputop-llm fit llama-3-70b --gpu "4x RTX 4000 Ada" --gpu "A100 PCIe 80GB"
  gputop-llm fit qwen3-32b --quant 4.0bpw --gpu 3090 --price 700 --electricity 0.30
  gputop-llm fit gpt-oss-120b --gpu 3090 --ram 96G --ram-bandwidth 60
  gputop-llm fit qwen3-32b --engine vllm --quant FP8 --users 50 --min-tok-s 20
  gputop-llm fit llama-3.3-70b --budget 3000
  gputop-llm fit --gpu 4090
"""


def arguments() -> Parser:
    parser = Parser("gputop-llm fit", "Predict whether a model fits a card, and how fast it runs.", _EPILOG)
    add_flags(parser, FitRequest)
    add_json(parser)
    return parser


def main(args: argparse.Namespace) -> int:
    print_outcome(lambda: fit(**keywords(args, FitRequest)), args.json)
    return 0
