"""Which part of a model llama.cpp keeps in RAM, as the settings that ask for it."""

from msgspec import Struct


class RamLayout(Struct, frozen=True):
    gpu_layers: int
    """As `-ngl` counts them: the output head, then the layers from the last one back."""
    cpu_moe: int = 0
    """The routed experts of this many first layers stay in RAM."""
    split: tuple[int, ...] = ()
    """With several cards, how many of `gpu_layers` each one takes."""

    def _spelled(self, layers: str, experts: str, split: str) -> str:
        flags = [f"{layers} {self.gpu_layers}"]
        if self.cpu_moe:
            flags.append(f"{experts} {self.cpu_moe}")
        if self.split:
            flags.append(f"{split} {','.join(map(str, self.split))}")
        return " ".join(flags)

    @property
    def flags(self) -> str:
        """For llama.cpp's own programs."""
        return self._spelled("-ngl", "--n-cpu-moe", "-ts")

    @property
    def own_flags(self) -> str:
        return self._spelled("--gpu-layers", "--cpu-moe", "--gpu-split")
