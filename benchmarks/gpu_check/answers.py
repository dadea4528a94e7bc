"""Right answers: small packed models against plain torch, in whole passes and token by token."""

from typing import NamedTuple

from benchmarks.gpu_check.bench import Bench, torch_process

_MODELS = {
    "EXL2 permuted, 2 to 8 bits mixed": ("exl2-mixed", 0),
    "EXL2 4-bit": ("exl2", 4),
    "EXL2 8-bit": ("exl2", 8),
    "GPTQ 4-bit": ("gptq", 4),
}


class Steps(NamedTuple):
    fed: int
    compared: int
    """The last of those that are fed."""


# Each layer captures its CUDA graph on call 205, so every step that is compared replays one.
PAST_GRAPH_CAPTURE = Steps(256, 40)


class Finding(NamedTuple):
    name: str
    measure: str
    value: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.value < self.limit


def check(bench: Bench) -> None:
    size, steps = ("SMALL_TOY", Steps(12, 4)) if bench.toy else ("SMALL", PAST_GRAPH_CAPTURE)
    with torch_process() as call:
        for title, (kind, bits) in list(_MODELS.items())[: 1 if bench.toy else None]:
            found = call("against_plain.compare", bench.work, size, bench.tokenizer, kind, bits, steps)
            _report(bench, title, found)
        tokens = 12 if bench.toy else 64
        _report(bench, "drafting", call("drafting.compare", bench.work, size, bench.tokenizer, tokens))


def _report(bench: Bench, title: str, findings: list[Finding]) -> None:
    for found in findings:
        detail = f"{found.measure} {found.value:.1e}, limit {found.limit:.1e}"
        bench.report.check(f"{title}: {found.name}", found.passed, detail)
