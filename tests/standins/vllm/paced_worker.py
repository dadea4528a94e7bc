"""What vLLM needs in place of a GPU: a platform, and a worker whose forward pass is a sleep.

This runs in vLLM's own environment. Its scheduler, cache manager, API and metrics stay real. Each pass is
written to the file named by PACED_WORKER_LOG, as the truth that the tests compare with.
"""

import json
import os
import time
from pathlib import Path

import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

PASS_S = 0.04
PREFILL_TOKEN_S = 0.0005
CACHE_BYTES = 2**30
ANSWER = " the cat sat on a mat and slept"


class PacedWorker(WorkerBase):
    def init_device(self):
        self._prompt_lengths, self._drafts = {}, None
        self._log = Path(os.environ["PACED_WORKER_LOG"]).open("a", buffering=1)  # noqa: SIM115

    def load_model(self, **options):
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(f"{self.model_config.model}/tokenizer.json")
        self._answer = tokenizer.encode(ANSWER, add_special_tokens=False).ids

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def get_kv_cache_layer_configs(self):
        model, parallel = self.model_config, self.parallel_config
        spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=model.get_num_kv_heads(parallel),
            head_size=model.get_head_size(),
            dtype=torch.bfloat16,
        )
        layers = range(model.get_num_layers(parallel))
        return {f"model.layers.{layer}.attn": FullAttentionManager.layer_config(spec) for layer in layers}

    def determine_available_memory(self):
        return CACHE_BYTES

    def initialize_from_config(self, kv_cache_config):
        pass

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def get_kv_connector_handshake_metadata(self):
        return None

    def take_draft_token_ids(self):
        return self._drafts

    def execute_model(self, step):
        started = time.monotonic()
        self._prompt_lengths |= {new.req_id: len(new.prompt_token_ids) for new in step.scheduled_new_reqs}
        known = step.scheduled_cached_reqs
        computed = dict(zip(known.req_ids, known.num_computed_tokens, strict=True))
        computed |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        streams = [self._advance(step, request, computed[request]) for request in step.num_scheduled_tokens]
        self._drafts = self._draft([stream for stream in streams if stream["tokens"]])
        if streams:
            duration = PASS_S + PREFILL_TOKEN_S * sum(stream["prefilled"] for stream in streams)
            time.sleep(max(0, started + duration - time.monotonic()))
            print(json.dumps({"started": started, "t": time.monotonic(), "streams": streams}), file=self._log)
        return ModelRunnerOutput([each["id"] for each in streams], [each["tokens"] for each in streams])

    def _token_at(self, position):
        return self._answer[position % len(self._answer)]

    def _advance(self, step, request, computed):
        """One stream's share of a pass: the drafted tokens that prove right, and one more."""
        draft = step.scheduled_spec_decode_tokens.get(request, [])
        context = computed + step.num_scheduled_tokens[request] - len(draft)
        prompt_length, tokens = self._prompt_lengths[request], []
        if context >= prompt_length:
            for guess in (*draft, None):
                tokens.append(self._token_at(context + len(tokens)))
                if guess != tokens[-1]:
                    break
        prefilled = max(0, min(context, prompt_length) - computed)
        return {"id": request, "context": context, "prefilled": prefilled, "tokens": tokens}

    def _draft(self, streams):
        """With speculation on, a draft for each stream that is right in all but its last token."""
        if not self.speculative_config:
            return None
        right = range(self.speculative_config.num_speculative_tokens - 1)
        starts = [stream["context"] + len(stream["tokens"]) for stream in streams]
        drafts = [[*(self._token_at(start + offset) for offset in right), 0] for start in starts]
        return DraftTokenIds([stream["id"] for stream in streams], drafts)
