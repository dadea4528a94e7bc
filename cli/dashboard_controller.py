"""The dashboard's dialogs, which take the words of the command line, as calls to the library."""

import shlex
from typing import TYPE_CHECKING, Any

from gputop_llm.calls.dashboard import DashboardSession
from gputop_llm.cli.flags import add_flags, keywords
from gputop_llm.cli.parser import Parser
from gputop_llm.core.errors import BadInput

if TYPE_CHECKING:
    from gputop_llm.runtime.bench import BenchSession
    from gputop_llm.runtime.race import RaceSession


def _keywords(command: str, request_type: type, arguments: str) -> dict[str, Any]:
    parser = Parser(f"gputop-llm {command}", "", "", add_help=False)
    add_flags(parser, request_type)
    try:
        words = shlex.split(arguments)
    except ValueError as error:
        raise BadInput(f"{error}. Close the quote, or remove it.") from error
    return keywords(parser.parse_words(words), request_type)


class DashboardController(DashboardSession):
    def open_race(self, arguments: str) -> "RaceSession":
        from gputop_llm.requests.race import Lanes

        return self.start_race(Lanes(**_keywords("race", Lanes, arguments)))

    def open_bench(self, arguments: str) -> "BenchSession":
        from gputop_llm.requests.bench import Sweep

        return self.start_bench(Sweep(**_keywords("bench", Sweep, arguments)))
