"""Reading the prompt from a flag, a file or stdin."""

import argparse
import sys

from gputop_llm.cli.text_files import MAX_BYTES, decode_text, read_text_file
from gputop_llm.core.errors import BadInput


def read_prompt(args: argparse.Namespace) -> str | None:
    prompt: str | None = args.prompt
    if "-" in (prompt, args.prompt_file):
        prompt = decode_text(sys.stdin.buffer.read(MAX_BYTES + 1), "Standard input")
    elif args.prompt_file is not None:
        prompt = read_text_file(args.prompt_file, "--prompt-file")
    if prompt is not None and not prompt.strip():
        raise BadInput("The prompt is empty. Give it some text.")
    return prompt
