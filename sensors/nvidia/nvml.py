"""Every NVIDIA GPU of this machine, or the reason there is none."""

import pynvml

from gputop_llm.core.readings import Gpu
from gputop_llm.sensors.nvidia.calls import Calls
from gputop_llm.sensors.nvidia.card import NvmlCard
from gputop_llm.sensors.nvidia.profilers import Profilers
from gputop_llm.sensors.source import GpuSource

_REASONS = {
    12: "no NVIDIA driver is installed",
    9: "the NVIDIA driver is not loaded; try `sudo modprobe nvidia`",
    18: "the NVIDIA library and kernel module differ; a reboot usually fixes that",
    4: "no permission to use the NVIDIA driver; check access to /dev/nvidia*",
}


class Nvml(GpuSource):
    vendor = "NVIDIA"
    usual_absence = _REASONS[pynvml.NVML_ERROR_LIBRARY_NOT_FOUND]
    _cards: list[NvmlCard] | None = None
    _driver: str | None = None
    _cuda: int | None = None
    _profilers: Profilers | None = None

    def find_devices(self) -> list[NvmlCard] | str:
        try:
            pynvml.nvmlInit()
            self._cards = []
            self._driver = Calls()("SystemGetDriverVersion")
            self._cuda = Calls()("SystemGetCudaDriverVersion")
            self._cards = [NvmlCard(index) for index in range(pynvml.nvmlDeviceGetCount())]
        except pynvml.NVMLError as error:
            return _REASONS.get(error.value, f"the NVIDIA driver answered with error {error.value}")
        return self._cards or "the NVIDIA driver lists no GPU"

    def driver_version(self) -> str | None:
        return self._driver

    def cuda_version(self) -> str | None:
        return f"{self._cuda // 1000}.{self._cuda % 1000 // 10}" if self._cuda else None

    def use_profilers(self) -> None:
        self._profilers = Profilers()

    def profilers_are_starting(self) -> bool:
        return self._profilers is not None and self._profilers.are_starting()

    def read(self) -> tuple[Gpu, ...]:
        gpus = super().read()
        return self._profilers.add_activity(gpus, self._cards or ()) if self._profilers else gpus

    def __exit__(self, *_: object) -> None:
        if self._profilers:
            self._profilers.close()
        super().__exit__()

    def shut_down(self) -> None:
        if self._cards is not None:
            for card in self._cards:
                card.close()
            Calls()("Shutdown")
