"""A server's address, typed as people do."""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

from gputop_llm.core.errors import BadInput

_WITHOUT_SCHEME = re.compile(
    r"([^/\s]*@)?(([\w.-]*|\[[0-9a-f:]+\]):\d{2,}|localhost|\d+(\.\d+){3}|\[[0-9a-f:]+\])([/?].*)?"
    r"|[\w-]+(\.[\w-]+)+/(.*/)?v1(/.*)?",
    re.IGNORECASE,
)
HUB_SITE = re.compile(r"(https?://)?(www\.)?(huggingface\.co|hf\.co)/", re.IGNORECASE)
_ENDPOINT = re.compile(r"/(chat/completions|completions|models)$")
_OLLAMA_ENDPOINT = re.compile(r"/api(/chat|/generate)$")


class Address(NamedTuple):
    root: str
    """With no slash at the end."""
    api: str
    """Where the OpenAI endpoints are."""
    host: str
    port: int

    @property
    def title(self) -> str:
        return self.root.removeprefix("http://")


def is_address(text: str) -> bool:
    text = text.strip()
    return not HUB_SITE.match(text) and bool(re.match(r"\w+://", text) or _WITHOUT_SCHEME.fullmatch(text))


def parse_address(text: str, usual_port: int | None = None) -> Address:
    """No message repeats the text, which may hold a secret."""
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        host, port = parts.hostname or "localhost", parts.port
    except ValueError:
        raise BadInput(
            "That is not a server's address. Write it as localhost:8000 or https://host/v1."
        ) from None
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise BadInput(
            "An address with a password or a query would be shown and recorded. Leave that part out, and put "
            "a password in --auth-file, or a server's key in GPUTOP_LLM_API_KEY or --api-key-file."
        )
    port = port or (None if parts.scheme else usual_port)
    is_domain = port is None and "." in host and not host.replace(".", "").isdigit()
    scheme = parts.scheme or ("https" if port == 443 or is_domain else "http")
    if scheme not in ("http", "https") or not re.fullmatch(r"[\w.:-]+", host):
        raise BadInput("That is not a server's address. Write it as localhost:8000 or https://host/v1.")
    # What a server prints as its address means "all of this machine's".
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    origin = f"{scheme}://{f'[{host}]' if ':' in host else host}" + (f":{port}" if port else "")
    path, named_endpoint = _ENDPOINT.subn("", _OLLAMA_ENDPOINT.sub("", parts.path.rstrip("/")))
    root = origin + path.removesuffix("/v1")
    api = origin + path if named_endpoint else f"{root}/v1"
    return Address(root, api, host, port or (443 if scheme == "https" else 80))
