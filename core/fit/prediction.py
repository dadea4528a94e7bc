"""Predicting one model under llama.cpp or ExLlamaV2: whether it fits some cards, and how fast it runs."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gputop_llm.core.commands import KV_ELEMENT_BYTES
from gputop_llm.core.fit import speed_constants as fitted
from gputop_llm.core.fit.calibration import Calibration, Measurement, calibrate
from gputop_llm.core.fit.cards import Card
from gputop_llm.core.fit.estimate import (
    Constants,
    Decode,
    Offloading,
    Prefill,
    decode_terms,
    pipeline_gain,
    prefill_terms,
    weighted,
)
from gputop_llm.core.fit.footprint import Job, Sizer
from gputop_llm.core.fit.offload import Host, Layouts, Offload, ram_to_hold
from gputop_llm.core.fit.predicted import Prediction, RunningCosts
from gputop_llm.core.fit.ranges import (
    Doubt,
    Rate,
    card_doubts,
    fitted_reaches,
    job_doubts,
    ranged_rate,
    split_doubts,
)
from gputop_llm.core.fit.structure import Prompt, Structure, fixed_s, prefill_s
from gputop_llm.core.model import EXLLAMA_EXPANSION_BYTES
from gputop_llm.core.ram_layout import RamLayout
from gputop_llm.core.roofline.work import Part
from gputop_llm.core.shape import ModelShape

__all__ = ["Doubt", "Prediction", "Predictor", "Rate", "RunningCosts", "constants_for"]

# Assumed, not fitted: a layer's two exchanges between cards, and the bus that a prompt's activations cross.
_EXCHANGES_S = {True: 40e-6, False: 100e-6}
_PCIE_BYTES_S = 20e9
# A CPU has no published fit. These are only the form that its own measurements then scale.
_CPU = Constants(Decode(1, 0, 1, 0, 10), Prefill(arithmetic=1), Prefill(arithmetic=1), 1.5, 1.5, 1.6)
_CPU_BANDWIDTH = 50e9
# With more layers than this on each card, the published splits overlap a prompt's chunks far less.
SHALLOW_LAYERS = 16
# From this many streams on, llama.cpp copies the weights in RAM to the GPU, as it does for a prompt.
_COPYING_BATCH = 32
# Assumed: what a CPU multiplies in the time that it reads one byte. Only a batch asks for as much.
_CPU_FLOPS_PER_BYTE = 20
_LLAMA_DEVICES = 16
_OFFLOADED_BATCH = Doubt(1.6, 1.2, "the CPU's arithmetic for a batch is assumed", assumed=True)
_OFFLOADED_PREFILL = Doubt(1.6, 1.6, "an offloaded prefill rests on one machine's bus", False, assumed=True)


def constants_for(card: Card, engine: str, table: Mapping[str, Constants] = fitted.CONSTANTS) -> Constants:
    return _CPU if card.memory == "RAM" else table["apple" if card.vendor == "Apple" else engine]


class Predictor:
    """One quantization of a model doing one job. The work is counted once, as the verdict counts it."""

    def __init__(self, shape: ModelShape, quant: str, job: Job) -> None:
        self._shape, self._quant, self._job, self._sizer = shape, quant, job, Sizer(shape)
        self._bits, self._layers = shape.bits_per_weight or 16, len(shape.layers)
        expands = job.engine == "exllamav2" and job.kv != "f16"
        part = Part(shape, kv_element_bytes=KV_ELEMENT_BYTES[job.kv] + expands * EXLLAMA_EXPANSION_BYTES)
        self.step = part.decode(1, job.context, job.batch).times(1 / job.context)
        self._token_bytes = round(part.decode(0).weight_bytes)
        self.prompt = part.prefill(job.context, chunk=job.chunk, batch=job.batch)
        self._tokens = job.batch * job.context
        self._prompt = Prompt(self.prompt, self._tokens, self._bits, job.flash, job.chunk)
        self.structure, self._layouts = Structure.of(shape), Layouts(shape, job)

    def terms(self, card: Card) -> tuple[Decode, Prefill]:
        """Without what experts and recurrent layers add."""
        job, layers, bandwidth = self._job, self.structure.layers, card.bandwidth or _CPU_BANDWIDTH
        return (
            decode_terms(self.step, job.batch, layers, card, bandwidth),
            prefill_terms(self.prompt, self._tokens, layers, self._bits, job.flash, card, bandwidth),
        )

    def is_shallow(self, count: int) -> bool:
        return self._layers <= SHALLOW_LAYERS * count

    def _gain_of_2024(self, count: int, overlap: float | None = None) -> float:
        """What a layer split gained on a dense model's prefill in the builds of May 2024."""
        if overlap is None:
            overlap = fitted.PIPELINE_OVERLAP if self.is_shallow(count) else fitted.DEEP_PIPELINE_OVERLAP
        gain = pipeline_gain(self._tokens, count, overlap, self._job.chunk)
        return gain if self.structure.is_plain and self._job.engine != "exllamav2" else 1

    def _uncredited_gain(self, count: int) -> float:
        return 1 if self._job.engine == "llamacpp-2024" else self._gain_of_2024(count)

    def seconds(
        self, card: Card, count: int, constants: Constants, scale: Calibration, overlap: float | None = None
    ) -> tuple[float, float]:
        """The predicted times of one decode step and of the whole prefill.

        A layer split is credited with an overlap only for the builds that it was measured on, or if given.
        """
        job = self._job
        if job.tensor_parallel and card.members:
            card = min(card.members, key=lambda each: each.bandwidth or 0)  # The others wait for it.
        bandwidth = card.bandwidth or _CPU_BANDWIDTH
        reading = prefill_s(self._prompt, self.structure, constants, card, bandwidth) * (scale.prefill or 1)
        streaming = weighted(constants.decode, decode_terms(self.step, job.batch, 0, card, bandwidth))
        # A step of many streams is a small prefill, and takes whichever of the two is longer.
        streaming = max(streaming * scale.streaming, (job.batch - 1) * reading / self._tokens)
        fixed = fixed_s(self.structure, constants) * scale.fixed
        if job.tensor_parallel and count > 1:
            link = card.nvlink or _PCIE_BYTES_S
            # Each layer sums its FP16 activations twice, and each sum sends and receives nearly all of them.
            exchanged = self._layers * 8 * self._shape.width * (count - 1) / count / link
            latency = self._layers * _EXCHANGES_S[bool(card.nvlink)]
            step = streaming / count + fixed + latency + job.batch * exchanged
            return step, max(step, reading / count + self._tokens * exchanged)
        if overlap is not None or job.engine == "llamacpp-2024":
            reading /= self._gain_of_2024(count, overlap)
        return streaming + fixed, max(streaming + fixed, reading)

    def offloaded_seconds(
        self,
        card: Card,
        layout: RamLayout,
        ram_bandwidth: float,
        constants: Constants,
        scale: Calibration,
        offloading: Offloading = fitted.OFFLOADING,
    ) -> tuple[float, float, float]:
        """The predicted times of a step on the GPU's side and on the CPU's, and of the whole prefill."""
        job, in_ram = self._job, self._layouts.in_ram(layout)
        bandwidth = card.bandwidth or _CPU_BANDWIDTH
        terms = decode_terms(self.step + in_ram.step.times(-1), job.batch, 0, card, bandwidth)
        gpu_s = weighted(constants.decode, terms) * scale.streaming
        gpu_s += fixed_s(self.structure, constants) * scale.fixed
        copy_rate = min(_PCIE_BYTES_S, ram_bandwidth)
        ram_s = max(in_ram.step.bytes, in_ram.step.flops / _CPU_FLOPS_PER_BYTE) / ram_bandwidth
        if job.batch >= _COPYING_BATCH:
            ram_s = in_ram.step.bytes / copy_rate
        ram_s += in_ram.handovers * offloading.handover_us * 1e-6
        # The GPU does all of a prefill, and for each chunk fetches the weights that it lacks.
        chunks, passes = -(-self._tokens // job.chunk), self.structure.expert_passes(self._tokens, job.chunk)
        copied = chunks * in_ram.dense_bytes + passes * offloading.copied_share * in_ram.routed_bytes
        reading = self.seconds(card, 1, constants, scale)[1] + copied / copy_rate
        return gpu_s, ram_s, max(gpu_s + ram_s, reading)

    def doubts(self, card: Card, count: int, calibrated: bool) -> list[Doubt]:
        job = self._job
        doubts = [] if calibrated or card.memory == "RAM" else card_doubts(card, job, self._bits)
        doubts += job_doubts(job, self.structure, self._bits, self.step)
        return doubts + (split_doubts(job, self._uncredited_gain(count)) if count > 1 else [])

    def predict(
        self, card: Card, count: int = 1, measured: Sequence[Measurement] = (), host: Host | None = None
    ) -> Prediction:
        """With a `host`, a model that does not fit gets its best placement in that machine's RAM."""
        job, sizer, shares = self._job, self._sizer, card.shares_ram
        footprint, room = sizer.footprint(job, count, shares), count * card.usable_bytes
        obstacle = _obstacle(card, count, job)
        is_repeatable = not card.members and not _obstacle(card, 1, job)
        row = Prediction(
            card, count, self._quant, job, self._shape.bits_per_weight, footprint,
            footprint.total <= room and not obstacle,
            None if obstacle else sizer.longest_context(job, count, room, shares),
            sizer.fewest_cards(job, card.usable_bytes, shares) if is_repeatable else None,
            self.step.bytes, weight_bytes_per_token=self._token_bytes,
        )  # fmt: skip
        if obstacle:
            return replace(row, notes=(obstacle,), obstacle=obstacle)
        if row.fits:
            return self._with_speeds(row, measured)
        if host is None or shares or job.engine == "exllamav2" or (job.tensor_parallel and count > 1):
            return row
        rooms = [each.usable_bytes for each in card.members or [card] * count]
        offload = self.best_offload(card, rooms, host, measured)
        if offload and not host.holds(offload.ram_bytes):
            return replace(row, ram_needed=ram_to_hold(offload.ram_bytes))
        return replace(row, offload=offload)

    def _calibration(self, card: Card, constants: Constants, measured: Sequence[Measurement]) -> Calibration:
        # A run stored without its model's structure would count this model's experts a second time.
        runs = [
            replace(run, structure=self.structure)
            if not run.structure and (run.layers, run.bits) == (self._layers, self._bits)
            else run
            for run in measured
        ]
        return calibrate(runs, constants, card, card.bandwidth or _CPU_BANDWIDTH)

    def _with_speeds(self, row: Prediction, measured: Sequence[Measurement]) -> Prediction:
        job, card, count = self._job, row.card, row.count
        if job.engine == "exllamav2" and self._bits >= 15:
            card = card.with_fp32_sums  # Its unquantized products are torch's.
        constants = constants_for(card, job.engine)
        scale = self._calibration(card, constants, measured)
        if not scale.runs and not card.bandwidth:
            return replace(row, notes=("No speed until `gputop-llm bench` has measured some model on it.",))
        step_s, reading_s = self.seconds(card, count, constants, scale)
        doubts = self.doubts(card, count, bool(scale.runs))
        decode_reach, prefill_reach = fitted_reaches(constants, self.structure, card)
        if scale.runs and card.memory != "RAM":
            decode_reach = max(
                fitted.CALIBRATED_RANGE, 1 if self.structure.is_plain else constants.extras_decode_range
            )
        ways = count if job.tensor_parallel else 1
        decode_doubts = [doubt for doubt in doubts if doubt.decode]
        decode = ranged_rate(job.batch, step_s, self.step, card, ways, decode_reach, decode_doubts)
        prefill = ranged_rate(self._tokens, reading_s, self.prompt, card, ways, prefill_reach, doubts)
        notes = [f"Wider range: {'; '.join(doubt.why for doubt in doubts)}."] if doubts else []
        if count > 1 and not job.tensor_parallel:
            notes.insert(0, "A layer split adds memory, not decode speed: the cards take turns.")
        if count > _LLAMA_DEVICES and job.engine != "exllamav2":
            notes.append(f"llama.cpp is built for at most {_LLAMA_DEVICES} cards.")
        return replace(
            row,
            decode=decode,
            prefill=prefill if card.fp16 or scale.prefill else None,
            calibrated_by=scale.runs,
            notes=tuple(notes),
        )

    def best_offload(
        self, card: Card, rooms: Sequence[float], host: Host, measured: Sequence[Measurement] = ()
    ) -> Offload | None:
        """The placement that decodes fastest, given each card's bytes. The host may still be too small."""
        if not card.bandwidth:
            return None
        found = [self.offloaded(card, layout, host, measured) for layout in self._layouts.candidates(rooms)]
        return max(found, key=lambda each: (host.holds(each.ram_bytes), each.decode.tok_s), default=None)

    def offloaded(
        self, card: Card, layout: RamLayout, host: Host, measured: Sequence[Measurement] = ()
    ) -> Offload:
        layouts, count = self._layouts, len(layout.split) or 1
        constants = constants_for(card, self._job.engine)
        scale = self._calibration(card, constants, measured)
        gpu_s, ram_s, reading_s = self.offloaded_seconds(card, layout, host.ram_bandwidth, constants, scale)
        doubts = self.doubts(card, 1, bool(scale.runs)) + [_OFFLOADED_BATCH] * (self._job.batch > 1)
        decode = ranged_rate(
            self._job.batch, gpu_s + ram_s, self.step, card, 1, fitted.OFFLOADING.decode_range,
            [doubt for doubt in doubts if doubt.decode],
        )  # fmt: skip
        prefill = ranged_rate(
            self._tokens, reading_s, self.prompt, card, 1, constants.prefill_range,
            [*doubts, _OFFLOADED_PREFILL],
        )  # fmt: skip
        return Offload(
            layout,
            sum(layouts.gpu_sizes(layouts.cpu_layers(layout), layout.cpu_moe)) + count * layouts.buffer_bytes,
            layouts.in_ram(layout).stored_bytes,
            replace(decode, bound="memory"),
            prefill if card.fp16 else None,
            ram_s / (gpu_s + ram_s),
            self._job,
        )


def _obstacle(card: Card, count: int, job: Job) -> str | None:
    if job.engine == "exllamav2" and (card.vendor == "Apple" or card.memory == "RAM"):
        return "ExLlamaV2 does not run on it."
    return "These do not pool their memory as cards do." if count > 1 and card.shares_ram else None
