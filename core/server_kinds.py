"""The registry of servers: a line here, and a dialect in engines/servers/dialects/.

It holds what the list of processes needs, which must not wait for an HTTP library to be imported.
"""

from typing import NamedTuple

GENERIC = "openai"
_PYTHON = r"\S*python\S* (-\w+ )*"


class KnownServer(NamedTuple):
    title: str
    dialect: str
    """Its class, as `module:name`. A module that starts with a dot is in the folder of dialects."""
    command: str | None = None
    """A pattern for the start of its process's command line."""
    usual_port: int = 8000
    mark: str = ""
    """Lower-case text that every match of `command` holds. Looking for it is cheaper than compiling."""


# By the name that results and recordings give as `engine`.
KNOWN_SERVERS = {
    "llama-server": KnownServer(
        "llama-server", ".llama_server:LlamaServer", r"\S*llama-server(\s|$)", 9931, "llama-server"
    ),
    "ollama": KnownServer("Ollama", ".ollama:Ollama", r"\S*ollama serve", 11434, "ollama"),
    "vllm": KnownServer(
        "vLLM", ".vllm:Vllm", rf"({_PYTHON})?(\S*vllm serve|vllm\.entrypoints\.\S*api_server)", 8000, "vllm"
    ),
    "sglang": KnownServer(
        "SGLang", ".sglang:Sglang", rf"({_PYTHON})?(\S*sglang serve|sglang\.launch_server)", 30000, "sglang"
    ),
    "tabbyapi": KnownServer(
        "TabbyAPI", ".tabbyapi:TabbyApi", rf"{_PYTHON}\S*tabby\S*(main|start)\.py", 5000, "tabby"
    ),
    "llama-swap": KnownServer("llama-swap", ".llama_swap:LlamaSwap"),
    GENERIC: KnownServer("OpenAI-compatible server", ".openai:OpenAi"),
}
