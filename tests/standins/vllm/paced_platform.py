"""A vLLM platform plugin with no device. vLLM's own CPU platform needs kernels that its wheel lacks."""

from vllm.platforms.interface import Platform, PlatformEnum


def register():
    return "paced_platform.PacedPlatform"


class PacedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_device_name(cls, device_id=0):
        return "paced"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 2**33

    @classmethod
    def is_pin_memory_available(cls):
        return False
