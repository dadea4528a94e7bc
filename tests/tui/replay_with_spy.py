"""`python -m tests.tui.replay_with_spy LOG MISSING ARGUMENTS...` runs the program, and adds a byte to LOG
for each batch that the painter sends. MISSING names the private parts that Textual seems to lack."""

import sys
from pathlib import Path

from gputop_llm.cli import display
from gputop_llm.cli.main import main

log, missing = Path(sys.argv.pop(1)), set(sys.argv.pop(1).split(","))
prepare_display = display.prepare_display


def prepare_and_spy(args):
    prepared = prepare_display(args)  # It must come before Textual's import.
    from gputop_llm.tui.internals import app_base, painter

    has_parts, flush = app_base.has_parts, painter.Painter.flush

    def logged_flush(self):
        with log.open("a") as file:
            file.write("x" * bool(self._out))
        flush(self)

    app_base.has_parts = painter.has_parts = lambda owner, *names: (
        has_parts(owner, *names) and not missing & set(names)
    )
    painter.Painter.flush = logged_flush
    return prepared


display.prepare_display = prepare_and_spy
log.touch()
sys.exit(main())
