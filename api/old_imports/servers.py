"""What release d2e1281 had for servers, where a dialect now answers."""

from gputop_llm.engines.servers.dialect import Served
from gputop_llm.engines.servers.kinds import dialect_of


def can_skip_cache(served: Served) -> bool:
    return dialect_of(served.kind).can_skip_cache
