"""`gputop-llm quantize`: a quantization written to a new path, to prepare a demo beforehand."""

import argparse
import os
import sys

from gputop_llm.cli.output import EXIT_INTERRUPTED, StatusLine, print_json, say
from gputop_llm.cli.parser import Parser, add_json, argument_type
from gputop_llm.core.commands import CONVERTER_VARIABLE
from gputop_llm.core.events import Progress
from gputop_llm.core.text import one_line
from gputop_llm.core.units import decimal
from gputop_llm.requests import values
from gputop_llm.store.text_files import user_path

_EPILOG = """\
EXL2 (2.0bpw, 3.0bpw, 4.0bpw, 5.0bpw, 6.0bpw, 8.0bpw) is a folder, made by round-to-nearest
with no GPU and no torch. A GGUF type (Q8_0, Q4_K_M, Q4_0, F16...) is a file, made by llama.cpp.

examples:
  gputop-llm quantize HuggingFaceTB/SmolLM2-360M-Instruct --quant 4.0bpw --out smol-4.0bpw
  gputop-llm quantize ./model-F16.gguf --quant Q4_K_M --out model-Q4_K_M.gguf
"""


def arguments() -> Parser:
    parser = Parser("gputop-llm quantize", "Write a quantization of a model to a new path.", _EPILOG)
    add = parser.add_argument
    add(
        "model",
        type=argument_type(values.text),
        metavar="MODEL",
        help="an unquantized folder, .gguf file or hub id",
    )
    add(
        "--quant", required=True, metavar="NAME", help="EXL2 bits such as 4.0bpw, or a GGUF type such as Q4_0"
    )
    add("--out", required=True, metavar="PATH", help="the new folder (EXL2) or file (GGUF); never replaced")
    add("--converter", metavar="PATH", help="llama.cpp's source, for its converter (default: from PATH)")
    add_json(parser)
    return parser


def main(args: argparse.Namespace) -> int:
    from gputop_llm.engines.process import lifetime
    from gputop_llm.engines.quantizing import quantize_model

    if args.converter:
        os.environ[CONVERTER_VARIABLE] = args.converter
    status = StatusLine()

    def report(
        stage: str, done: float | None = None, total: float | None = None, in_bytes: bool = False
    ) -> None:
        status.show(stage, Progress(0, stage, done, total, in_bytes).amount)

    try:
        made = quantize_model(args.model, args.quant, user_path(args.out), report)
    except KeyboardInterrupt:
        # The partial output is gone. llama.cpp's thread cannot be stopped, and an ordinary exit waits for it.
        status.close()
        lifetime.end(EXIT_INTERRUPTED)
    finally:
        status.close()
    if args.json:
        print_json(made._asdict() | {"path": str(made.path)})
        return 0
    bits = f"{made.bits_per_weight:.3g} bits per weight" if made.bits_per_weight else None
    facts = (f"{made.format} {made.quant}", made.rounding, bits, decimal(made.bytes, "B"))
    say(one_line(f"Wrote {made.path}: {', '.join(filter(None, facts))}"), sys.stdout)
    return 0
