"""SM activity from CUPTI's PM sampling, which runs in a process of its own."""

import sys
from collections.abc import Sequence

import msgspec

from gputop_llm.sensors.nvidia.feed import Line, Program
from gputop_llm.sensors.nvidia.sm_reasons import CUPTI_MISSING
from gputop_llm.sensors.processes import OUR_PROFILER


def _parse(text: str) -> Line | None:
    try:
        return msgspec.json.decode(text, type=Line)
    except msgspec.DecodeError:
        return None


def _explain(said: str) -> str:
    if "No module named 'cupti" in said or "No module named 'cuda" in said:
        return CUPTI_MISSING
    last_line = said.strip().rpartition("\n")[2]
    return f"CUPTI failed ({last_line[:160]})" if last_line else "CUPTI's process has ended"


def cupti_program(uuids: Sequence[str]) -> Program:
    # With -m, Python would import from the current folder, and this may run as root.
    start = f"import sys; sys.path.remove(''); from {OUR_PROFILER} import main; main(sys.argv[1:])"
    # CUDA then numbers the cards in this order, whatever the user's own setting hides.
    variables = (("CUDA_VISIBLE_DEVICES", ",".join(uuids)), ("PYTHONSAFEPATH", ""))
    return Program("CUPTI", (sys.executable, "-c", start, *uuids), _parse, _explain, variables)
