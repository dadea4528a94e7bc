"""The fields that several requests share."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from msgspec.structs import replace

from gputop_llm.core.commands import (
    DEFAULT_MAX_TOKENS,
    FlashAttention,
    KvPrecision,
    Load,
    Sampling,
    ServerOptions,
    Settings,
)
from gputop_llm.core.engines import ENGINES
from gputop_llm.core.errors import BadInput
from gputop_llm.core.events import Event
from gputop_llm.core.model import Rates
from gputop_llm.core.recording import CommandName
from gputop_llm.requests import values
from gputop_llm.requests.access import AUTH_FILE_HELP, read_api_key, readable_auth_file, readable_ca_file
from gputop_llm.requests.base import Flag, Request
from gputop_llm.requests.values import file_name, switch, within
from gputop_llm.store.recorder import Recorder
from gputop_llm.store.text_files import read_text_file

FileName = str | os.PathLike[str]
FileNames = FileName | Sequence[FileName]
MeasureRoofs = Literal["auto", "always", "never"]

MODEL_HELP = "a folder, a .gguf file, a hub id (owner/name[@revision][:QUANT]) or a server's address"
MODEL = Flag(values.model_name, "MODEL", MODEL_HELP, positional=True)
PROMPT = Flag(values.text, "TEXT", "the prompt; - reads it from stdin", spellings=("-p", "--prompt"))
_SERVER = "a server as MODEL (its key is read from GPUTOP_LLM_API_KEY)"
_LOADING, _ROOFS, _GENERATION = "loading", "roofs", "generation"


def export_flag(suffixes: Sequence[str]) -> Flag:
    return Flag(file_name, "FILE", f"save the result as {', '.join(suffixes)}; repeatable", repeats="append")


def optional_name(name: FileName | None) -> str | None:
    return None if name is None else os.fspath(name)


def name_list(names: FileNames) -> list[str]:
    return [os.fspath(names)] if isinstance(names, str | os.PathLike) else [os.fspath(name) for name in names]


@dataclass(kw_only=True)
class ServerAccess(Request):
    shape: Annotated[
        FileName | None,
        Flag(values.model_name, "MODEL", "a model whose headers give the shape, for the verdict", _SERVER),
    ] = None
    api_key_file: Annotated[
        FileName | None, Flag(file_name, "FILE", "read the key from this file instead", _SERVER)
    ] = None
    server_pid: Annotated[
        int | None, Flag(within(int, 1, 2**22), "PID", "its process here, if a container hides it", _SERVER)
    ] = None
    timeout: Annotated[
        float, Flag(values.seconds, "S", "the longest silence in a reply (default: 300)", _SERVER)
    ] = 300
    ca_file: Annotated[
        FileName | None, Flag(file_name, "PEM", "trust this certificate authority, for https", _SERVER)
    ] = None
    auth_file: Annotated[FileName | None, Flag(file_name, "FILE", AUTH_FILE_HELP, _SERVER)] = None

    def api_key(self) -> str | None:
        return read_api_key(optional_name(self.api_key_file))

    def server_options(self) -> ServerOptions:
        ca_file = readable_ca_file(optional_name(self.ca_file))
        auth_file = readable_auth_file(optional_name(self.auth_file))
        shape = optional_name(self.shape)
        return ServerOptions(None, shape, self.server_pid, ca_file, self.timeout, auth_file=auth_file)


@dataclass(kw_only=True)
class OneServedModel(ServerAccess):
    served_model: Annotated[
        str | None,
        Flag(
            values.text,
            "NAME",
            "which of the server's models",
            _SERVER,
            spellings=("--model",),
            dest="served",
        ),
    ] = None

    def server_options(self) -> ServerOptions:
        return replace(super().server_options(), model=self.served_model)


@dataclass(kw_only=True)
class Loading(ServerAccess):
    engine: Annotated[
        str | None, Flag(str, None, "override the automatic choice", _LOADING, tuple(ENGINES))
    ] = None
    install: Annotated[
        bool, Flag(switch, None, "install the engine with pip if it is missing, as `make run` does", _LOADING)
    ] = False
    context: Annotated[
        int | None,
        Flag(
            values.token_count(16, 2**24),
            "N",
            "tokens of context, such as 8192 or 8k (default: 4096, or the model's if less)",
            _LOADING,
            short="-c",
        ),
    ] = None
    threads: Annotated[
        int | None,
        Flag(
            within(int, 1, 512),
            "N",
            "CPU threads for llama.cpp (default: cores less one)",
            _LOADING,
            short="-t",
        ),
    ] = None
    gpu_split: Annotated[
        Sequence[float] | None,
        Flag(values.gpu_split, "GIB,GIB", "GiB of weights per GPU (default: auto)", _LOADING),
    ] = None
    tensor_parallel: Annotated[
        bool, Flag(switch, None, "split every layer over the GPUs (EXL2 models)", _LOADING)
    ] = False
    gpu_layers: Annotated[
        int | None,
        Flag(
            values.gpu_layers,
            "N",
            "layers that llama.cpp puts on the GPU (default: all)",
            _LOADING,
            short="-ngl",
        ),
    ] = None
    prefill_threads: Annotated[
        int | None,
        Flag(within(int, 1, 512), "N", "CPU threads for prompts (default: --threads)", _LOADING, short="-tb"),
    ] = None
    chunk: Annotated[
        int | None,
        Flag(
            values.token_count(16, 2**16),
            "N",
            "prompt tokens in one pass (default: 512; ExLlamaV2: 2048)",
            _LOADING,
            short="-ub",
        ),
    ] = None
    flash_attn: Annotated[
        FlashAttention,
        Flag(values.flash_attn, None, "default: auto", _LOADING, get_args(FlashAttention), short="-fa"),
    ] = "auto"
    cpu_moe: Annotated[
        int,
        Flag(values.cpu_moe, "N", "keep the experts of the first N layers in RAM", _LOADING, short="-ncmoe"),
    ] = 0
    converter: Annotated[
        FileName | None,
        Flag(file_name, "PATH", "llama.cpp's source, for its converter (default: from PATH)", _LOADING),
    ] = None
    bandwidth: Annotated[
        float | None,
        Flag(values.large_figure(0.001, 10**6), "GB_S", "override each device's memory roof", _ROOFS),
    ] = None
    tflops: Annotated[
        float | None,
        Flag(values.large_figure(0.0001, 10**6), "TFLOP_S", "override each device's compute roof", _ROOFS),
    ] = None
    measure_roofs: Annotated[
        MeasureRoofs,
        Flag(
            str,
            None,
            "auto measures once per device, and never on a GPU that others use",
            _ROOFS,
            get_args(MeasureRoofs),
        ),
    ] = "auto"

    def load(self, model: FileName = "") -> Load:
        """The command that loads a model with these settings."""
        return Load(
            model=os.fspath(model),
            engine=self.engine,
            context=self.context,
            threads=self.threads,
            gpu_split=tuple(self.gpu_split) if self.gpu_split else None,
            tensor_parallel=self.tensor_parallel,
            gpu_layers=self.gpu_layers,
            prefill_threads=self.prefill_threads,
            chunk=self.chunk,
            flash_attn=self.flash_attn,
            cpu_moe=self.cpu_moe,
            roofs=Rates(self.bandwidth and self.bandwidth * 1e9, self.tflops and self.tflops * 1e12),
            measure=self.measure_roofs,
            server=self.server_options(),
            install=self.install,
            converter=optional_name(self.converter),
        )


@dataclass(kw_only=True)
class LoadingOneModel(OneServedModel, Loading):
    kv: Annotated[
        KvPrecision,
        Flag(
            values.kv_name, None, "precision of the KV cache (default: f16)", _LOADING, get_args(KvPrecision)
        ),
    ] = "f16"

    draft: Annotated[
        FileName | None,
        Flag(
            values.model_name,
            "ngram|MODEL",
            "speculate: draft from the text so far, or with a smaller model of the same vocabulary",
            _LOADING,
        ),
    ] = None
    draft_tokens: Annotated[
        int | None,
        Flag(within(int, 1, 32), "K", "tokens in a draft (default: chosen for each pass)", _LOADING),
    ] = None

    def load(self, model: FileName = "") -> Load:
        draft = None if self.draft == "none" else optional_name(self.draft)
        if self.draft_tokens and not draft:
            raise BadInput("--draft-tokens needs a drafter. Add --draft ngram or --draft MODEL.")
        return replace(super().load(model), kv=self.kv, draft=draft, draft_tokens=self.draft_tokens)


@dataclass(kw_only=True)
class Generation(Request):
    max_tokens: Annotated[
        int | None, Flag(values.tokens, "N", "the longest answer (default: 512)", _GENERATION, short="-n")
    ] = None
    greedy: Annotated[bool, Flag(switch, None, "always take the likeliest token", _GENERATION)] = False
    temperature: Annotated[float | None, Flag(within(float, 0, 10), "T", "default: 0.7", _GENERATION)] = None
    top_k: Annotated[int | None, Flag(within(int, 0, 2**24), "K", "default: 40; 0 is off", _GENERATION)] = (
        None
    )
    top_p: Annotated[float | None, Flag(within(float, 0.01, 1), "P", "default: 0.9", _GENERATION)] = None
    min_p: Annotated[float | None, Flag(within(float, 0, 1), "P", "default: 0", _GENERATION)] = None
    repeat_penalty: Annotated[
        float | None, Flag(within(float, 0.1, 10), "R", "default: 1, which is off", _GENERATION)
    ] = None
    seed: Annotated[int | None, Flag(within(int, 0, 2**32 - 2), "N", "default: random", _GENERATION)] = None
    ignore_eos: Annotated[
        bool, Flag(switch, None, "generate --max-tokens even past the end of the answer", _GENERATION)
    ] = False
    raw: Annotated[bool, Flag(switch, None, "use no chat template", _GENERATION)] = False
    system: Annotated[str | None, Flag(values.text, "TEXT", "a system prompt", _GENERATION)] = None

    def settings(self) -> Settings:
        if self.greedy and self.temperature:
            raise BadInput("--greedy and --temperature contradict each other. Drop one.")
        stated = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        if self.greedy:
            stated["temperature"] = 0.0
        sampling = Sampling(**{name: value for name, value in stated.items() if value is not None})
        return Settings(
            self.max_tokens or DEFAULT_MAX_TOKENS, sampling, self.ignore_eos, self.raw, self.system
        )


@dataclass(kw_only=True)
class Prompting(Request):
    """Each subclass declares its own `prompt`, since `run` takes that by position."""

    prompt_file: Annotated[FileName | None, Flag(file_name, "FILE", "read the prompt from a file")] = None

    def read_prompt(self, prompt: str | None) -> str | None:
        """The prompt, from wherever it was given; None if it was not."""
        if self.prompt_file is not None:
            if prompt is not None:
                raise BadInput("--prompt-file is not allowed with --prompt. Drop one.")
            prompt = read_text_file(os.fspath(self.prompt_file), "--prompt-file")
        if prompt is not None and not prompt.strip():
            raise BadInput("The prompt is empty. Give it some text.")
        return prompt


@dataclass(kw_only=True)
class Recorded(Request):
    record: Annotated[
        FileName | None, Flag(file_name, "FILE", "write every event to a new file, for `replay`")
    ] = None
    no_text: Annotated[
        bool, Flag(switch, None, "keep no prompt or output in recordings, pages or history")
    ] = False
    on_event: Callable[[Event], object] | None = None
    """Called on the caller's thread with each event that a recording would hold."""

    def recorder(self, command: CommandName, explain: bool = False, saves: bool = False) -> Recorder:
        return Recorder(command, optional_name(self.record), not self.no_text, explain, saves)
