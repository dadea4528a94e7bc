"""Every NVIDIA GPU of this machine, or the reason there is none."""

import contextlib

import pynvml

from gputop_llm.core.readings import Gpu
from gputop_llm.sensors.nvml_card import NvmlCard

_REASONS = {
    12: "no NVIDIA driver is installed",
    9: "the NVIDIA driver is not loaded; try `sudo modprobe nvidia`",
    18: "the NVIDIA library and kernel module differ; a reboot usually fixes that",
    4: "no permission to use the NVIDIA driver; check access to /dev/nvidia*",
}


class Nvml:
    def __init__(self) -> None:
        self._cards: list[NvmlCard] = []
        self._started = False
        self.no_gpu_reason: str | None = None
        try:
            pynvml.nvmlInit()
            self._started = True
            self._cards = [NvmlCard(index) for index in range(pynvml.nvmlDeviceGetCount())]
        except pynvml.NVMLError as error:
            self.no_gpu_reason = _REASONS.get(
                error.value, f"the NVIDIA driver answered with error {error.value}"
            )
        else:
            if not self._cards:
                self.no_gpu_reason = "the NVIDIA driver lists no GPU"

    def read(self) -> tuple[Gpu, ...]:
        return tuple(gpu for card in self._cards for gpu in card.read())

    def identities(self) -> list[Gpu]:
        return [card.identity() for card in self._cards]

    def driver_version(self) -> str | None:
        with contextlib.suppress(pynvml.NVMLError, UnicodeDecodeError):
            return str(pynvml.nvmlSystemGetDriverVersion())
        return None

    def __enter__(self) -> "Nvml":
        return self

    def __exit__(self, *_: object) -> None:
        for card in self._cards:
            card.close()
        if self._started:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
