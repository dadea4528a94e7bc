"""Failures that are shown as one message, never as a traceback."""


class Problem(Exception):
    """The run failed. The message names the cause and the fix."""

    def __init__(self, message: str, quote: str = "") -> None:
        """`quote` is the part of the message that came from a template or a server."""
        super().__init__(message)
        self.quote = quote


class BadInput(Problem):
    """What the user asked for cannot work as given."""


class LateProblem(Problem):
    """The result is printed already, but something that follows it failed."""


class NoRoom(Problem):
    """The estimator says that a model will not fit; `context` is the longest that would."""

    def __init__(self, message: str, context: int | None) -> None:
        super().__init__(message)
        self.context = context
