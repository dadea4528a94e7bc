"""The least that an engine must be. Its tokens are bytes, and it answers with the alphabet."""

import time
from string import ascii_lowercase

from gputop_llm.core.events import Prefilled, RunEnded, Token
from gputop_llm.core.model import CPU, ModelInfo, Placement
from gputop_llm.engines.plugin import Check, EnginePlugin

STEP_S = 0.002


class ToyPlugin(EnginePlugin):
    def check(self):
        return Check(self.spec.title, True, "wound up")

    def create(self, model, load, report, notify):
        return ToyEngine(model.name)


class ToyEngine:
    template, vocabulary, warm_up_steps = None, 256, 1

    def __init__(self, name):
        self.info = ModelInfo(name, "Q8_0", "toy", "1", "none", 512, None, (Placement(CPU, "CPU", (), True),))

    def encode(self, text, add_special):
        return list(text.encode())

    def generate(self, prompt, settings, reuse_cache, cancelled):
        seconds = self.time_step(len(prompt))
        yield Prefilled(time.monotonic(), len(prompt), 0, seconds)
        for letter in ascii_lowercase[: settings.max_tokens]:
            yield Token(time.monotonic(), letter)
            self.time_step(1)
        yield RunEnded(time.monotonic(), "length")

    def time_step(self, tokens):
        time.sleep(STEP_S)
        return STEP_S

    def open_batch(self, streams, length):
        return self

    def prepare(self, contexts):
        pass

    def run(self, prompts, tokens):
        for _ in range(tokens):
            yield self.time_step(1)
