"""Settings as words of a command line: ours, and llama-server's."""

import os
import shlex

from gputop_llm.core.commands import Load
from gputop_llm.core.folds.tune import TuneSnapshot
from gputop_llm.core.speculation import llama_server_flags
from gputop_llm.core.text import one_line
from gputop_llm.core.tuning.llama_flags import USUAL_CHUNK, speed_flags

SETTINGS = (
    "context", "threads", "prefill_threads", "chunk", "flash_attn", "gpu_layers", "cpu_moe", "gpu_split",
    "tensor_parallel", "kv", "draft", "draft_tokens",
)  # fmt: skip
_SERVER_BATCH = 2048


def quoted(word: str) -> str:
    """For a shell. Characters that a terminal would obey are spelled as bytes, which needs bash or zsh."""
    if word.isprintable():
        return shlex.quote(word)
    plain = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in "'\\" else f"\\x{byte:02x}"
        for byte in os.fsencode(word)
    )
    return f"$'{''.join(plain)}'"


def _operand(name: str) -> str:
    return f"./{name}" if name.startswith("-") else name


def _flag(name: str, value: object) -> list[str]:
    flag = f"--{name.replace('_', '-')}"
    if value is True:
        return [flag]
    return [
        flag,
        ",".join(f"{size:g}" for size in value) if isinstance(value, tuple) else _operand(str(value)),
    ]


def changes(load: Load, before: Load) -> str:
    """What differs, as the flags that would make it so."""
    unset = {"gpu_layers": "all", "gpu_split": "auto", "draft": "none", "tensor_parallel": "off"}
    words = [load.model.rpartition(":")[2]] if load.model != before.model else []
    for name in SETTINGS:
        value = getattr(load, name)
        if value != getattr(before, name):
            words += _flag(name, unset.get(name, "default") if value is None or value is False else value)
    return one_line(" ".join(words))


def run_command(load: Load) -> str:
    """A whole `gputop-llm run` line, but for the prompt."""
    words, default = ["gputop-llm", "run", _operand(load.model)], Load("")
    for name in ("engine", *SETTINGS):
        if getattr(load, name) != getattr(default, name):
            words += _flag(name, getattr(load, name))
    return " ".join(map(quoted, words))


def server_command(tune: TuneSnapshot, index: int) -> str | None:
    """None unless the model is a GGUF file, and so is any draft model as it was named."""
    contender = tune.contenders[index]
    load = contender.load
    loaded = (each.model for each in tune.contenders if each.model and each.load.model == load.model)
    model = contender.model or next(loaded, None)
    if model is None or model.file is None or tune.model is None:
        return None
    if load.draft not in (None, "ngram") and not str(load.draft).lower().endswith(".gguf"):
        return None
    streams = tune.goal.batch
    flags: dict[str, object] = {
        "--model": model.file,
        "--ctx-size": streams * model.context,
        "--parallel": streams,
    }
    if (load.chunk or USUAL_CHUNK) > _SERVER_BATCH:
        flags["--batch-size"] = load.chunk
    flags |= speed_flags(load, load.threads or tune.model.threads or 1)
    flags |= llama_server_flags(load.draft, load.draft_tokens)
    for name in ("--cache-type-k", "--cache-type-v") if load.kv == "f16" else ():
        del flags[name]
    return " ".join(
        quoted(str(word)) for word in ("llama-server", *(w for pair in flags.items() for w in pair))
    )
