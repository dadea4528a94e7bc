"""The help page. Its keys come from the real bindings, so it cannot drift from them."""

from collections.abc import Iterable, Sequence

from rich.text import Text
from textual.app import App
from textual.binding import Binding

from gputop_llm.core.roofline.verdict import Bound
from gputop_llm.tui import look
from gputop_llm.tui.screens.detail import Detail
from gputop_llm.tui.screens.live import LiveScreen
from gputop_llm.tui.widgets.panel import Drawing

_MEANINGS: dict[Bound, str] = {
    "memory": "the time goes into reading weights and cache",
    "compute": "the time goes into arithmetic",
    "overhead": "far from both roofs: fixed costs per step set the pace",
}
DASHBOARD_TERMS = (
    ("letter keys", "work when the prompt box lacks focus"),
    ("@path", 'in a prompt, a file\'s text; @"a name with spaces"; @@ is a plain @'),
    ("├ decode: memory ┤", "under a chart, a phase and its bound; if short, p is prefill and d decode"),
    ("busy", "time with any kernel running, on however few SMs"),
    ("SM", "true SM activity; before Hopper it needs DCGM or CUPTI"),
    ("total, mean", "of several GPUs; any other figure is one GPU's"),
    ("*  !  -  ~", "our model's device; throttled; no reading; an estimate or a hint"),
)
MONITOR_TERMS = (
    ("used, free", "VRAM in GiB; free is what can still be allocated"),
    ("busy", "time with any kernel running, on however few SMs; its trace has a mark for 10 readings"),
    ("SM", "true SM activity; before Hopper it needs DCGM or CUPTI"),
    ("mem", "the memory controller's load: time with memory being read or written"),
    ("limits", "the bound by the counters, or with ~ a hint from mem; after !, why it is throttled"),
    ("GPU%, CPU", "a process's share of its GPU's time, and of one core"),
    ("colours", "grey when idle, green, orange from 50%, red from 90%"),
    ("*  p  d  -", "our model's GPU; its prefill and decode, where no word fits; no reading"),
)
FIT_TERMS = (
    ("~", "predicted from data sheets and fitted constants, not measured"),
    ("model", "a path, a hub id or a built-in shape such as llama-3-70b or qwen3-30b-a3b"),
    ("quant", "one or more, with commas: Q4_K_M, F16, 4.0bpw"),
    ("gpu", "one or more, with commas: 4090, 4x RTX 4000 Ada, local"),
    ("kv, split", "f16, q8 or q4; layer or tensor"),
    ("price", "dollars for each card, or for one: 3090=700"),
)
FLEET_TERMS = (
    (
        "age",
        "since the reading was collected, or for an exporter first seen; it collects every 30 s by default",
    ),
    ("bound", "from DRAM and tensor activity alone; idle GPUs have none"),
    ("busy", "time with any kernel running, on however few SMs"),
    ("!", "the GPU has reported an XID error"),
)
RACE_TERMS = (
    ("bpw", "true bits per weight, from the tensors"),
    ("memory", "what the lane's process held on its devices"),
    ("KL", "how far its predictions are from the first lane's; 0 is none"),
    ("same%", "how often its likeliest token is the first lane's"),
    ("perplexity", "how surprised it is by the scoring text; lower is better"),
)
_KEY_NAMES = {
    "question_mark": "?",
    "escape": "Esc",
    "pageup": "PageUp",
    "pagedown": "PageDown",
    "plus": "+",
    "equals_sign": "=",
    "minus": "-",
    "greater_than_sign": ">",
    "less_than_sign": "<",
    "slash": "/",
    "left_square_bracket": "[",
    "right_square_bracket": "]",
}


def _keys(binding: Binding) -> str:
    return ", ".join(
        _KEY_NAMES.get(key, key if len(key) == 1 else key.title()) for key in binding.key.split(",")
    )


def help_page(bindings: Iterable[object], width: int, terms: Sequence[tuple[str, str]]) -> Drawing:
    rows = [
        (_keys(binding), binding.tooltip)
        for binding in bindings
        if isinstance(binding, Binding) and binding.tooltip
    ]
    name_width = 20 if width >= 60 else 16
    lines = [*look.named_rows(rows, width, name_width), Text()]
    for bound, meaning in _MEANINGS.items():
        name = f"{look.LETTERS[bound]} {bound}" + "-bound" * (width >= 60)
        first, *more = look.named_rows([(name, meaning)], width, name_width)
        first.stylize(f"bold {look.COLOURS[bound]}", 0, name_width)
        lines += [first, *more]
    return Drawing([*lines, *look.named_rows(terms, width, name_width)], "Help")


def help_screen(
    screen: LiveScreen, terms: Sequence[tuple[str, str]], *first: object, without: Sequence[str] = ()
) -> Detail[None]:
    """`first` are a widget's bindings, and `without` the screen's actions to leave out."""
    own = [
        binding
        for binding in screen.BINDINGS
        if isinstance(binding, Binding)
        and (screen.replay_bar is None or binding.action not in screen.LIVE_ONLY)
        and binding.action not in without
    ]
    apps = [
        binding
        for kind in type(screen.app).__mro__[:-1]
        for binding in vars(kind).get("BINDINGS", ())
        if kind is not App
    ]
    bindings = [*first, *own, *apps]
    return Detail(lambda: None, lambda _, width, __: help_page(bindings, width, terms))
