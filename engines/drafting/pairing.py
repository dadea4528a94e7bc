"""Refusing a model, or a pair of models, that cannot speculate."""

import mmap
import struct
from pathlib import Path

from gputop_llm.core.commands import Load
from gputop_llm.core.errors import BadInput
from gputop_llm.core.shape import ModelShape
from gputop_llm.core.speculation import NGRAM
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.locate import Located
from gputop_llm.models.outline import outline_if_readable
from gputop_llm.models.spec import names_a_server, parse_spec

# Models of one family pad their vocabulary differently. This is llama.cpp's limit too.
_MOST_PADDING = 128
# They also rename a few reserved tokens. A wrong draft costs only time, so that is let through.
_MOST_RENAMED = 0.01
_OTHER_DRAFTER = "Use a smaller model of the same family, or --draft ngram."
_TOKENS_KEY = b"tokenizer.ggml.tokens"
_ARRAY, _STRING = 9, 8


def draft_model_name(load: Load) -> str | None:
    return None if load.draft == NGRAM else load.draft


def check_headers(load: Load) -> None:
    """All that can be told before any weights are downloaded. The load itself explains unreadable files."""
    name = draft_model_name(load)
    if name:
        _check_name(name)
    main = outline_if_readable(load.model)
    if main:
        check_rewindable(main.name, main.shape, "Drop --draft.")
    draft = outline_if_readable(name) if name else None
    if draft:
        check_rewindable(draft.name, draft.shape, _OTHER_DRAFTER)
    if main and draft and main.shape.width and draft.shape.width:
        sizes = [each.shape.head.matrix_parameters // each.shape.width for each in (main, draft)]
        _check_sizes(main.name, draft.name, *sizes)


def check_rewindable(name: str, shape: ModelShape | None, fix: str) -> None:
    if shape and shape.state_bytes:
        raise BadInput(
            f"{name} has recurrent layers, whose state cannot be rewound after a rejected draft. {fix}"
        )


def check_vocabularies(main: Located, draft: Located) -> None:
    ours, theirs = _token_texts(main), _token_texts(draft)
    shared = ours.keys() & theirs.keys()
    differing = sorted(token for token in shared if ours[token] != theirs[token])
    if len(differing) > _MOST_RENAMED * len(shared):
        raise BadInput(
            f"{draft.name} cannot draft for {main.name}: {len(differing):,} of their {len(shared):,} tokens "
            f"differ, from id {differing[0]:,} on. {_OTHER_DRAFTER}"
        )


def _check_name(name: str) -> None:
    if names_a_server(name):
        raise BadInput("--draft cannot name a server. Give ngram, or a model to load here.")
    try:
        parse_spec(name)
    except BadInput as error:
        raise BadInput(f"--draft takes ngram or a model. {error}") from None


def _check_sizes(main: str, draft: str, ours: int, theirs: int) -> None:
    if ours and theirs and abs(ours - theirs) > _MOST_PADDING:
        raise BadInput(
            f"{draft} cannot draft for {main}: its vocabulary has {theirs:,} tokens, not {ours:,}. "
            f"{_OTHER_DRAFTER}"
        )


def _token_texts(model: Located) -> dict[int, str]:
    """By id. Empty if the files do not list them."""
    return _folder_tokens(model.folder) if model.folder else dict(enumerate(_gguf_tokens(model.path)))


def _folder_tokens(folder: ModelFolder) -> dict[int, str]:
    model = folder.read_json("tokenizer.json").get("model")
    vocabulary = model.get("vocab") if isinstance(model, dict) else None
    if not isinstance(vocabulary, dict):
        return {}
    return {token: text for text, token in vocabulary.items() if isinstance(token, int)}


def _gguf_tokens(path: Path) -> list[str]:
    """The header's reader skips this list, for speed."""
    opening = struct.pack("<Q", len(_TOKENS_KEY)) + _TOKENS_KEY + struct.pack("<II", _ARRAY, _STRING)
    tokens = []
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            found = data.find(opening, 0, 64 << 20)
            if found < 0:
                return []
            at = found + len(opening)
            (count,) = struct.unpack_from("<Q", data, at)
            at += 8
            for _ in range(min(count, 1 << 23)):
                (length,) = struct.unpack_from("<Q", data, at)
                tokens.append(data[at + 8 : at + 8 + min(length, 1024)].decode(errors="replace"))
                at += 8 + length
    except (OSError, ValueError, OverflowError, struct.error):
        return []
    return tokens
