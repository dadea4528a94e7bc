"""A model that is too large for its cards: which part stays in RAM, and what that part costs."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

from msgspec import Struct

from gputop_llm.core.commands import KV_ELEMENT_BYTES
from gputop_llm.core.fit.estimate import CHUNK
from gputop_llm.core.fit.footprint import Job, Sizer
from gputop_llm.core.fit.ranges import Rate
from gputop_llm.core.ram_layout import RamLayout
from gputop_llm.core.roofline.work import Part, Work, whole_pages
from gputop_llm.core.shape import ModelShape

# The system and the engine's own process take the rest.
_USABLE_RAM = 0.95
# llama.cpp copies one matrix at a time to the GPU, and an MLP has three.
_MATRICES = 3
# llama.cpp cuts `-ub` down to `-b`, which is this by default.
_LLAMA_BATCH = 2048


class Host(Struct, frozen=True):
    ram_bytes: float
    ram_bandwidth: float
    """Bytes a second that all cores really read, which is about three quarters of the modules' figure."""

    def holds(self, size: float) -> bool:
        return ram_to_hold(size) <= self.ram_bytes


def ram_to_hold(size: float) -> int:
    """The RAM that a machine must have to keep so many bytes of a model."""
    return math.ceil(size / _USABLE_RAM)


class Offload(Struct, frozen=True):
    layout: RamLayout
    vram_bytes: int
    ram_bytes: int
    decode: Rate
    prefill: Rate | None
    ram_share: float
    """The share of a decode step that is spent on the CPU's side."""
    job: Job

    @property
    def gpu_layers(self) -> int:
        return self.layout.gpu_layers

    @property
    def cpu_moe(self) -> int:
        return self.layout.cpu_moe

    @property
    def flags(self) -> str:
        return f"{self.layout.flags} {self.job_flags}"

    @property
    def job_flags(self) -> str:
        """For llama-server. The layout leaves room for this job and no more."""
        return _llama_flags(self.job)

    @property
    def own_flags(self) -> str:
        return f"{self.layout.own_flags} {_own_flags(self.job)}"

    @property
    def binds(self) -> Literal["ram", "gpu"]:
        return "ram" if self.ram_share >= 0.5 else "gpu"


def _llama_flags(job: Job) -> str:
    flags = {
        f"-c {job.batch * job.context}": True,
        f"-np {job.batch}": job.batch > 1,
        f"-ctk {job.kv}_0 -ctv {job.kv}_0": job.kv != "f16",
        f"-ub {job.chunk}": job.chunk != CHUNK,
        f"-b {job.chunk}": job.chunk > _LLAMA_BATCH,
    }
    return " ".join(flag for flag, applies in flags.items() if applies)


def _own_flags(job: Job) -> str:
    flags = {
        f"--context {job.context}": True,
        f"--kv {job.kv}": job.kv != "f16",
        f"--chunk {job.chunk}": job.chunk != CHUNK,
    }
    return " ".join(flag for flag, applies in flags.items() if applies)


class InRam(NamedTuple):
    """The part of a model that a layout leaves in RAM."""

    stored_bytes: int
    step: Work
    """Its share of a decode step."""
    handovers: int
    """How often a step goes to the CPU and back."""
    dense_bytes: int
    routed_bytes: int


class Layouts:
    """The ways to divide one model, doing one job, between cards and RAM."""

    def __init__(self, shape: ModelShape, job: Job) -> None:
        self._shape, self._job = shape, job
        self._count = len(shape.layers)
        self._in_ram: dict[tuple[int, int], InRam] = {}
        self._found: dict[tuple[float, ...], list[RamLayout]] = {}

    @cached_property
    def _dense_sizes(self) -> list[int]:
        """Each layer's bytes without its experts. Its cache and state stay where the layer is."""
        job, sizes = self._job, []
        chunk = None if job.whole_windows else job.chunk
        for index, layer in enumerate(self._shape.layers):
            cached = Part(self._shape, [index]).cached_elements(whole_pages(job.context), chunk)
            kept = job.batch * (cached * KV_ELEMENT_BYTES[job.kv] + layer.state_bytes)
            sizes.append(layer.dense.bytes + round(kept))
        return sizes

    @cached_property
    def buffer_bytes(self) -> int:
        """On each card: the usual buffers, and room for a matrix that a prefill copies from RAM."""
        largest = max(layer.dense.bytes + layer.routed.bytes for layer in self._shape.layers)
        return Sizer(self._shape).footprint(self._job, 1).buffers + largest // _MATRICES

    def gpu_sizes(self, cpu_layers: int, cpu_moe: int) -> list[int]:
        """The bytes of each layer that is on a card, and last of the head."""
        layers = self._shape.layers
        return [
            self._dense_sizes[index] + (layers[index].routed.bytes if index >= cpu_moe else 0)
            for index in range(cpu_layers, self._count)
        ] + [self._shape.head.bytes]

    def cpu_layers(self, layout: RamLayout) -> int:
        return max(0, self._count + 1 - layout.gpu_layers)

    def _packed(self, cpu_layers: int, cpu_moe: int, rooms: Sequence[float]) -> RamLayout | None:
        """Fills the cards in order with whole layers. None if some are left over."""
        ends = [0, *accumulate(self.gpu_sizes(cpu_layers, cpu_moe))]
        placed, split = 0, []
        for room in rooms:
            reached = max(placed, bisect_right(ends, ends[placed] + room - self.buffer_bytes) - 1)
            split.append(reached - placed)
            placed = reached
        if placed < len(ends) - 1:
            return None
        return RamLayout(placed, cpu_moe, tuple(split) if len(rooms) > 1 else ())

    def _least_in_ram(self, steps: list[tuple[int, int]], rooms: Sequence[float]) -> RamLayout | None:
        first = bisect_left(steps, True, key=lambda step: self._packed(step[0], step[1], rooms) is not None)
        return self._packed(*steps[first], rooms) if first < len(steps) else None

    def candidates(self, rooms: Sequence[float]) -> list[RamLayout]:
        """The fullest cards by layers and, if there are experts, by experts. `rooms` is bytes by card."""
        key = tuple(rooms)  # Many cards of a catalogue have the same memory.
        if key not in self._found:
            self._found[key] = self._search(rooms)
        return self._found[key]

    def _search(self, rooms: Sequence[float]) -> list[RamLayout]:
        count = self._count
        ways = [[(layers, 0) for layers in range(1, count)]]
        if any(layer.routed.bytes for layer in self._shape.layers):
            experts_first = [(0, experts) for experts in range(1, count + 1)]
            ways.append(experts_first + [(layers, count) for layers in range(1, count)])
        found = (self._least_in_ram(steps, rooms) for steps in ways)
        return [layout for layout in found if layout]

    def in_ram(self, layout: RamLayout) -> InRam:
        key = self.cpu_layers(layout), layout.cpu_moe
        if key not in self._in_ram:
            self._in_ram[key] = self._count_in_ram(*key)
        return self._in_ram[key]

    def _count_in_ram(self, cpu_layers: int, cpu_moe: int) -> InRam:
        shape, job = self._shape, self._job
        whole = Part(shape, range(cpu_layers), False, KV_ELEMENT_BYTES[job.kv])
        step = whole.decode(1, job.context, job.batch).times(1 / job.context)
        experts = [layer.routed for layer in shape.layers[cpu_layers:cpu_moe] if layer.routed.bytes]
        picked = 1 - (1 - shape.expert_share) ** job.batch
        step += Work(
            weight_bytes=picked * sum(each.bytes for each in experts),
            matrix_flops=2 * job.batch * shape.expert_share * sum(each.matrix_parameters for each in experts),
        )
        routed = sum(layer.routed.bytes for layer in shape.layers[: max(cpu_layers, cpu_moe)])
        return InRam(
            sum(self._dense_sizes[:cpu_layers]) + routed + shape.lookup.bytes,
            step,
            len(experts) + (cpu_layers > 0),
            sum(layer.dense.bytes for layer in shape.layers[:cpu_layers]),
            routed,
        )
