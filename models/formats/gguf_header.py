"""Reading a GGUF header. gguf.GGUFReader takes seconds, since it builds the vocabulary; this skips it."""

import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from gputop_llm.core.errors import BadInput
from gputop_llm.models.formats.ggml_types import TENSOR_TYPES, TensorType

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# Arrays longer than this describe tokens, not layers.
_KEPT_ARRAY = 4096
_MAX_ENTRIES = 1 << 17
_MAX_STRING = 64 << 20
_MAX_STRINGS = 1 << 23
_MAX_WEIGHTS = 1 << 48
SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")


class GgufTensor(NamedTuple):
    name: str
    dims: tuple[int, ...]
    bytes: int

    @classmethod
    def of(cls, name: str, dims: tuple[int, ...], kind: TensorType) -> "GgufTensor":
        return cls(name, dims, kind.bytes_of(math.prod(dims)))


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[GgufTensor]


class _Cursor:
    def __init__(self, data: mmap.mmap | bytes) -> None:
        self._data = data
        self.at = 0

    def take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self._data, self.at)
        self.at += struct.calcsize("<" + layout)
        return values

    def string(self) -> str:
        (length,) = self.take("Q")
        if length > _MAX_STRING or self.at + length > len(self._data):
            raise struct.error("string past the end")
        self.at += length
        return self._data[self.at - length : self.at].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.take(_SCALARS[kind])[0]
        kind, count = self.take("IQ")
        if kind == _STRING:
            if count > _MAX_STRINGS:
                raise struct.error("too many strings")
            at, data, length_at = self.at, self._data, _LENGTH.unpack_from
            for _ in range(count):
                at += 8 + length_at(data, at)[0]
            self.at = at
        elif count <= _KEPT_ARRAY:
            return self.take(f"{count}{_SCALARS[kind]}")
        else:
            self.at += count * struct.calcsize("<" + _SCALARS[kind])
        return None


def split_files(path: Path) -> list[Path]:
    """Every file of a split model, given any one of them."""
    match = SPLIT_SUFFIX.search(path.name)
    if not match:
        return [path]
    stem, count = path.name[: match.start()], int(match[2])
    return [path.with_name(f"{stem}-{part:05}-of-{count:05}.gguf") for part in range(1, count + 1)] or [path]


def joined(parts: list[GgufHeader]) -> GgufHeader:
    return GgufHeader(parts[0].metadata, [tensor for header in parts for tensor in header.tensors])


def read_gguf(path: Path) -> GgufHeader:
    return joined([_read_file(part) for part in split_files(path)])


def _read_file(path: Path) -> GgufHeader:
    if not path.exists():
        raise BadInput(f"{path} is missing. A split model needs all its parts in one folder.")
    if not path.is_file() or not path.stat().st_size:
        return parse_gguf(b"", 0, path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return parse_gguf(data, len(data), path)


def parse_gguf(data: mmap.mmap | bytes, size: int, path: Path) -> GgufHeader:
    """`data` is the start of a file of `size` bytes."""
    if data[:4] != b"GGUF":
        raise BadInput(f"{path} is not a GGUF file. Give a .gguf file, a model folder or a hub id.")
    try:
        header, needed = _parse(_Cursor(data), size, path)
    except (struct.error, KeyError, OverflowError) as error:
        raise BadInput(f"{path} has a truncated or damaged header. Download it again.") from error
    if needed > size:
        raise BadInput(f"{path} is truncated: {size:,} of {needed:,} bytes. Download it again.")
    return header


def _parse(cursor: _Cursor, file_size: int, path: Path) -> tuple[GgufHeader, int]:
    _, version, tensor_count, key_count = cursor.take("IIQQ")
    if version not in (2, 3):
        raise BadInput(f"{path} is GGUF version {version}; only 2 and 3 are read. Use a newer file.")
    if max(tensor_count, key_count) > _MAX_ENTRIES:
        raise struct.error("too many entries")
    metadata = {}
    for _ in range(key_count):
        key = cursor.string()
        metadata[key] = cursor.value(cursor.take("I")[0])

    listed: list[tuple[Any, ...]] = []
    for _ in range(tensor_count):
        name, (rank,) = cursor.string(), cursor.take("I")
        if rank > 4:
            raise struct.error("too many dimensions")
        dims = cursor.take(f"{rank}Q")
        if math.prod(filter(None, dims)) > _MAX_WEIGHTS:
            raise struct.error("too many weights")
        listed.append((name, dims, *cursor.take("IQ")))
    listed.sort(key=lambda entry: entry[3])
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0:
        raise struct.error("bad alignment")
    start = -(-cursor.at // alignment) * alignment

    tensors, end = [], cursor.at
    for position, (name, dims, kind, offset) in enumerate(listed):
        if kind in TENSOR_TYPES:
            size = TENSOR_TYPES[kind].bytes_of(math.prod(dims))
        else:
            # A type newer than our table: it reaches to the next tensor.
            last = position + 1 == len(listed)
            size = max(0, (file_size - start if last else listed[position + 1][3]) - offset)
        tensors.append(GgufTensor(name, dims, size))
        end = max(end, start + offset + size)
    return GgufHeader(metadata, tensors), end
