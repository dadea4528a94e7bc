"""A server's worker in the test's own process, with its events folded as the program folds them."""

import io
import threading
import time
from contextlib import contextmanager

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Generate, Load, ServerOptions, Settings
from gputop_llm.core.folds.state import State
from gputop_llm.core.model import Rates
from gputop_llm.core.recording import decode_event
from gputop_llm.engines.process.protocol import Outlet
from gputop_llm.engines.servers.host import ServerHost


class Hosted:
    def __init__(self, address, roofs, options):
        self._pipe, self._state, self._folded = io.BytesIO(), State(), 0
        self._state.apply(ev.LoadStarted(0, address))
        load = Load(address, roofs=roofs, measure="never", server=ServerOptions(**options))
        self.host = ServerHost(load, Outlet(self._pipe), threading.Event())

    def close(self):
        """The product leaves this to the end of the worker's process."""
        if hasattr(self.host, "_watching"):
            self.host._loop.call_soon_threadsafe(self.host._watching.cancel)
        self.host._run(self.host._http.close())
        self.host._loop.call_soon_threadsafe(self.host._loop.stop)

    def snapshot(self):
        lines = self._pipe.getvalue().splitlines()
        for line in lines[self._folded :]:
            self._state.apply(decode_event(line))
        self._folded = len(lines)
        return self._state.snapshot()

    def run(self, tokens=5, **settings):
        self.snapshot()
        self._state.apply(ev.Asked(time.monotonic(), "one two three"))
        self.host.handle(Generate("one two three", settings=Settings(tokens, **settings)))
        snapshot = self.snapshot()
        assert snapshot.failure is None
        return snapshot.run


@contextmanager
def hosted(address, roofs=None, **options):
    session = Hosted(address, roofs or Rates(), options)
    try:
        yield session
    finally:
        session.close()
