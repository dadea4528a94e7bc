"""Failures that are shown as one message, never as a traceback."""


class Problem(Exception):
    """The run failed. The message names the cause and the fix."""


class BadInput(Problem):
    """What the user asked for cannot work as given."""
