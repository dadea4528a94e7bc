"""A hub model's headers, read without its weights."""

from functools import cached_property
from pathlib import Path

from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.models import hub
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.formats.gguf_header import GgufHeader, joined, parse_gguf
from gputop_llm.models.formats.safetensors_header import StoredTensor, header_length, parse_safetensors
from gputop_llm.models.spec import HubSpec

_FIRST_READ, _LAST_READ = 2**18, 2**26


def _first_bytes(spec: HubSpec, name: str, length: int) -> bytes:
    def read() -> bytes:
        data = bytearray()
        with hub.open_start(spec, name, length) as reply:
            for part in reply.iter_bytes():
                data += part
                if len(data) >= length:
                    break
        return bytes(data[:length])

    return hub.retried_while_busy(read)


def _gguf_part(spec: HubSpec, name: str, size: int) -> GgufHeader:
    """A GGUF header does not state its length, so ever more is read until it parses."""
    length = _FIRST_READ
    while True:
        try:
            return parse_gguf(_first_bytes(spec, name, length), size, Path(name))
        except BadInput:
            if length >= min(size, _LAST_READ):
                raise
        length *= 2


class _HubFolder(ModelFolder):
    """A folder with only config.json on disk, whose tensors are listed from the hub."""

    def __init__(self, path: Path, spec: HubSpec, sizes: dict[str, int]) -> None:
        super().__init__(path)
        self._spec, self._sizes = spec, sizes

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(hub.PARALLEL_REQUESTS) as pool, hub.explained(self._spec):
            shards = list(pool.map(self._shard, self._sizes))
        return {name: tensor for shard in shards for name, tensor in shard.items()}

    def _shard(self, name: str) -> dict[str, StoredTensor]:
        path, size = Path(name), self._sizes[name]
        length = header_length(_first_bytes(self._spec, name, 8), size, path)
        return parse_safetensors(_first_bytes(self._spec, name, 8 + length)[8:], size, path)


def read_hub_headers(spec: HubSpec) -> GgufHeader | ModelFolder:
    with hub.explained(spec):
        sizes, is_gguf = hub.model_files(spec)
        weights = {name: size for name, size in sizes.items() if is_gguf or name.endswith(".safetensors")}
        if not all(weights.values()):
            raise Problem(
                f"The hub does not tell the size of the files of {spec.title}. "
                "Set HF_ENDPOINT to another mirror, or download the model and give its path."
            )
        if is_gguf:
            return joined([_gguf_part(spec, name, size) for name, size in sizes.items()])
        from huggingface_hub import hf_hub_download

        config = Path(hf_hub_download(spec.repo, "config.json", revision=spec.revision))
    return _HubFolder(config.parent, spec, weights)
