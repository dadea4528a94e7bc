"""Every NVIDIA GPU of this machine, or the reason there is none."""

import queue
import threading
from collections.abc import Callable

import pynvml

from gputop_llm.core.readings import Gpu
from gputop_llm.sensors.nvidia.calls import Calls
from gputop_llm.sensors.nvidia.card import NvmlCard

_REASONS = {
    12: "no NVIDIA driver is installed",
    9: "the NVIDIA driver is not loaded; try `sudo modprobe nvidia`",
    18: "the NVIDIA library and kernel module differ; a reboot usually fixes that",
    4: "no permission to use the NVIDIA driver; check access to /dev/nvidia*",
}


_START_PATIENCE_S = 30.0
_READ_PATIENCE_S = 2.0
_SILENT = "the NVIDIA driver has not answered yet"
_HANGING = "hanging: the driver does not answer for it; see dmesg"


class _Helper:
    """A thread for calls that may never return, and then keep it for themselves."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="driver", daemon=True).start()

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()

    def start(self, work: Callable[[], None]) -> threading.Event:
        done = threading.Event()

        def job() -> None:
            try:
                work()
            finally:
                done.set()

        self._jobs.put(job)
        return done

    def retire(self) -> None:
        self._jobs.put(None)


class Nvml:
    """No method waits for ever: a hanging GPU costs its own row, and a hanging driver the GPUs' rows."""

    def __init__(self, start_patience_s: float = _START_PATIENCE_S) -> None:
        self._cards: list[NvmlCard] = []
        self._hanging: dict[NvmlCard, threading.Event] = {}
        self._started = False
        self._driver: str | None = None
        self.no_gpu_reason: str | None = _SILENT
        self._helper = _Helper()
        self._helper.start(self._start).wait(start_patience_s)

    def _start(self) -> None:
        try:
            pynvml.nvmlInit()
            self._started = True
            self._driver = Calls()("SystemGetDriverVersion")
            self._cards = [NvmlCard(index) for index in range(pynvml.nvmlDeviceGetCount())]
            self.no_gpu_reason = None if self._cards else "the NVIDIA driver lists no GPU"
        except pynvml.NVMLError as error:
            self.no_gpu_reason = _REASONS.get(
                error.value, f"the NVIDIA driver answered with error {error.value}"
            )

    def read(self) -> tuple[Gpu, ...]:
        return self._from_each(NvmlCard.read)

    @property
    def due_t(self) -> float:
        return max((card.due_t for card in self._cards), default=0)

    def identities(self) -> tuple[Gpu, ...]:
        return self._from_each(lambda card: [card.identity()])

    def _from_each(self, ask: Callable[[NvmlCard], list[Gpu]]) -> tuple[Gpu, ...]:
        cards, answers = self._cards, dict[NvmlCard, list[Gpu]]()
        self._hanging = {card: done for card, done in self._hanging.items() if not done.is_set()}
        while waiting := [card for card in cards if card not in answers and card not in self._hanging]:
            self._ask_in_turn(waiting, ask, answers)
        return tuple(gpu for card in cards for gpu in answers.get(card) or [card.with_fault(_HANGING)])

    def _ask_in_turn(
        self, cards: list[NvmlCard], ask: Callable[[NvmlCard], list[Gpu]], answers: dict[NvmlCard, list[Gpu]]
    ) -> None:
        """Until all have answered, or one hangs."""
        helper, asking = self._helper, cards[0]

        def work() -> None:
            nonlocal asking
            for asking in cards:
                if helper is self._helper:
                    try:
                        answers[asking] = ask(asking)
                    except Exception as error:
                        answers[asking] = [asking.with_fault(f"unreadable ({type(error).__name__})")]

        done = helper.start(work)
        while True:
            suspect = asking
            if done.wait(_READ_PATIENCE_S):
                return
            if asking is suspect:
                self._hanging[suspect], self._helper = done, _Helper()
                helper.retire()
                return

    def driver_version(self) -> str | None:
        return self._driver

    def __enter__(self) -> "Nvml":
        return self

    def __exit__(self, *_: object) -> None:
        if self._started and not self._hanging:
            self._helper.start(self._shut_down).wait(_READ_PATIENCE_S)
        self._helper.retire()

    def _shut_down(self) -> None:
        for card in self._cards:
            card.close()
        Calls()("Shutdown")
