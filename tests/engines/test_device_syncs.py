"""A GPU only queues work, so a clock read before a sync times the queueing.

Here every pass leaves the device busy until something waits for it, and each stamp notes whether it was.
"""

import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest

from gputop_llm.core.commands import Settings
from gputop_llm.core.events import Prefilled, Prefilling
from gputop_llm.sensors.timing import Timing
from tests.engine_process import UNPAGED, load
from tests.support import GREEDY
from tests.tiny_models import write_tiny


class Device(ExitStack):
    def __init__(self):
        super().__init__()
        self.busy, self.stamps = False, {}

    def after(self, owner, name, busy):
        """Makes that function leave the device busy, or idle."""
        function = getattr(owner, name)

        def call(*args, **kwargs):
            result = function(*args, **kwargs)
            self.busy = busy
            return result

        self.enter_context(mock.patch.object(owner, name, call))

    def stamp(self, what):
        self.stamps.setdefault(what, []).append(self.busy)
        return time.perf_counter()

    def watch_engine(self, engine, adapter, prompt, stamped_step):
        for step in engine.generate(prompt, Settings(2, GREEDY), False, threading.Event()):
            if isinstance(step, stamped_step):
                self.stamp("prefill")
        clock = SimpleNamespace(perf_counter=lambda: self.stamp("step"))
        with mock.patch.object(adapter, "time", clock):
            engine.time_step(8)

    def watch_batch(self, batch):
        self.busy = True  # The cache has just been allocated.
        batch.prepare([[], []])
        self.stamp("batch start")


def exllama_stamps(folder):
    import torch

    from gputop_llm.engines.exllamav2 import adapter, batch, gpu_roofs

    engine = load(folder)
    engine._generator.max_chunk_size = 256  # One page, so that the prompt takes two chunks.
    with Device() as device:
        device.enter_context(mock.patch.object(torch.cuda, "memory_allocated", lambda gpu: 1))
        device.after(torch.cuda, "synchronize", busy=False)
        device.after(engine._model, "forward_chunk", busy=True)
        device.after(engine._generator, "reset_page_table", busy=True)  # Whatever came before.
        device.watch_engine(engine, adapter, list(range(10, 160)) * 2, Prefilling)
        for _ in engine.predictions(list(range(10, 20)), 0):
            device.stamp("logits")
        streams = engine.open_batch(2, 16)
        device.watch_batch(streams)
        if isinstance(streams, batch.UnpagedBatch):
            for _ in streams.run([[5, 6], [7, 8]], 2):
                device.stamp("batch token")

        def timed(amount, work, seconds):
            work()
            return device.stamp(work.__name__)

        for owner, name in ((torch.Tensor, "copy_"), (torch, "mv"), (torch, "matmul")):
            device.after(owner, name, busy=True)
        with mock.patch.object(gpu_roofs, "time_rate", lambda *given: Timing(timed(*given), 1)):
            gpu_roofs.measure_ordinal(0)
    return device.stamps


@pytest.mark.slow
@pytest.mark.parametrize(("variables", "more"), [({}, []), (UNPAGED, ["batch token"])])
def test_exllama_waits_for_the_device_before_every_stamp(on_standins, tmp_path, variables, more):
    write_tiny(tmp_path)
    stamps = on_standins(exllama_stamps, tmp_path, **variables)
    expected = ["prefill", "step", "logits", "batch start", "copy", "read", "multiply", *more]
    assert {what: any(busy) for what, busy in stamps.items()} == dict.fromkeys(expected, False)


@pytest.mark.slow
def test_llama_cpp_waits_for_the_device_before_every_stamp(toy):
    from gputop_llm.engines.llamacpp import adapter

    engine = load(toy(), engine="llamacpp", threads=1)
    with Device() as device:
        device.after(adapter.lib, "llama_decode", busy=True)
        for waiting in ("llama_synchronize", "llama_sampler_sample"):
            device.after(adapter.lib, waiting, busy=False)
        device.watch_engine(engine, adapter, [5, 6, 7], Prefilled)
        device.watch_batch(engine.open_batch(2, 16))
    assert device.stamps == {"prefill": [False], "step": [False, False], "batch start": [False]}
