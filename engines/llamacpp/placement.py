"""Which device llama.cpp gave each layer, read from its load log."""

import re

from gputop_llm.core.model import CPU, Placement

_DEVICE = re.compile(r"using device (\S+) \((.*)\) \(([^()]*)\) - ")
_LAYER = re.compile(r"layer +(\d+) assigned to device ([^,]+),")


def read_placements(log: list[str], layer_count: int, cpu_name: str) -> dict[str, Placement]:
    """By llama.cpp's name for the device, such as `CUDA0`. The last layer it lists is the head."""
    gpus = {match[1]: (match[3], match[2]) for line in log if (match := _DEVICE.search(line))}
    owners = {int(match[1]): match[2] for line in log if (match := _LAYER.search(line))}
    owners = owners or dict.fromkeys(range(layer_count + 1), "CPU")
    placements = {}
    for backend in dict.fromkeys(owners.values()):
        address, name = gpus.get(backend, (CPU, cpu_name) if backend == "CPU" else (backend, backend))
        layers = tuple(layer for layer, owner in owners.items() if owner == backend and layer < layer_count)
        device = backend if address == "unknown id" else address.lower()
        placements[backend] = Placement(device, name, layers, head=owners[max(owners)] == backend)
    return placements
