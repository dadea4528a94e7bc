"""Failures that are shown as one message, never as a traceback."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gputop_llm.core.ram_layout import RamLayout


class Problem(Exception):
    """The run failed. The message names the cause and the fix."""

    result: Any = None
    """What was measured before the failure, if the work had begun."""

    def __init__(self, message: str, quote: str = "") -> None:
        """`quote` is the part of the message that came from a template or a server."""
        super().__init__(message)
        self.quote = quote


class BadInput(Problem):
    """What the user asked for cannot work as given."""


class LateProblem(Problem):
    """The work is done, but saving it failed."""


class InputNote(UserWarning):
    """Says how some input was read, where its writer may have meant something else."""


class Interrupted(KeyboardInterrupt):
    """Ctrl+C ended the work. `result` holds what was measured until then."""

    result: Any = None


class NoRoom(Problem):
    """The estimator says that a model will not fit; `context` is the longest that would."""

    def __init__(self, message: str, context: int | None, layout: "RamLayout | None" = None) -> None:
        """`layout` would fit at the context asked for, with part of the model in RAM."""
        super().__init__(message)
        self.context, self.layout = context, layout
