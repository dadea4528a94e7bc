"""The flags that several commands share, and the requests they stand for."""

import argparse
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, TypeVar

from gputop_llm.core.errors import BadInput

if TYPE_CHECKING:
    from gputop_llm.core.commands import Load, Settings

Number = TypeVar("Number", int, float)
MODEL_HELP = "a model folder, a .gguf file or a hub id: owner/name[@revision][:QUANT]"


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, epilog: str, add_help: bool = True) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        # An abbreviation that works today would break when a flag is added.
        super().__init__(
            prog, None, description, epilog, formatter_class=formatter, add_help=add_help, allow_abbrev=False
        )

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See `{self.prog} --help`.")


def within(kind: Callable[[str], Number], low: float, high: float) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            value = kind(text)
        except ValueError:
            value = None
        if value is None or not low <= value <= high:
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"'{text}' is not {noun} from {low:,} to {high:,}")
        return value

    return parse


def utf8(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("it is not valid UTF-8; convert it with iconv") from None
    return text


def _gpu_split(text: str) -> tuple[float, ...] | None:
    if text == "auto":
        return None
    sizes = tuple(within(float, 0, 100_000)(part) for part in text.split(","))
    if math.isclose(sum(sizes), 0):
        raise argparse.ArgumentTypeError("it gives no GPU any memory")
    return sizes


def add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def add_prompt(parser: Parser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-p", "--prompt", type=utf8, metavar="TEXT", help="the prompt; - reads it from stdin")
    source.add_argument("--prompt-file", metavar="FILE", help="read the prompt from a file")


def add_model_options(parser: Parser, kv: bool = True) -> None:
    count = within(int, 1, 2**24)
    add = parser.add_argument_group("loading").add_argument
    add("--engine", choices=["exllamav2", "llamacpp"], help="override the automatic choice")
    add(
        "--context",
        type=within(int, 16, 2**24),
        metavar="N",
        help="tokens of context (default: 4096, or the model's if less)",
    )
    add(
        "--threads",
        type=within(int, 1, 512),
        metavar="N",
        help="CPU threads for llama.cpp (default: cores less one)",
    )
    if kv:
        add(
            "--kv",
            choices=["f16", "q8", "q4"],
            default="f16",
            help="precision of the KV cache (default: f16)",
        )
    add("--gpu-split", type=_gpu_split, metavar="GIB,GIB", help="GiB of weights per GPU (default: auto)")
    add("--tensor-parallel", action="store_true", help="split every layer over the GPUs (EXL2 models)")
    add(
        "--gpu-layers",
        type=within(int, 0, 9999),
        metavar="N",
        help="layers that llama.cpp puts on the GPU (default: all)",
    )

    add = parser.add_argument_group("generation").add_argument
    add("--max-tokens", type=count, metavar="N", help="the longest answer (default: 512)")
    add("--greedy", action="store_true", help="always take the likeliest token")
    add("--temperature", type=within(float, 0, 10), metavar="T", help="default: 0.7")
    add("--top-k", type=within(int, 0, 2**24), metavar="K", help="default: 40; 0 is off")
    add("--top-p", type=within(float, 0.01, 1), metavar="P", help="default: 0.9")
    add("--min-p", type=within(float, 0, 1), metavar="P", help="default: 0")
    add("--repeat-penalty", type=within(float, 0.1, 10), metavar="R", help="default: 1, which is off")
    add("--seed", type=within(int, 0, 2**32 - 2), metavar="N", help="default: random")
    add("--ignore-eos", action="store_true", help="generate --max-tokens even past the end of the answer")
    add("--raw", action="store_true", help="use no chat template")
    add("--system", type=utf8, metavar="TEXT", help="a system prompt")

    add = parser.add_argument_group("roofs").add_argument
    add(
        "--bandwidth",
        type=within(float, 0.001, 10**6),
        metavar="GB_S",
        help="override each device's memory roof",
    )
    add(
        "--tflops",
        type=within(float, 0.0001, 10**6),
        metavar="TFLOP_S",
        help="override each device's compute roof",
    )
    add(
        "--measure-roofs",
        choices=["auto", "always", "never"],
        default="auto",
        help="auto measures once per device, and never on a GPU that others use",
    )


def load_request(args: argparse.Namespace) -> "Load":
    """What every model of this command is loaded with; the caller fills in the model."""
    from gputop_llm.core.commands import Load
    from gputop_llm.core.model import Rates

    return Load(
        model="",
        engine=args.engine,
        context=args.context,
        threads=args.threads,
        gpu_split=args.gpu_split,
        tensor_parallel=args.tensor_parallel,
        gpu_layers=args.gpu_layers,
        kv=getattr(args, "kv", "f16"),
        roofs=Rates(args.bandwidth and args.bandwidth * 1e9, args.tflops and args.tflops * 1e12),
        measure=args.measure_roofs,
    )


def settings(args: argparse.Namespace) -> "Settings":
    from gputop_llm.core.commands import DEFAULT_MAX_TOKENS, Sampling, Settings

    given = {name: value for name in Sampling.__struct_fields__ if (value := getattr(args, name)) is not None}
    if args.greedy:
        if given.get("temperature"):
            raise BadInput("--greedy and --temperature contradict each other. Drop one.")
        given["temperature"] = 0.0
    return Settings(
        args.max_tokens or DEFAULT_MAX_TOKENS, Sampling(**given), args.ignore_eos, args.raw, args.system
    )
