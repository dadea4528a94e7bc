"""Reading back what `bench`, `run` and `race` saved as JSON, or recorded."""

import contextlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from gputop_llm.core.comparison import Entry, Figure, Result, Setting
from gputop_llm.core.errors import BadInput
from gputop_llm.core.pasted import without_fence
from gputop_llm.core.recording import FORMAT
from gputop_llm.core.sweep import MOST_CELLS, Cell
from gputop_llm.core.variants import Value, Variant, as_flags
from gputop_llm.reports.formats import SCHEMA
from gputop_llm.store.recording import Recording, folded
from gputop_llm.store.text_files import MAX_BYTES, decode_text, encoding_of, opened

_Rate = Annotated[float, Meta(ge=0, le=1e15)]


class _Phase(Struct):
    tok_s: _Rate | None = None
    tok_s_stdev: _Rate | None = None


class _Row(Cell, frozen=True):
    repeats: Annotated[int, Meta(ge=0, le=10**6)] = 1
    prefill: _Phase | None = None
    decode: _Phase | None = None
    warnings: tuple[str, ...] = ()
    error: str | None = None
    settings: dict[str, Value] = {}  # noqa: RUF012 - msgspec copies it.

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.label, as_flags(tuple(self.settings.items()))]))


class _Device(Struct):
    name: str


class _Run(Struct):
    model: dict[str, Setting]
    prefill: _Phase
    decode: _Phase
    label: str = "run"
    prompt_tokens: int | None = None
    generated_tokens: int | None = None
    devices: tuple[_Device, ...] = ()
    error: str | None = None


def load_result(name: str) -> dict[str, Any]:
    with opened(name, "the name") as file:
        raw = file.read(MAX_BYTES + 1)
    if FORMAT in raw[:400].decode(encoding_of(raw), "replace").partition("\n")[0]:
        from gputop_llm.reports.replay import replay_json

        with contextlib.closing(Recording(name)) as recording, recording.refusing_nonsense():
            return replay_json(recording.header, *folded(recording))
    try:
        saved = msgspec.json.decode(without_fence(decode_text(raw, name)), type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"{name} is not a JSON result ({error}). Save one with `bench --export FILE.json` or --json."
        ) from None
    schema = saved.get("schema")
    if type(schema) is not int or schema < 1:
        raise BadInput(f"{name} is not a gputop-llm result. Save one with `bench --export FILE.json`.")
    if schema > SCHEMA:
        raise BadInput(
            f"{name} has schema {schema}, and this release reads up to {SCHEMA}. Upgrade gputop-llm."
        )
    return saved


def _checked(name: str, value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise BadInput(f"{name} is damaged: {error}. Repair that, or save it again.") from None


def _figures(item: _Row | _Run, repeats: int = 1) -> dict[str, Figure]:
    phases = {"prefill": item.prefill, "decode": item.decode}
    return {
        name: Figure(phase.tok_s, phase.tok_s_stdev, repeats) if phase and not item.error else Figure()
        for name, phase in phases.items()
    }


def read_result(name: str) -> Result:
    return comparable(load_result(name), name)


def comparable(saved: dict[str, Any], name: str) -> Result:
    """The rates and the set-up in the JSON of a bench, a run or a race. `name` is for messages."""
    if "rows" in saved and saved.get("kind", "bench") == "bench":
        rows: list[_Row] = _checked(name, saved["rows"], list[_Row])
        entries = {row.name: Entry(_figures(row, row.repeats), row.error, bool(row.warnings)) for row in rows}
        return Result(
            _checked(name, saved.get("setup", {}), dict[str, Setting]), entries, holds_settings=True
        )
    if "lanes" not in saved and "decode" not in saved:
        raise BadInput(f"{name} holds no measured speeds. Give the result of `bench`, `run` or `race`.")
    runs: list[_Run] = _checked(name, saved.get("lanes", [saved]), list[_Run])
    setup: dict[str, Setting] = {}
    for run in runs:
        facts = run.model | {
            "device": " + ".join(device.name for device in run.devices),
            "prompt_tokens": run.prompt_tokens,
            "generated_tokens": run.generated_tokens,
        }
        setup |= {f"{run.label} {key}" if "lanes" in saved else key: value for key, value in facts.items()}
    return Result(setup, {run.label: Entry(_figures(run), run.error) for run in runs})


def saved_cells(name: str) -> tuple[Cell, ...]:
    saved = load_result(name)
    cells: tuple[Cell, ...] = _checked(name, saved.get("rows", []), tuple[Cell, ...])
    usable = all(cell.prompt_tokens and cell.gen_tokens for cell in cells)
    if not 0 < len(cells) <= MOST_CELLS or not usable or saved.get("kind", "bench") != "bench":
        raise BadInput(f"{name} holds no cells to measure. Give --like the result of a bench.")
    return tuple(dict.fromkeys(cells))


def saved_variants(name: str) -> tuple[Variant, ...]:
    """The settings that a saved bench varied."""
    rows: list[_Row] = _checked(name, load_result(name).get("rows", []), list[_Row])
    return tuple(dict.fromkeys(tuple(row.settings.items()) for row in rows if row.settings))
