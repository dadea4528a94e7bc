"""The baseline: llama.cpp driven by the shortest possible loop, with none of our code.

Usage: bare_loop.py FILE THREADS TOKENS PROMPT. For each line of stdin it prints a decode rate, or, if the
line says "window", the seconds of the passes that scoring one window needs. For "batch STREAMS PROMPT_TOKENS"
it prints the prefill and decode rates of that many sequences at once.
"""

import ctypes
import sys
import time

import llama_cpp as lib


def batched(model: object, threads: int, streams: int, length: int, count: int) -> tuple[float, float]:
    options = lib.llama_context_default_params()
    options.n_ctx, options.n_seq_max = streams * (length + count), streams
    options.n_threads = options.n_threads_batch = threads
    context, sampler = lib.llama_init_from_model(model, options), lib.llama_sampler_init_greedy()
    batch = lib.llama_batch_init(streams * length, 0, 1)

    def forward(rows: list[list[int]], start: int) -> list[list[int]]:
        batch.n_tokens = size = streams * len(rows[0])
        for slot in range(size):
            stream, offset = divmod(slot, len(rows[0]))
            batch.token[slot], batch.pos[slot] = rows[stream][offset], start + offset
            batch.n_seq_id[slot], batch.seq_id[slot][0] = 1, stream
            batch.logits[slot] = offset == len(rows[0]) - 1
        assert lib.llama_decode(context, batch) == 0
        return [
            [lib.llama_sampler_sample(sampler, context, (n + 1) * len(rows[0]) - 1)] for n in range(streams)
        ]

    prompts = [[1000 + stream * length + offset for offset in range(length)] for stream in range(streams)]
    forward(forward([prompt[:4] for prompt in prompts], 0), 4)
    lib.llama_memory_clear(lib.llama_get_memory(context), False)
    started = time.perf_counter()
    rows = forward(prompts, 0)
    first = time.perf_counter()
    for step in range(count - 1):
        rows = forward(rows, length + step)
    last = time.perf_counter()
    lib.llama_batch_free(batch)
    lib.llama_free(context)
    return streams * length / (first - started), streams * (count - 1) / (last - first)


def main(path: str, threads: int, count: int, prompt: bytes) -> None:
    lib.llama_backend_init()
    model = lib.llama_model_load_from_file(path.encode(), lib.llama_model_default_params())
    options = lib.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = 4096, threads, threads
    context, sampler = lib.llama_init_from_model(model, options), lib.llama_sampler_init_greedy()
    tokens = (lib.llama_token * len(prompt))()
    length = lib.llama_tokenize(
        lib.llama_model_get_vocab(model), prompt, len(prompt), tokens, len(tokens), True, True
    )
    one = (lib.llama_token * 1)()
    for line in sys.stdin:
        lib.llama_memory_clear(lib.llama_get_memory(context), False)
        if line.startswith("batch"):
            streams, size = map(int, line.split()[1:])
            print(*batched(model, threads, streams, size, count), flush=True)
            continue
        if line.startswith("window"):
            window = (lib.llama_token * 511)(*range(1000, 1511))
            batch = lib.llama_batch_get_one(window, 511)
            batch.logits = (ctypes.c_int8 * 511)(*[0] * 256, *[1] * 255)
            started = time.perf_counter()
            lib.llama_decode(context, batch)
            lib.llama_get_logits(context)
            print(time.perf_counter() - started, flush=True)
            continue
        lib.llama_decode(context, lib.llama_batch_get_one(tokens, length))
        one[0] = lib.llama_sampler_sample(sampler, context, -1)
        started = time.perf_counter()
        for _ in range(count - 1):
            lib.llama_decode(context, lib.llama_batch_get_one(one, 1))
            one[0] = lib.llama_sampler_sample(sampler, context, -1)
        print((count - 1) / (time.perf_counter() - started), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4].encode())
