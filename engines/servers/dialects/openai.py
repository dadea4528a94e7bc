"""Any OpenAI-compatible server that no other dialect recognises."""

from gputop_llm.engines.servers.dialect import Dialect


class OpenAi(Dialect):
    known_api = False
