"""Every kind of event, with every field set, survives a recording."""

import json
from typing import get_args

import msgspec
import msgspec.inspect as mi
import pytest

from gputop_llm.core import events as ev
from gputop_llm.store.recorder import Recorder
from gputop_llm.store.recording import Recording

# The names that version 1 recordings hold. None of them may ever go.
VERSION_1 = """
    LoadStarted Progress Loaded Unloaded Notice Failed Cleared Asked RunStarted Prefilling Prefilled Token
    RunEnded ProbeStarted ProbeStep ProbeEnded Sample RaceStarted LaneStarted ScoringStarted Scored Compared
    RaceEnded BenchStarted Planned CellStarted WarmedUp Measured CellEnded BenchEnded Ended Described Sent
    Counted Traffic FleetRead
"""
KINDS = get_args(ev.Event)
NEVER_RECORDED = {("GpuProcess", "command")}


def example(kind):
    """A value of that type which is not empty, zero or None."""
    match kind:
        case mi.StructType():
            fields = [field for field in kind.fields if (kind.cls.__name__, field.name) not in NEVER_RECORDED]
            return kind.cls(**{field.name: example(field.type) for field in fields})
        case mi.NamedTupleType():
            return kind.cls(*(example(field.type) for field in kind.fields))
        case mi.UnionType():
            return example(next(each for each in kind.types if not isinstance(each, mi.NoneType)))
        case mi.VarTupleType():
            return (example(kind.item_type),) * 2
        case mi.TupleType():
            return tuple(map(example, kind.item_types))
        case mi.DictType():
            return {example(kind.key_type): example(kind.value_type)}
        case mi.LiteralType():
            return kind.values[-1]
        case mi.IntType():
            return max(1, kind.ge or 0)
        case mi.FloatType():
            return max(0.375, kind.ge or 0)
        case mi.StrType():
            return 'a "naïve"\n🦙\u2028'
        case mi.BoolType():
            return True
    raise NotImplementedError(kind)


def test_every_event_class_is_in_the_union_and_no_released_one_is_gone():
    assert set(KINDS) == set(ev.Stamped.__subclasses__())
    assert {kind.__name__ for kind in KINDS} >= set(VERSION_1.split())


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_round_trip(kind, tmp_path):
    event, file = example(mi.type_info(kind)), tmp_path / "one.jsonl"
    with Recorder("dashboard", str(file)) as recorder:
        recorder.add(event)
    recording = Recording(str(file))
    read_back = next(recording.events())
    recording.close()
    assert msgspec.to_builtins(read_back) == msgspec.to_builtins(event)
    assert json.loads(file.read_bytes().split(b"\n")[1])["type"] == kind.__name__
