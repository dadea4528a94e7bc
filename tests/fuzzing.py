"""Seeded fuzzing of our parsers, under a memory cap. Usage: python -m tests.fuzzing TARGET ROUNDS

A parser may accept its input or refuse it with a Problem. Anything else, and any slow round, is a fault.
"""

import contextlib
import io
import json
import random
import re
import resource
import signal
import struct
import sys
import tempfile
from pathlib import Path

from gputop_llm.cli.main import main as gputop
from gputop_llm.core.errors import Problem
from gputop_llm.core.recording import decode_event
from gputop_llm.engines.process.protocol import decode_command
from gputop_llm.engines.servers.reply import Reply

V1 = Path(__file__).parent / "fixtures/v1"
_VALUES = [
    b"0",
    b"-1",
    b"1",
    b"1e308",
    b"-1e308",
    b"1e-320",
    b"16777216",
    b"9" * 19,
    b"9" * 400,
    b"null",
    b'"x"',
    b"[]",
    b"{}",
    b"true",
    b"[" * 5000,
]
_NUMBER = re.compile(rb"(?<=[:\[, ])-?\d[\d.e+-]*")


def mutate_bytes(data, draw):
    data = bytearray(data)
    for _ in range(draw.choice((1, 1, 2, 8))):
        at = draw.randrange(len(data))
        piece = draw.choice(
            (b"\xff" * 8, b"\0" * 4, b"\xff\xff\xff\x7f", bytes([draw.randrange(256)]), b"\x09\0\0\0")
        )
        data[at : at + len(piece)] = piece
    return bytes(data[: draw.randrange(len(data))] if draw.random() < 0.1 else data)


def mutate_json(data, draw):
    if draw.random() < 0.15:
        lines = data.split(b"\n")
        lines.insert(draw.randrange(1, len(lines) + 1), draw.choice(lines))
        del lines[draw.randrange(len(lines))]
        return mutate_bytes(data, draw) if draw.random() < 0.5 else b"\n".join(lines)
    for _ in range(draw.choice((1, 1, 3))):
        # By key first, or the long lists of layers would get all the attention.
        key = draw.choice(sorted(set(re.findall(rb'"\w+": ?\[?(?=-?\d)', data))) or [data[:1]])
        start = draw.choice([match.end() for match in re.finditer(re.escape(key), data)])
        if number := _NUMBER.match(data, start):
            data = data[:start] + draw.choice(_VALUES) + data[number.end() :]
    return data


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert gputop([*map(str, arguments)]) in (0, 1, 2)


def _text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def gguf(folder, draw):
    keys = {
        "block_count": 1,
        "embedding_length": 32,
        "attention.head_count": 2,
        "context_length": 64,
        "expert_count": 2,
    }
    header = (
        b"GGUF"
        + struct.pack("<IQQ", 3, 2, len(keys) + 2)
        + _text("general.architecture")
        + struct.pack("<I", 8)
        + _text("llama")
    )
    header += b"".join(_text(f"llama.{key}") + struct.pack("<II", 4, value) for key, value in keys.items())
    header += _text("tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, 2) + _text("a") + _text("b")
    for position, name in enumerate(("token_embd.weight", "blk.0.attn_output.weight")):
        header += _text(name) + struct.pack("<IQQIQ", 2, 32, 32, 1, 2048 * position)
    (folder / "m.gguf").write_bytes(mutate_bytes(header, draw) + bytes(5000))
    command("fit", folder / "m.gguf", "--gpu", "4090", "--quant", draw.choice(("F16", "Q4_K_M")))


def safetensors(folder, draw):
    names = ("model.embed_tokens.weight", "model.layers.0.self_attn.o_proj.weight")
    files = [
        json.dumps(
            {name: {"dtype": "F16", "shape": [32, 32], "data_offsets": [0, 2048]} for name in names}
        ).encode(),
        json.dumps(
            {
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "hidden_size": 32,
                "sliding_window": 8,
                "num_experts": 2,
                "quantization_config": {"bits": 4},
            }
        ).encode(),
    ]
    chosen = draw.randrange(2)
    files[chosen] = mutate_json(files[chosen], draw)
    (folder / "m.safetensors").write_bytes(struct.pack("<Q", len(files[0])) + files[0] + bytes(2048))
    (folder / "config.json").write_bytes(files[1])
    command("fit", folder, "--gpu", "4090", "--quant", draw.choice(("F16", "Q4_K_M", "4.0bpw")), "--json")


def recording(folder, draw):
    (folder / "r").write_bytes(
        mutate_json((V1 / f"{draw.choice(('run', 'race', 'bench'))}.jsonl").read_bytes(), draw)
    )
    command("replay", folder / "r", draw.choice(("--json", "--plain")))


def result(folder, draw):
    saved = V1 / f"{draw.choice(('run', 'bench'))}.json"
    (folder / "r").write_bytes(mutate_json(saved.read_bytes(), draw))
    command("compare", saved, folder / "r", "--fail-below", 0.9, *draw.choice(([], ["--json"])))


def protocol(folder, draw):
    line = draw.choice((V1 / "bench.jsonl").read_bytes().splitlines()[1:])
    for decode in (decode_event, decode_command):
        with contextlib.suppress(ValueError, RecursionError):  # What both ends take for a broken peer.
            decode(mutate_json(line, draw))


def chunk(folder, draw):
    usage = '"usage":{"prompt_tokens":3,"completion_tokens":2,"prompt_time":0.5},'
    usage += '"timings":{"cache_n":1,"prompt_n":2,"predicted_n":2,"predicted_ms":9.5}'
    reply = Reply(str)
    reply.stamps["sent"] = 0
    with contextlib.suppress(Problem):
        for t in (1, 2):
            reply.feed(
                mutate_json(
                    f'{{"choices":[{{"index":0,"delta":{{"content":"a"}}}}],{usage}}}'.encode(), draw
                ),
                t,
            )
        reply.counted(3, False, False), reply.stream(0)


TARGETS = {target.__name__: target for target in (gguf, safetensors, recording, result, protocol, chunk)}

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(int(sys.argv[2])):
            print(seed, flush=True)
            signal.alarm(20)
            TARGETS[sys.argv[1]](Path(scratch), random.Random(seed))
