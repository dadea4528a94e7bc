"""What the `on_standins` fixture runs in its own process: our engine on the real exllamav2 package."""

import gc
import os
import sys
import threading
from unittest import mock

from gputop_llm.core.commands import Load, Settings
from tests.support import GREEDY, STANDINS

UNPAGED = {"EXLLAMA_NO_FLASH_ATTN": "1"}


def nothing(*args, **kwargs):
    return None


def start():
    sys.path += [str(STANDINS / "exllama"), str(STANDINS / "flash")]
    import exllamav2  # noqa: F401

    # Loading collects garbage several times, which would go through all of torch each time.
    gc.freeze()


def call(function, arguments, variables):
    from gputop_llm.engines.exllamav2 import adapter, patches

    gc.collect()
    patches.all_gpus_have_flash_kernels.cache_clear()
    with (
        mock.patch.dict(os.environ, {"STANDIN_GPUS": "h100"} | variables),
        mock.patch.object(adapter, "_QUANTIZED_WARM_UP_STEPS", 3),
    ):
        return function(*arguments)


def load(folder, **options):
    from gputop_llm.engines.local.loading import load_model

    defaults = {"engine": "exllamav2", "context": 512, "measure": "never"}
    return load_model(Load(str(folder), **defaults | options), nothing, nothing)


def generate(engine, prompt, count, sampling=GREEDY):
    for _ in engine.generate(prompt, Settings(count, sampling, ignore_eos=True), False, threading.Event()):
        pass
    return engine.last_run[1]


def _logits_during(engine, work):
    """The logits of each step's last token, as (streams, steps, vocabulary)."""
    import torch

    steps, forward = [], engine._model.forward_chunk

    def recording(*args, **kwargs):
        result = forward(*args, **kwargs)
        if "logits" in result:
            steps.append(result["logits"][:, -1, : engine.vocabulary].float())
        return result

    with mock.patch.object(engine._model, "forward_chunk", recording):
        work()
    return torch.stack(steps, 1).numpy()


def decode_and_batch(folder, prompts, count, options):
    """Greedy logits for the first prompt alone and then for all at once, and the kernel calls of each."""
    from exllamav2_ext import calls

    engine = load(folder, **options)
    calls.clear()
    alone = _logits_during(engine, lambda: generate(engine, prompts[0], count))
    calls_alone = calls.copy()
    batch = engine.open_batch(len(prompts), len(prompts[0]) + count)
    batch.prepare([[] for _ in prompts])
    calls.clear()
    together = _logits_during(engine, lambda: list(batch.run(prompts, count)))
    return engine.info, [(alone, calls_alone), (together, calls.copy())]
