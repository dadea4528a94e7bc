"""Reading the headers of a folder's safetensors files."""

from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from gputop_llm.core.errors import BadInput

# The format's own limit.
_MAX_HEADER_BYTES = 100_000_000
_Size = Annotated[int, msgspec.Meta(ge=0, le=2**48)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=8)]
    data_offsets: tuple[_Size, _Size]


class StoredTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    file: Path
    offset: int
    bytes: int


def read_safetensors(files: list[Path]) -> dict[str, StoredTensor]:
    return {name: tensor for file in files for name, tensor in _read_file(file).items()}


def _damaged(path: Path) -> BadInput:
    return BadInput(f"{path} has a truncated or damaged header. Download it again.")


def header_length(opening: bytes, size: int, path: Path) -> int:
    """The length of the header, read from the file's first eight bytes."""
    if opening == b"version ":
        raise BadInput(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    length = int.from_bytes(opening, "little")
    if length > min(size - 8, _MAX_HEADER_BYTES):
        raise _damaged(path)
    return length


def _read_file(path: Path) -> dict[str, StoredTensor]:
    size = path.stat().st_size
    with path.open("rb") as file:
        return parse_safetensors(file.read(header_length(file.read(8), size, path)), size, path)


def parse_safetensors(header: bytes, size: int, path: Path) -> dict[str, StoredTensor]:
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        raw.pop("__metadata__", None)
        decoder = msgspec.json.Decoder(_Entry)
        entries = {name: decoder.decode(entry) for name, entry in raw.items()}
    except (ValueError, RecursionError) as error:
        raise _damaged(path) from error
    start = 8 + len(header)
    needed = start + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if needed > size:
        raise BadInput(f"{path} is truncated: {size:,} of {needed:,} bytes. Download it again.")
    tensors = {}
    for name, entry in entries.items():
        first, last = entry.data_offsets
        tensors[name] = StoredTensor(entry.dtype, entry.shape, path, start + first, max(0, last - first))
    return tensors
