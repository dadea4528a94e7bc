"""llama.cpp's own tools as the oracle. Both read only a file's header."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.models.listings import LISTINGS, kept_bytes, listing

pytestmark = pytest.mark.servers

TOOLS = Path(__file__).parents[2] / ".servers" / "llama.cpp" / "bin"
MIB = 2**20
NAMES = sorted(path.stem for path in LISTINGS.glob("*.txt"))
# llama.cpp reads neither folders nor Ollama's names; test_families.py holds those to their twins.
FILES = [name for name in NAMES if "folder" not in name and "ollama" not in name]


def output_of(tool, *arguments):
    done = subprocess.run([TOOLS / tool, *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout + done.stderr


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("context", "streams", "kv"), [(32768, 1, "f16"), (4096, 4, "q8")])
def test_the_memory_is_what_llamacpp_would_allocate(name, context, streams, kv, tmp_path):
    shape, cache_type = listing(name).shape(tmp_path), {"q8": "q8_0"}.get(kv, kv)
    flags = ["-c", streams * context, "-np", streams, "-ctk", cache_type, "-ctv", cache_type, "-fa", "on"]
    printed = output_of("llama-fit-params", "-m", tmp_path / "model.gguf", *flags, "-fitp", "on")
    model_mib, context_mib = map(int, re.search(r"^Host (\d+) (\d+)", printed, re.M).groups())
    assert kept_bytes(shape, context, batch=streams, kv=kv) // MIB == context_mib
    # It may hold a tied embedding table twice: once to look up, and once as the head.
    stored = shape.multiplied.bytes + shape.lookup.bytes
    either = (stored / MIB, (stored + shape.head.bytes) / MIB)
    assert any(model_mib == pytest.approx(size, abs=2) for size in either)


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith("-f16")])
@pytest.mark.parametrize("quant", ["Q4_K_M", "Q3_K_M", "Q8_0"])
def test_sizes_in_another_format_are_the_quantizers(name, quant, tmp_path):
    shape = listing(name).shape(tmp_path, quant)
    printed = output_of("llama-quantize", "--dry-run", tmp_path / "model.gguf", quant)
    expected = float(re.search(r"quant size += +([\d.]+) MiB", printed)[1])
    assert (shape.multiplied.bytes + shape.lookup.bytes) / MIB == pytest.approx(expected, rel=0.005)
