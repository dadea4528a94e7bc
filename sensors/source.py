"""What a GPU vendor provides, and reading its devices so that a hanging driver holds nothing up."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from gputop_llm.core.readings import Gpu
from gputop_llm.sensors.driver_wait import START_TIMEOUT_S, begin_wait, end_wait, note_answer
from gputop_llm.sensors.no_gpu import NO_GPU_REASON, gpus_are_off
from gputop_llm.sensors.processes import ProcessTable

_READ_TIMEOUT_S = 2.0
_HANGING = "hanging: the driver does not answer for it; see dmesg"


class GpuDevice(ABC):
    """One card. Its index counts from 0 within its source."""

    def __init__(self, identity: Gpu) -> None:
        self._identity = identity

    @abstractmethod
    def read(self) -> list[Gpu]:
        """Read the card, then each of its slices if it has any."""

    def identity(self) -> Gpu:
        """What never changes, without the cost of a reading."""
        return self._identity

    def with_fault(self, fault: str) -> Gpu:
        return replace(self._identity, fault=fault)

    @property
    def due_t(self) -> float:
        """The monotonic time from which a second reading has its rates."""
        return 0

    @property
    def counting_since_t(self) -> float | None:
        """When its counters were last read, if that is all that its next reading needs for its rates."""
        return None


_Question = Callable[[GpuDevice], list[Gpu]]
_Answers = dict[GpuDevice, list[Gpu]]


class _DriverThread:
    """Runs calls that may never return. A thread that hangs is abandoned."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], None], threading.Event] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="driver", daemon=True).start()

    def _serve(self) -> None:
        for work, done in iter(self._jobs.get, None):
            try:
                work()
            finally:
                done.set()

    def start(self, work: Callable[[], None]) -> threading.Event:
        done = threading.Event()
        self._jobs.put((work, done))
        return done

    def retire(self) -> None:
        self._jobs.put(None)


class GpuSource(ABC):
    """One vendor's GPUs. A hanging GPU costs its own row, and a hanging driver that vendor's rows."""

    vendor: str
    usual_absence = ""
    """The reason for having no GPU that is no fault, on a machine with another vendor's."""

    def __init__(self, start_patience_s: float = START_TIMEOUT_S) -> None:
        self.devices: Sequence[GpuDevice] = ()
        self.no_gpu_reason: str | None = f"the {self.vendor} driver has not answered yet"
        self._hanging: dict[GpuDevice, threading.Event] = {}
        self._processes = ProcessTable()
        self._thread = _DriverThread()
        if gpus_are_off():
            self.no_gpu_reason = NO_GPU_REASON
            return
        patience_s = begin_wait(self.vendor, start_patience_s)
        # A driver that answers later still gets its devices listed.
        if not self._thread.start(self._start).wait(patience_s):
            end_wait(self.vendor)

    @abstractmethod
    def find_devices(self) -> Sequence[GpuDevice] | str:
        """Open the driver and list its cards. If there are none, say why, or give "" where that is usual."""

    def shut_down(self) -> None:  # noqa: B027
        """Release what `find_devices` opened."""

    def driver_version(self) -> str | None:
        return None

    def cuda_version(self) -> str | None:
        return None

    def use_profilers(self) -> None:  # noqa: B027
        """From now on, also take the readings that need a process of their own."""

    def profilers_are_starting(self) -> bool:
        return False

    def _start(self) -> None:
        try:
            found = self.find_devices()
        except Exception as error:
            found = f"the {self.vendor} driver is unreadable ({type(error).__name__})"
        self.devices, self.no_gpu_reason = ((), found) if isinstance(found, str) else (found, None)
        note_answer(self.vendor)

    def read(self) -> tuple[Gpu, ...]:
        return self._processes.describe(self._ask_each(lambda device: device.read()))

    def identities(self) -> tuple[Gpu, ...]:
        return self._ask_each(lambda device: [device.identity()])

    @property
    def due_t(self) -> float:
        return max((device.due_t for device in self.devices), default=0)

    def _ask_each(self, ask: _Question) -> tuple[Gpu, ...]:
        devices, answers = self.devices, _Answers()
        self._hanging = {device: done for device, done in self._hanging.items() if not done.is_set()}
        while waiting := [each for each in devices if each not in answers and each not in self._hanging]:
            self._ask_until_one_hangs(waiting, ask, answers)
        return tuple(gpu for each in devices for gpu in answers.get(each) or [each.with_fault(_HANGING)])

    def _ask_until_one_hangs(self, devices: list[GpuDevice], ask: _Question, answers: _Answers) -> None:
        thread, asking = self._thread, devices[0]

        def work() -> None:
            nonlocal asking
            for asking in devices:
                if thread is not self._thread:
                    return
                try:
                    answers[asking] = ask(asking)
                except Exception as error:
                    answers[asking] = [asking.with_fault(f"unreadable ({type(error).__name__})")]

        done = thread.start(work)
        while True:
            suspect = asking
            if done.wait(_READ_TIMEOUT_S):
                return
            if asking is suspect:
                self._hanging[suspect], self._thread = done, _DriverThread()
                thread.retire()
                return

    def __enter__(self) -> "GpuSource":
        return self

    def __exit__(self, *_: object) -> None:
        if not self._hanging:
            done = self._thread.start(self.shut_down)
            done.wait(_READ_TIMEOUT_S if self.devices else 0)
        self._thread.retire()
