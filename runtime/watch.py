"""Reading the GPUs while someone else's code runs."""

import threading

from gputop_llm.core import events as ev
from gputop_llm.core.folds.usage import Usage, UsageState
from gputop_llm.runtime.base import Runtime

_FIRST_READING_TIMEOUT_S = 10


class WatchSession(Runtime[Usage]):
    """Reads once as it opens and once as it closes, so that the figures cover the whole time between."""

    def __init__(self, interval: float) -> None:
        self._has_reading = threading.Event()
        super().__init__(UsageState(), [self._note_reading], interval)
        self._sampler.reads_at_stop = True

    def open(self) -> None:
        super().open()
        self._has_reading.wait(_FIRST_READING_TIMEOUT_S)

    def _note_reading(self, event: ev.Event) -> None:
        self._has_reading.set()
