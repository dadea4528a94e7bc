"""Fetching from the Hugging Face hub, into its own cache. A model already there needs no network."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import constants

from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.units import decimal
from gputop_llm.models.derived_names import rounded_path
from gputop_llm.models.formats.folder import SETTINGS_FILES, ModelFolder
from gputop_llm.models.formats.gguf_header import split_files
from gputop_llm.models.ollama_store import ollama_models
from gputop_llm.models.spec import (
    HubSpec,
    LocalSpec,
    choose_gguf,
    exl2_bits,
    gguf_quant,
    match_gguf,
    model_ggufs,
)
from gputop_llm.models.storage import Report, require_space

TIMEOUT_S = 20
PARALLEL_REQUESTS = 8
_API_TIMEOUT_S = 5
_BUSY_STATUSES = (429, 502, 503, 504)
_RETRY_WAITS_S = (1, 2, 4)
_LONGEST_WAIT_S = 10
# llama.cpp's converter reads the SentencePiece model of a family that has one.
_SMALL_FILES = (*SETTINGS_FILES, "tokenizer.model")
_Answer = TypeVar("_Answer")
Vet = Callable[[ModelFolder | None], object]
"""Raises if the model cannot run here, before its weights are downloaded. None stands for a GGUF file."""


def _repo_cache(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _snapshot(repo: str, revision: str | None) -> Path:
    ref = _repo_cache(repo) / "refs" / (revision or "main")
    commit = ref.read_text().strip() if ref.is_file() else revision or "main"
    return _repo_cache(repo) / "snapshots" / commit


def _names(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


def _is_whole_folder(snapshot: Path) -> bool:
    try:
        return (snapshot / "tokenizer.json").is_file() and bool(ModelFolder(snapshot).weight_files)
    except BadInput:
        return False


def cached(spec: HubSpec) -> Path | None:
    """The model's GGUF file or folder, if all of it is in the cache."""
    snapshot = _snapshot(spec.repo, spec.revision)
    if spec.file:
        parts = split_files(snapshot / spec.file)
        return parts[0] if all(part.exists() for part in parts) else None
    names = _names(snapshot)
    ggufs = match_gguf(names, spec.quant) if spec.quant else model_ggufs(names)
    whole = _is_whole_folder(snapshot)
    if len(ggufs) == 1 and (spec.quant or not whole):
        file = snapshot / ggufs[0]
        return file if all(part.exists() for part in split_files(file)) else None
    return snapshot if whole else None


def cached_models() -> list[str]:
    """The text-generation models in the hub cache and in Ollama's store, as MODEL names."""
    found = []
    for cache in sorted(Path(constants.HF_HUB_CACHE).glob("models--*--*")):
        repo = cache.name.removeprefix("models--").replace("--", "/", 1)
        try:
            for revision in sorted(_names(cache / "refs")):
                title = HubSpec(repo, None if revision == "main" else revision, None).title
                snapshot = _snapshot(repo, revision)
                found += [f"{title}:{gguf_quant(name)}" for name in model_ggufs(_names(snapshot))]
                if _is_whole_folder(snapshot) and "ForCausalLM" in ModelFolder(snapshot).architecture:
                    found.append(title)
        except (OSError, UnicodeDecodeError):
            continue  # In a shared cache, another user's entry may be unreadable.
    return found + ollama_models()


def _busy_reply(error: BaseException) -> Any:
    """The reply behind an error, if it says that the hub is too busy. A download's error wraps it."""
    for each in (error, error.__cause__):
        reply = getattr(each, "response", None)
        if reply is not None and reply.status_code in _BUSY_STATUSES:
            return reply
    return None


def _asked_wait_s(reply: Any) -> int:
    """The seconds in a Retry-After header; 0 if there is none, or it is a date."""
    seconds = reply.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() and len(seconds) < 10 else 0


def retried_while_busy(ask: Callable[[], _Answer]) -> _Answer:
    """Ask a few more times if the hub is busy, unless it wants a long wait. Downloads retry by themselves."""
    for usual_wait_s in _RETRY_WAITS_S:
        try:
            return ask()
        except OSError as error:  # The hub's HTTP errors are of this kind.
            reply = _busy_reply(error)
            if reply is None or _asked_wait_s(reply) > _LONGEST_WAIT_S:
                raise
            time.sleep(_asked_wait_s(reply) or usual_wait_s)
    return ask()


def _unlisted_size(spec: HubSpec, name: str) -> int:
    """A file's size, by the reply to a request for its first byte; 0 if that does not tell it either."""
    with open_start(spec, name, 1) as reply:
        header = "Content-Range" if reply.status_code == 206 else "Content-Length"
        size = reply.headers.get(header, "").rpartition("/")[2]
    return int(size) if size.isdecimal() and len(size) < 20 else 0


@contextmanager
def open_start(spec: HubSpec, name: str, length: int) -> Iterator[Any]:
    """The unread reply to a request for a file's first bytes. A mirror may send all of the file instead."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url = hf_hub_url(spec.repo, name, revision=spec.revision)
    headers = build_hf_headers() | {"Range": f"bytes=0-{length - 1}", "Accept-Encoding": "identity"}
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT_S) as reply:
        if reply.status_code >= 400:
            reply.read()
        hf_raise_for_status(reply)
        yield reply


def model_files(spec: HubSpec) -> tuple[dict[str, int], bool]:
    """The size of each file that the model needs, and whether they are the parts of a GGUF.

    Where a mirror lists no sizes, those of the weights are asked for. A size that stays unknown is 0.
    """
    from concurrent.futures import ThreadPoolExecutor

    sizes, is_gguf = _listed_files(spec)
    unsized = [name for name, size in sizes.items() if not size and name not in _SMALL_FILES]
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        found = pool.map(lambda name: retried_while_busy(partial(_unlisted_size, spec, name)), unsized)
        return sizes | dict(zip(unsized, found, strict=True)), is_gguf


def missing_files(spec: HubSpec) -> dict[str, int]:
    """The size of each file that the model needs and the cache lacks."""
    snapshot = _snapshot(spec.repo, spec.revision)
    return {name: size for name, size in model_files(spec)[0].items() if not (snapshot / name).exists()}


def repo_files(spec: HubSpec) -> dict[str, int]:
    """Every file of the branch, and its size or 0."""
    from huggingface_hub import HfApi

    info = retried_while_busy(
        lambda: HfApi().model_info(spec.repo, revision=spec.revision, files_metadata=True, timeout=TIMEOUT_S)
    )
    return {file.rfilename: file.size or 0 for file in info.siblings or ()}


def _listed_files(spec: HubSpec) -> tuple[dict[str, int], bool]:
    sizes = repo_files(spec)
    names = list(sizes)
    weights = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    # Mistral's repositories hold every weight twice.
    weights = [name for name in weights if not name.startswith("consolidated")] or weights
    if spec.file and spec.file not in names:
        raise BadInput(f"{spec.title} has no file {spec.file}. Copy the address from the file's page.")
    if spec.file or (model_ggufs(names) and (not weights or (spec.quant and match_gguf(names, spec.quant)))):
        chosen = spec.file or choose_gguf(names, spec.quant, spec.title)
        parts = [part.as_posix() for part in split_files(Path(chosen))]
        return {part: sizes.get(part, 0) for part in parts}, True
    if not weights or "config.json" not in names:
        raise BadInput(f"{spec.title} has no safetensors or GGUF model. {_branch_hint(spec)}")
    return {name: sizes[name] for name in (*_SMALL_FILES, *weights) if name in sizes}, False


def fetch(spec: HubSpec, report: Report, vet: Vet) -> Path:
    """The model's GGUF file or folder, downloaded if it is not in the cache."""
    if path := cached(spec):
        return path
    report(f"Looking up {spec.title}")
    with explained(spec):
        sizes, is_gguf = model_files(spec)
        if is_gguf:
            vet(None)
            return _download(spec, sizes, list(sizes), report)[0]
        # Settings first: once the weights are in the cache, the folder is whole.
        settings = [name for name in sizes if name in _SMALL_FILES]
        folder = _download(spec, sizes, settings, report)[0].parent
        vet(ModelFolder(folder))
        _download(spec, sizes, [name for name in sizes if name not in settings], report)
        return folder


def ask_api(path: str, query: dict[str, Any] | None = None) -> Any:
    """The JSON of a listing. `HfApi` has no timeout for these, and would hang on a dead network."""
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url = f"{constants.ENDPOINT}/api/{path}"
    reply = get_session().get(
        url, params=query, headers=build_hf_headers(), timeout=_API_TIMEOUT_S, follow_redirects=True
    )
    hf_raise_for_status(reply)
    return reply.json()


def branches_of(repo: str) -> list[str]:
    """The branches other than main."""
    listed = ask_api(f"models/{repo}/refs")["branches"]
    return sorted(branch["name"] for branch in listed if branch["name"] != "main")


def with_exl2_branch(spec: LocalSpec | HubSpec) -> LocalSpec | HubSpec:
    """Turns `repo:4bpw` into the branch that holds it, whatever that is called.

    With no such branch it stays as it is, to be quantized here, provided that the repository has weights.
    """
    bits = exl2_bits(spec.quant or "")
    if bits is None or isinstance(spec, LocalSpec):
        return spec
    for branch in sorted(_names(_repo_cache(spec.repo) / "refs")):
        if exl2_bits(branch) == bits and cached(HubSpec(spec.repo, branch, None)):
            return HubSpec(spec.repo, branch, None)
    if _was_rounded_here(spec, bits):
        return spec
    try:
        with explained(spec):
            branches = retried_while_busy(partial(branches_of, spec.repo))
    except Problem:
        # A mirror may not list branches, and a cached model needs no hub. The fetch explains any real fault.
        return spec
    for branch in branches:
        if exl2_bits(branch) == bits:
            return HubSpec(spec.repo, branch, None)
    if any(map(exl2_bits, branches)) and not _has_own_weights(spec):
        raise BadInput(
            f"{spec.repo} has no EXL2 branch of {bits:g} bits. Its branches: {', '.join(branches)}."
        )
    return spec


def _was_rounded_here(spec: HubSpec, bits: float) -> bool:
    folder = cached(spec)
    if folder is None or not folder.is_dir():
        return False
    return rounded_path(spec.title.partition("/")[2], ModelFolder(folder).source_files, bits).exists()


def _has_own_weights(spec: HubSpec) -> bool:
    if cached(spec):
        return True
    with explained(spec):
        try:
            return bool(_listed_files(spec))
        except BadInput:
            return False


def _branch_hint(spec: HubSpec) -> str:
    try:
        branches = branches_of(spec.repo)
    except Exception:  # Only a hint for an error that is being reported already.
        branches = []
    if not branches:
        return "Check the name and the branch on the model's page."
    return f"Name a branch, as in {spec.repo}@{branches[0]}. It has: {', '.join(branches)}."


def _download(spec: HubSpec, sizes: dict[str, int], names: list[str], report: Report) -> list[Path]:
    """Fetches `names`, some of the model's files. Each is announced with what the whole model still needs."""
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    snapshot = _snapshot(spec.repo, spec.revision)
    missing = sum(size for name, size in sizes.items() if not (snapshot / name).exists())
    require_space(Path(constants.HF_HUB_CACHE), missing, "HF_HOME")
    # A mirror may list files without their sizes.
    stage, amount = "", f"{decimal(missing, 'B')} in all: " if missing else ""

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"disable": False, "mininterval": 0.2})

        def display(self, *_: object, **__: object) -> None:
            report(stage, self.n, self.total, in_bytes=True)

    paths = []
    for name in names:
        position = f" ({list(sizes).index(name) + 1} of {len(sizes)})" if len(sizes) > 1 else ""
        stage = f"Downloading {amount}{name}{position}"
        if not (snapshot / name).exists():
            report(stage)
        paths.append(Path(hf_hub_download(spec.repo, name, revision=spec.revision, tqdm_class=Bar)))
    return paths


def _too_busy(spec: HubSpec, reply: Any) -> Problem:
    wait_s = _asked_wait_s(reply)
    when = f"in {wait_s:,} s" if wait_s else "in a minute"
    more = "; `hf auth login` raises the hub's limit" if reply.status_code == 429 else ""
    return Problem(
        f"The hub is too busy to serve {spec.title} (HTTP {reply.status_code}). Try again {when}{more}."
    )


@contextmanager
def explained(spec: HubSpec) -> Iterator[None]:
    """Turn the errors of huggingface_hub into messages that name the cause and the fix."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise BadInput(
            f"{spec.repo} is gated. Accept its terms on its hub page, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise BadInput(f"{spec.repo} has no branch {spec.revision}. {_branch_hint(spec)}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise BadInput(
            f"{spec.repo} is neither a local path nor a model on the hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from error
    except Exception as error:
        if busy_reply := _busy_reply(error):
            raise _too_busy(spec, busy_reply) from error
        if isinstance(error, errors.HfHubHTTPError):
            raise Problem(
                f"The hub refused {spec.title} (HTTP {error.response.status_code}). "
                "Check the name and your access (`hf auth login`), or try again later."
            ) from error
        # The HTTP library differs between versions of huggingface_hub, so its errors are known by module.
        from_http = type(error).__module__.startswith(("httpx", "httpcore"))
        if not from_http and not isinstance(error, ConnectionError | errors.LocalEntryNotFoundError):
            raise
        raise Problem(
            f"Cannot reach {constants.ENDPOINT} to fetch {spec.title}, and it is not in the cache. "
            "Check the network, HTTPS_PROXY and HF_HUB_OFFLINE, or give a local path."
        ) from error
