"""Models of any size as headers over holes, made from the listings in fixtures/models.

A listing's first line is the GGUF metadata or the config.json. Each further line is a tensor: its name, in
which `{0-3,7}` stands for each of those numbers, its type, and its sizes with the rows first.
"""

import itertools
import json
import math
import re
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from gputop_llm.core.fit.footprint import Job, Sizer
from gputop_llm.models.formats.gguf_header import GgufHeader, GgufTensor
from gputop_llm.models.outline import local_outline

LISTINGS = Path(__file__).parents[1] / "fixtures" / "models"
_ELEMENT_BYTES = {"I64": 8, "F32": 4, "I32": 4, "U32": 4, "BF16": 2, "F16": 2, "I16": 2}


def _numbers(ranges):
    spans = ([int(end) for end in span.split("-")] for span in ranges.split(","))
    return [str(number) for span in spans for number in range(span[0], span[-1] + 1)]


def parse_tensors(lines):
    tensors = {}
    for pattern, kind, *sizes in map(str.split, lines):
        shape = tuple(map(int, sizes[0].split("x"))) if sizes else ()
        pieces = re.split(r"[{}]", pattern)
        choices = (_numbers(piece) if index % 2 else [piece] for index, piece in enumerate(pieces))
        tensors |= {"".join(name): (kind, shape) for name in itertools.product(*choices)}
    return tensors


def _ggml_bytes(kind, shape):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return math.prod(shape) // block * size


class Listing(NamedTuple):
    settings: dict
    tensors: dict

    @property
    def is_gguf(self):
        return "general.architecture" in self.settings

    def changed(self, settings=None, add=(), without=None):
        """A GGUF's `settings` are given without the architecture. `without` is a pattern of names or keys."""
        prefix = f"{self.settings['general.architecture']}." if self.is_gguf else ""

        def kept(entries):
            return {
                name: entry for name, entry in entries.items() if not without or not re.search(without, name)
            }

        stated = {prefix + key: value for key, value in (settings or {}).items()}
        return Listing(kept(self.settings) | stated, kept(self.tensors) | parse_tensors(add))

    def renamed(self, old, new):
        """With that text replaced in every key, value and tensor name."""
        settings = json.loads(json.dumps(self.settings).replace(old, new))
        return Listing(settings, {name.replace(old, new): each for name, each in self.tensors.items()})

    def header(self, arrays=True):
        """Without `arrays`, as Ollama describes it in a brief reply."""
        settings = {
            key: (tuple(value) if arrays else None) if isinstance(value, list) else value
            for key, value in self.settings.items()
        }
        tensors = [
            GgufTensor(name, shape[::-1], _ggml_bytes(kind, shape))
            for name, (kind, shape) in self.tensors.items()
        ]
        return GgufHeader(settings, tensors)

    def write(self, folder):
        folder.mkdir(exist_ok=True)
        return self._write_gguf(folder / "model.gguf") if self.is_gguf else self._write_folder(folder)

    def shape(self, folder, quant=None):
        outline = local_outline(self.write(folder))
        return (outline.quantized(quant) if quant else outline).shape

    def _write_gguf(self, path):
        settings = dict(self.settings)
        writer = gguf.GGUFWriter(path, settings.pop("general.architecture"))
        add = {
            int: writer.add_uint32,
            float: writer.add_float32,
            str: writer.add_string,
            list: writer.add_array,
        }
        for key, value in settings.items():
            add[type(value)](key, value)
        data_bytes = 0
        for name, (kind, shape) in self.tensors.items():
            size = _ggml_bytes(kind, shape)
            writer.add_tensor_info(name, shape, np.dtype(np.float32), size, gguf.GGMLQuantizationType[kind])
            data_bytes += writer.ggml_pad(size, writer.data_alignment)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        with path.open("r+b") as file:
            file.truncate(writer.ggml_pad(path.stat().st_size, writer.data_alignment) + data_bytes)
        return path

    def _write_folder(self, folder):
        entries, start = {}, 0
        for name, (kind, shape) in self.tensors.items():
            end = start + math.prod(shape) * _ELEMENT_BYTES.get(kind, 1)
            entries[name], start = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}, end
        header = json.dumps(entries).encode()
        with (folder / "model.safetensors").open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + start)
        (folder / "config.json").write_text(json.dumps(self.settings))
        return folder


def listing(name):
    settings, *tensors = (LISTINGS / f"{name}.txt").read_text().splitlines()
    return Listing(json.loads(settings), parse_tensors(tensors))


def kept_bytes(shape, context, **job):
    """The cache and the state, as `fit` gives them."""
    return Sizer(shape).footprint(Job(context, **job), 1).kv
