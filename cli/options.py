"""The flags that several commands share, and the requests they stand for."""

import argparse
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, TypeVar

from gputop_llm.core.errors import BadInput

if TYPE_CHECKING:
    from gputop_llm.core.commands import Load, Settings

Number = TypeVar("Number", int, float)
MODEL_HELP = "a folder, a .gguf file, a hub id (owner/name[@revision][:QUANT]) or a server's address"


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, epilog: str, add_help: bool = True) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        # An abbreviation that works today would break when a flag is added.
        super().__init__(
            prog, None, description, epilog, formatter_class=formatter, add_help=add_help, allow_abbrev=False
        )

    def error(self, message: str) -> NoReturn:
        # The rest of the line may be a key.
        if "unrecognized" in message and re.search(r"--?[\w-]*(key|token)\b", message):
            raise BadInput(
                "A key is never a flag, which other users could read. Set GPUTOP_LLM_API_KEY, or use "
                "--api-key-file."
            )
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


def listed(parse: Callable[[str], Number]) -> Callable[[str], list[Number]]:
    def parse_all(text: str) -> list[Number]:
        parts = [part.strip() for part in text.strip(", ").split(",")]
        if any(len(part) > 1 and part.startswith("0") and part.isdigit() for part in parts):
            raise argparse.ArgumentTypeError(f"commas part the numbers of '{text}', so write 1024, not 1,024")
        return [parse(part) for part in parts]

    return parse_all


def names(text: str) -> list[str]:
    items = [item.strip() for item in utf8(text).split(",")]
    if not all(items):
        raise argparse.ArgumentTypeError(f"'{text}' has an empty entry")
    return items


def kv_name(text: str) -> str:
    return text.lower().replace("fp16", "f16").removesuffix("_0")


def seconds(text: str) -> float:
    figure = text.strip().lower()
    if figure.endswith("ms"):
        return within(float, 0.001, 10**9)(figure[:-2]) / 1000
    return within(float, 0.000001, 10**6)(figure.removesuffix("s"))


def utf8(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("it is not valid UTF-8; convert it with iconv") from None
    return text


def model_name(text: str) -> str:
    """An address is checked at once, before it can be shown or recorded with a password in it."""
    from gputop_llm.core.address import parse_address
    from gputop_llm.models.spec import names_a_server

    if names_a_server(utf8(text)):
        parse_address(text)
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


def add_results(parser: Parser, exports: tuple[str, ...] = ()) -> None:
    """For a command that has a screen of its own."""
    add_json(parser)
    parser.add_argument("--plain", action="store_true", help="print the result, even on a terminal")
    if exports:
        meaning = f"save the result as {', '.join(exports)}; repeatable"
        parser.add_argument("--export", action="append", default=[], metavar="FILE", help=meaning)


def add_recording(parser: Parser) -> None:
    parser.add_argument("--record", metavar="FILE", help="write every event to a new file, for `replay`")
    parser.add_argument("--no-text", action="store_true", help="leave prompts and output out of recordings")


def add_prompt(parser: Parser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-p", "--prompt", type=utf8, metavar="TEXT", help="the prompt; - reads it from stdin")
    source.add_argument("--prompt-file", metavar="FILE", help="read the prompt from a file")


def add_loading(parser: Parser, kv: bool = True) -> None:
    add = parser.add_argument_group("loading").add_argument
    add("--engine", choices=["exllamav2", "llamacpp"], help="override the automatic choice")
    add(
        "--install",
        action="store_true",
        help="install the engine with pip if it is missing, as `make run` does",
    )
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
            type=kv_name,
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


def add_generation(parser: Parser) -> None:
    add = parser.add_argument_group("generation").add_argument
    add("--max-tokens", type=within(int, 1, 2**24), metavar="N", help="the longest answer (default: 512)")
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


def load_request(args: argparse.Namespace) -> "Load":
    """What every model of this command is loaded with."""
    from gputop_llm.cli.server_options import server_options
    from gputop_llm.core.commands import Load
    from gputop_llm.core.model import Rates

    return Load(
        model=getattr(args, "model", None) or "",
        engine=args.engine,
        context=args.context,
        threads=args.threads,
        gpu_split=args.gpu_split,
        tensor_parallel=args.tensor_parallel,
        gpu_layers=args.gpu_layers,
        kv=getattr(args, "kv", "f16"),
        roofs=Rates(args.bandwidth and args.bandwidth * 1e9, args.tflops and args.tflops * 1e12),
        measure=args.measure_roofs,
        server=server_options(args),
        install=getattr(args, "install", False),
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
