"""What `bench` takes, and the cells that it stands for."""

import copy
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from gputop_llm.core.commands import Load
from gputop_llm.core.errors import BadInput
from gputop_llm.core.sweep import MOST_CELLS, MOST_STREAMS, Cell, Limits, grid
from gputop_llm.core.variants import TENSOR_PARALLEL, VARIED, Value, Variant, combinations
from gputop_llm.models.spec import names_a_server
from gputop_llm.reports.bench import SUFFIXES
from gputop_llm.requests.base import Flag, Request, flags_of
from gputop_llm.requests.common import MODEL, FileName, FileNames, LoadingOneModel, Recorded, export_flag
from gputop_llm.requests.defaults import checked
from gputop_llm.requests.values import (
    BadValue,
    file_name,
    gpu_split,
    listed,
    seconds,
    switch,
    token_count,
    within,
)
from gputop_llm.runtime.bench import DEFAULT_REPEATS, BenchPlan
from gputop_llm.store.saved_results import saved_cells, saved_variants

_MOST_TOKENS = 2**22
_USUAL = Cell()
_SWEEP = "sweep (each LIST as in 1,4,16)"
_NO_DRAFTS = (
    "A bench feeds random tokens, which say nothing of drafts. Compare drafters on your text with "
    "`race MODEL --draft ngram,SMALL_MODEL -p TEXT`, and lengths with `tune MODEL --draft ngram -p TEXT`."
)


def _axis(low: int, high: int, meaning: str, short: str | None = None) -> Flag:
    return Flag(listed(token_count(low, high)), "LIST", meaning, _SWEEP, repeats="extend", short=short)


def _or_list(name: str) -> Flag:
    """A loading flag that also takes several values. One value is read as it is elsewhere."""
    flag = flags_of(LoadingOneModel)[name]
    read_each: Callable[[str], Any] = flag.read_one

    def read(value: object) -> object:
        if isinstance(value, list | tuple):  # Perhaps read before, when all layers became None.
            value = ["all" if each is None else each for each in value]
        values = listed(read_each)(value)
        return values[0] if len(values) == 1 else values

    choices = f"{', '.join(flag.choices)}; " if flag.choices else ""
    return flag._replace(read=read, metavar="LIST", help=choices + flag.help, choices=None)


def _one_of_splits(value: object) -> str:
    """In the spelling that a variant keeps."""
    word = value.strip().lower() if isinstance(value, str) else None
    if word in ("auto", TENSOR_PARALLEL):
        return word
    sizes = gpu_split(value) or ()
    if len(sizes) < 2:
        raise BadValue("a slash parts whole splits and a comma their GPUs, as in auto/12,12/24,0")
    return ",".join(f"{size:g}" for size in sizes)


def _splits(value: object) -> object:
    """One split, as elsewhere; or a list of them, parted by slashes or each an item of a list."""
    if isinstance(value, str) and "/" in value:
        return [_one_of_splits(each) for each in value.split("/")]
    if isinstance(value, list | tuple) and any(map(_is_whole_split, value)):
        return [_one_of_splits(each) for each in value]
    return gpu_split(value)


def _is_whole_split(item: object) -> bool:
    return isinstance(item, list | tuple) or "," in str(item) or item in ("auto", TENSOR_PARALLEL)


_SPLITS = flags_of(LoadingOneModel)["gpu_split"]._replace(
    read=_splits, help=f"GiB of weights per GPU, or a list such as auto/12,12/{TENSOR_PARALLEL}"
)


@dataclass
class Sweep(Request):
    """What a bench measures. The dashboard's dialog asks for these."""

    model: Annotated[FileName, MODEL]
    _: KW_ONLY
    prompt_tokens: Annotated[
        Sequence[int], _axis(1, _MOST_TOKENS, f"prompt lengths (beside another list: {_USUAL.prompt_tokens})")
    ] = ()
    gen_tokens: Annotated[
        Sequence[int],
        _axis(1, _MOST_TOKENS, f"answer lengths (beside another list: {_USUAL.gen_tokens})", "-n"),
    ] = ()
    depth: Annotated[Sequence[int], _axis(0, _MOST_TOKENS, "tokens in the cache before the prompt")] = ()
    batch: Annotated[
        Sequence[int], _axis(1, MOST_STREAMS, "streams at once; for a server, concurrent requests")
    ] = ()
    rate: Annotated[
        Sequence[float],
        Flag(
            listed(within(float, 0.001, 10**5)),
            "LIST",
            "for a server: requests a second, arriving at random",
            _SWEEP,
            repeats="extend",
        ),
    ] = ()
    requests: Annotated[
        int | None,
        Flag(
            within(int, 1, MOST_STREAMS),
            "N",
            "per repeat at each --rate (default: ten seconds' worth, at least 20)",
            _SWEEP,
        ),
    ] = None
    like: Annotated[
        FileName | None,
        Flag(file_name, "FILE", "measure the cells of a saved result, to compare with it", _SWEEP),
    ] = None
    repeat: Annotated[int, Flag(within(int, 1, 1000), "N", "default: 3", _SWEEP)] = DEFAULT_REPEATS
    max_ttft: Annotated[
        float | None, Flag(seconds, "S", "a limit on the time to first token: 0.5 or 500ms", _SWEEP)
    ] = None
    min_tok_s: Annotated[
        float | None, Flag(within(float, 0.001, 10**9), "N", "a limit on a stream's rate", _SWEEP)
    ] = None


@dataclass(kw_only=True)
class BenchRequest(Sweep, Recorded, LoadingOneModel):
    export: Annotated[FileNames, export_flag((*SUFFIXES, ".html"))] = ()
    check: Annotated[
        bool, Flag(switch, None, "exit with 1 unless every cell meets --max-ttft and --min-tok-s", _SWEEP)
    ] = False
    threads: Annotated[Any, _or_list("threads")] = None
    prefill_threads: Annotated[Any, _or_list("prefill_threads")] = None
    chunk: Annotated[Any, _or_list("chunk")] = None
    flash_attn: Annotated[Any, _or_list("flash_attn")] = "auto"
    gpu_layers: Annotated[Any, _or_list("gpu_layers")] = None
    cpu_moe: Annotated[Any, _or_list("cpu_moe")] = 0
    kv: Annotated[Any, _or_list("kv")] = "f16"
    gpu_split: Annotated[Any, _SPLITS] = None
    # A list is read only so that its refusal can say what to use instead.
    draft_tokens: Annotated[Any, _or_list("draft_tokens")._replace(help="refused: use `tune`")] = None

    def setting_lists(self) -> dict[str, list[Any]]:
        return {name: getattr(self, name) for name in VARIED if isinstance(getattr(self, name), list)}

    def load(self, model: FileName = "") -> Load:
        """With the first value of each list."""
        if self.draft_tokens:
            raise BadInput(_NO_DRAFTS)
        first, lists = copy.copy(self), self.setting_lists()
        vars(first).update({name: values[0] for name, values in lists.items()})
        if "gpu_split" in lists:  # Each row sets its own.
            first.gpu_split = None
        return LoadingOneModel.load(first, model)


def _saved_setting(file: FileName, name: str, value: Value) -> tuple[str, Any]:
    if name not in VARIED:
        raise BadInput(f"{file} varies '{name}', which this release cannot. Upgrade gputop-llm.")
    read = _one_of_splits if name == "gpu_split" else flags_of(LoadingOneModel)[name].read_one
    return name, checked(f"{file}, {name}", read, "all" if value is None else value)


def _variants(sweep: Sweep) -> tuple[Variant, ...]:
    lists = sweep.setting_lists() if isinstance(sweep, BenchRequest) else {}
    if math.prod(map(len, lists.values())) > MOST_CELLS:
        raise BadInput(f"These lists make over {MOST_CELLS} settings, which is the most. Shorten them.")
    if lists or not sweep.like:
        return combinations(lists)
    saved = saved_variants(os.fspath(sweep.like))
    return tuple(tuple(_saved_setting(sweep.like, *pair) for pair in variant) for variant in saved)


def _loads(sweep: Sweep) -> list[tuple[int, float | None]]:
    """Each load as a number of streams and, if they do not all start at once, their rate of arrival."""
    if not sweep.rate:
        return [(batch, None) for batch in sweep.batch or [1]]
    if sweep.batch:
        raise BadInput(
            "--rate and --batch are two kinds of load. Drop --batch; --requests sets how many arrive."
        )
    return [(sweep.requests or min(MOST_STREAMS, max(20, round(10 * rate))), rate) for rate in sweep.rate]


def _cells(sweep: Sweep) -> tuple[Cell, ...] | None:
    if not any((sweep.prompt_tokens, sweep.gen_tokens, sweep.depth, sweep.batch, sweep.rate)):
        return saved_cells(os.fspath(sweep.like)) if sweep.like else None
    if sweep.like:
        raise BadInput("--like gives the whole sweep. Drop it, or drop the lists.")
    loads = _loads(sweep)
    prompts = list(sweep.prompt_tokens or [_USUAL.prompt_tokens])
    answers = list(sweep.gen_tokens or [_USUAL.gen_tokens])
    depths = list(sweep.depth or [0])
    count = len(prompts) * len(answers) * len(depths) * len(loads)
    if count > MOST_CELLS:
        raise BadInput(f"These lists make {count:,} cells, and the most is {MOST_CELLS}. Shorten them.")
    return grid(prompts, answers, depths, loads)


def plan_bench(sweep: Sweep, load: Load) -> BenchPlan:
    cells, variants = _cells(sweep), _variants(sweep)
    if variants:
        cells = cells or (_USUAL,)
        if names_a_server(load.model):
            raise BadInput(
                "A running server's settings cannot be varied. Give its file, and --engine llama-server."
            )
        if len(cells) * len(variants) > MOST_CELLS:
            raise BadInput(f"These lists make over {MOST_CELLS} cells, which is the most. Shorten them.")
    if any(cell.rate for cell in cells or ()) and not names_a_server(load.model):
        raise BadInput(
            "Arrival rates need a server, which takes requests at any time. Use --batch for a local model."
        )
    if load.draft:
        raise BadInput(_NO_DRAFTS)
    if sweep.requests and not sweep.rate:
        raise BadInput("--requests applies to --rate. Add that, or use --batch.")
    return BenchPlan(load, cells, sweep.repeat, Limits(sweep.max_ttft, sweep.min_tok_s), variants)
