"""Another process's command line, made safe to show."""

import re
from collections.abc import Sequence

from gputop_llm.core.text import one_line

MASK = "***"
_MOST_CHARACTERS = 1000
# Masking looks further than is shown, so that the cut cannot hide what marks a secret as one.
_MOST_EXAMINED = 4 * _MOST_CHARACTERS

# A name is secret by how it ends, so that --max-tokens, --tokenizer and --api-key-file stay readable.
_SECRET_NAME = re.compile(
    r"(key|keys|token|secrets?|passw(or)?d|passphrase|pwd|credentials?|auth|authorization|bearer|cookie"
    r"|signature|dsn|(api|auth|access)[-_.]?tokens|(^|[-_.])(pass|pw|pat|sig|sas|jwt|hft))$",
    re.IGNORECASE,
)
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(=|$)")
_QUOTED = r"""\\"[^"]*"?|"[^"]*"?|'[^']*'?"""
_NAME_BEFORE_VALUE = re.compile(r"""(?<![\w.-])(?:([\w.-]+)\\?["']?\s*[=:]\s*|(-[\w.-]+)\s+)""")
_VALUE = re.compile(rf"(?:(?:bearer|basic|token)\s+)?(?:{_QUOTED}|\[[^\]]*\]?|\S)+", re.IGNORECASE)
_URL_VALUE = re.compile(r"[^&\s]+")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=://)[^\s/:@]+:(?!\d+/)\S+(?=@)")
_WELL_KNOWN_KEY = re.compile(
    r"(?<![\w-])(hf_[A-Za-z0-9]{20,}|(sk|nvapi|glpat|xox[a-z])-[\w-]{16,}|(gh[pousr]|github_pat|gsk)_\w{20,}"
    r"|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w.-]+)|(?<=[Bb]earer )\S+"
)


def masked_words(words: Sequence[str]) -> list[str]:
    """Replace the value of each flag, variable, JSON key and URL part that looks like a secret."""
    masked: list[str] = []
    secret_flag_at, room = None, _MOST_EXAMINED
    for position, word in enumerate(words):
        if room <= 0:
            break
        word = one_line(word[:room])
        room -= len(word) + 1
        # A flag may take several keys, and the first may itself start with a dash.
        looks_like_flag = word.startswith("--") if secret_flag_at == position - 1 else word.startswith("-")
        if secret_flag_at is not None and not (looks_like_flag and _FLAG.match(word)):
            masked.append(MASK)
            continue
        name, equals, _ = word.partition("=")
        is_secret = " " not in name and _SECRET_NAME.search(name)
        secret_flag_at = position if is_secret and not equals and word.startswith("-") else None
        masked.append(f"{name}={MASK}" if is_secret and equals else _masked_inside(word))
    return masked


def _masked_inside(word: str) -> str:
    """One word may hold a whole shell command, a JSON object, a header or a URL."""
    word = _URL_LOGIN.sub(MASK, word)
    kept, done = "", 0
    for name in _NAME_BEFORE_VALUE.finditer(word):
        if name.start() < done or not _SECRET_NAME.search(name[1] or name[2]):
            continue
        is_in_url = word[: name.start()].endswith(("?", "&"))
        value = (_URL_VALUE if is_in_url else _VALUE).match(word, name.end())
        if value:
            kept, done = kept + word[done : value.start()] + MASK, value.end()
    return _WELL_KNOWN_KEY.sub(MASK, kept + word[done:])


def shown_command(masked: Sequence[str]) -> str | None:
    line = " ".join(filter(None, masked))
    return line[: _MOST_CHARACTERS - 3] + "..." if len(line) > _MOST_CHARACTERS else line or None
