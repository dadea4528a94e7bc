"""A hub model's headers, read without its weights."""

from functools import cached_property
from pathlib import Path

from gputop_llm.core.errors import BadInput
from gputop_llm.models import hub
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.formats.gguf_header import GgufHeader, joined, parse_gguf
from gputop_llm.models.formats.safetensors_header import StoredTensor, header_length, parse_safetensors
from gputop_llm.models.spec import HubSpec

_FIRST_READ, _LAST_READ = 2**18, 2**26


def _opening(spec: HubSpec, name: str, length: int) -> bytes:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url = hf_hub_url(spec.repo, name, revision=spec.revision)
    headers, data = build_hf_headers() | {"Range": f"bytes=0-{length - 1}"}, bytearray()
    with get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=hub.TIMEOUT_S
    ) as reply:
        if reply.status_code >= 400:
            reply.read()
        hf_raise_for_status(reply)
        # A mirror may ignore the range and send everything.
        for part in reply.iter_bytes():
            data += part
            if len(data) >= length:
                break
    return bytes(data[:length])


def _gguf_part(spec: HubSpec, name: str, size: int) -> GgufHeader:
    """A GGUF header does not state its length, so ever more is read until it parses."""
    length = _FIRST_READ
    while True:
        try:
            return parse_gguf(_opening(spec, name, length), size, Path(name))
        except BadInput:
            if length >= min(size, _LAST_READ):
                raise
        length *= 2


class _HubFolder(ModelFolder):
    def __init__(self, path: Path, spec: HubSpec, sizes: dict[str, int]) -> None:
        super().__init__(path)
        self._spec, self._sizes = spec, sizes

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(8) as pool, hub.explained(self._spec):
            return {
                name: tensor for part in pool.map(self._shard, self._sizes) for name, tensor in part.items()
            }

    def _shard(self, name: str) -> dict[str, StoredTensor]:
        path, size = Path(name), self._sizes[name]
        length = header_length(_opening(self._spec, name, 8), size, path)
        return parse_safetensors(_opening(self._spec, name, 8 + length)[8:], size, path)


def read_hub_headers(spec: HubSpec) -> GgufHeader | ModelFolder:
    with hub.explained(spec):
        sizes, is_gguf = hub.model_files(spec)
        if is_gguf:
            return joined([_gguf_part(spec, name, size) for name, size in sizes.items()])
        from huggingface_hub import hf_hub_download

        config = Path(hf_hub_download(spec.repo, "config.json", revision=spec.revision))
    return _HubFolder(
        config.parent, spec, {n: size for n, size in sizes.items() if n.endswith(".safetensors")}
    )
