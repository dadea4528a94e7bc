"""Faults that only a GPU would show, as far as the stand-ins can show them.

The functions without `test_` run in the stand-ins' process.
"""

import os
from unittest import mock

import numpy as np
import pytest

from gputop_llm.core.commands import Measure, Sampling
from gputop_llm.core.errors import BadInput
from gputop_llm.core.sweep import Cell
from gputop_llm.engines.engine import peak_memory
from gputop_llm.engines.local.probe import probe_steps
from gputop_llm.engines.local.trials import measure_cell
from gputop_llm.sensors.timing import Timing
from tests.engine_process import UNPAGED, generate, load, nothing
from tests.support import variant
from tests.tiny_models import SIZES, write_tiny, write_tiny_gemma3

PROMPT = list(range(10, 40))
MIB = 2**20
TWO_GPUS = {"STANDIN_GPUS": "a100,h100", "STANDIN_CUDA_GPUS": "2"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    write_tiny(folder)
    return folder


def info_of(folder, options):
    return load(folder, **options).info


def attention_calls(folder):
    """For each call of torch's attention: whether cuDNN was allowed, and whether K is the cache itself."""
    import torch

    torch.backends.cuda.enable_cudnn_sdp(True)
    engine, seen = load(folder), []
    attend = torch.nn.functional.scaled_dot_product_attention
    cache = {keys.untyped_storage().data_ptr() for keys in engine._cache.key_states}

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is attend:
                in_place = args[1].untyped_storage().data_ptr() in cache
                seen.append((torch.backends.cuda.cudnn_sdp_enabled(), in_place))
            return function(*args, **kwargs or {})

    with Spy():
        generate(engine, PROMPT, 3)
    return seen


def test_attention_builds_no_cudnn_plans_and_reads_the_cache_in_place(on_standins, tiny):
    seen = on_standins(attention_calls, tiny, **UNPAGED)
    assert len(seen) >= 4 * SIZES["num_hidden_layers"] and set(seen) == {(False, True)}


@pytest.mark.parametrize(
    ("variables", "kv", "traffic"),
    [
        (UNPAGED, "f16", 2),
        (UNPAGED, "q8", 34 / 32 + 4),
        (UNPAGED | {"EXLLAMA_NO_SDPA": "1"}, "f16", 2 + 3 * 4),
    ],
)
def test_the_copies_that_attention_still_makes_are_counted(on_standins, tiny, variables, kv, traffic):
    assert on_standins(info_of, tiny, {"kv": kv}, **variables).kv_traffic_bytes == traffic


def compute_roofs(folder):
    """The nominal roof, and for each product that measured one whether it could accumulate in FP16."""
    import torch

    sums = set()

    def timed(amount, work, seconds):
        if work.__name__ == "multiply":
            sums.add(torch.backends.cuda.matmul.allow_fp16_accumulation)
        return Timing(2e12 if torch.backends.cuda.matmul.allow_fp16_accumulation else 1e12, 1)

    with mock.patch("gputop_llm.engines.exllamav2.gpu_roofs.time_rate", timed):
        roofs = load(folder, measure="auto").info.placements[0].roofs
    return roofs.nominal.compute, roofs.measured.compute, sums


def test_an_fp16_model_has_the_roof_of_fp32_sums_and_its_own_cache_entry(on_standins, tiny, tmp_path):
    write_tiny(tmp_path / "f16", packer=None)
    host = {"STANDIN_GPUS": "rtx4090", "STANDIN_BUSY": "0", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    # The driver lists that process, so the GPU is known to be ours alone.
    (tmp_path / "pid").write_text(str(on_standins(os.getpid)))
    host["STANDIN_WORKER_FILE"] = str(tmp_path / "pid")
    found = [on_standins(compute_roofs, folder, **host) for folder in (tiny, tmp_path / "f16") * 2]
    packed, plain = (pytest.approx(330.3e12), 2e12), (pytest.approx(165.2e12), 1e12)
    assert found == [(*packed, {False, True}), (*plain, {False}), (*packed, set()), (*plain, set())]


def measure(folder, cell, options):
    """Gives the layers on each GPU, and the peaks of the cell."""
    engine = load(folder, **options)
    peak_memory(engine)
    assert len(list(measure_cell(engine, Measure(cell, 1), nothing))) == 3
    return engine.info.placements, peak_memory(engine)


def test_a_cell_past_a_sliding_window_is_refused(on_standins, tmp_path):
    write_tiny_gemma3(tmp_path, window=256)
    on_standins(measure, tmp_path, Cell(250, 6), {}, **UNPAGED)
    with pytest.raises(BadInput, match="needs 300 tokens of context, and the model loaded with 256"):
        on_standins(measure, tmp_path, Cell(294, 6), {}, **UNPAGED)


def test_more_streams_than_a_pass_has_rows_are_refused(on_standins, tiny):
    with pytest.raises(BadInput, match="at most 256 streams"):
        on_standins(measure, tiny, Cell(1, 1, batch=257), {"context": 256})


def test_a_model_that_states_no_length_is_not_held_to_the_librarys_guess(on_standins, tiny, tmp_path):
    write_tiny_gemma3(tmp_path / "gemma", window=256)
    with pytest.raises(BadInput, match="trained for 131,072 tokens"):
        on_standins(info_of, tmp_path / "gemma", {"context": 131073})
    unstated = variant(tiny, tmp_path / "llama", max_position_embeddings=...)
    assert on_standins(chosen_contexts, tmp_path / "gemma") == [4096, 8192]
    assert on_standins(chosen_contexts, unstated) == [2048, 8192]


def chosen_contexts(folder):
    from gputop_llm.core.commands import Load
    from gputop_llm.engines.exllamav2.loader import load_folder
    from gputop_llm.models.formats.folder import ModelFolder

    # Short passes, since only the context matters.
    with mock.patch("exllamav2.ExLlamaV2.load_autosplit", lambda model, *args, **kwargs: model.load()):
        loads = (Load(str(folder), context=context) for context in (None, 8192))
        return [load_folder(ModelFolder(folder), each, nothing, nothing).context for each in loads]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Its cache takes 2 KiB a token."""
    folder = tmp_path_factory.mktemp("deep")
    write_tiny(folder, num_hidden_layers=8)
    return folder


def answer_and_layers(folder):
    engine = load(folder, context=256)
    return generate(engine, PROMPT, 8), [place.layers for place in engine.info.placements]


def test_a_model_spills_onto_a_second_gpu_and_answers_the_same(on_standins, deep):
    whole, [layers] = on_standins(answer_and_layers, deep, **TWO_GPUS)
    # The library holds back 448 MiB of the first GPU while it loads.
    split, [first, second] = on_standins(answer_and_layers, deep, STANDIN_GPU_MIB="449.75,999", **TWO_GPUS)
    assert split == whole and first and second and first + second == layers


@pytest.mark.slow
@pytest.mark.parametrize("variables", [UNPAGED, {}], ids=["unpaged", "paged"])
def test_a_split_leaves_room_for_a_benchs_largest_cell(on_standins, deep, variables):
    host = TWO_GPUS | variables | {"STANDIN_GPU_MIB": "700,1400"}
    # Its cache takes 768 MiB, or 1,024 in pages.
    cell = Cell(699, 1, batch=512)
    with pytest.raises(RuntimeError, match="out of memory"):
        on_standins(open_batch, deep, cell, None, **host)
    assert on_standins(open_batch, deep, cell, cell, **host) == 2


@pytest.mark.slow
def test_room_that_no_split_has_is_given_up(on_standins, deep):
    small, huge = Cell(1, 1), Cell(1, 1, depth=8190, batch=64)
    assert on_standins(open_batch, deep, small, huge, STANDIN_GPU_MIB="600,600", **TWO_GPUS) == 2


def open_batch(folder, cell, room_for):
    """Gives the number of GPUs in use."""
    engine = load(folder, context=768, room_for=room_for)
    assert engine._cache.max_seq_len == 768
    engine.open_batch(cell.batch, cell.length)
    return len(engine.info.gpus)


def test_the_peak_is_of_the_work_since_it_was_last_read(on_standins, tiny):
    ([place], small), (_, large) = (
        on_standins(measure, tiny, Cell(2, 2, batch=batch), {}, **UNPAGED) for batch in (4, 68)
    )
    # The load's own peak includes the 448 MiB that the library holds back.
    assert (
        list(small) == [place.device] and place.device.startswith("GPU-") and small[place.device] < 20 * MIB
    )
    cache_bytes = 64 * 256 * 2 * 2 * 2 * 32 * 2
    assert large[place.device] - small[place.device] == pytest.approx(cache_bytes, rel=0.05)


def answers_at(folder, temperatures):
    engine = load(folder)
    return [generate(engine, PROMPT, 8, Sampling(temperature=each, seed=1)) for each in temperatures]


def test_a_tiny_temperature_picks_the_likeliest_token(on_standins, tiny):
    greedy, *cold, warm = on_standins(answers_at, tiny, [0, 0.001, 0.01, 0.02, 1])
    assert cold == [greedy] * 3 and warm != greedy


def passes_by_rows(folder):
    import threading
    from collections import Counter

    engine, passes = load(folder, context=8), Counter()
    engine._warm_up_steps, forward = 50, engine._forward

    def counting(tokens, **options):
        passes[len(tokens)] += 1
        return forward(tokens, **options)

    engine._forward = counting
    list(probe_steps(engine, threading.Event()))
    return passes


def test_the_probe_times_packed_kernels_only_after_their_tuning(on_standins, tiny):
    passes = on_standins(passes_by_rows, tiny)
    assert [rows for rows, count in passes.items() if count > 50] == [2, 4]


def test_sizes_that_a_kernel_would_get_wrong_are_refused(on_standins, tmp_path):
    write_tiny(tmp_path / "mlp", intermediate_size=288)
    write_tiny(tmp_path / "heads", head_dim=48)
    with pytest.raises(BadInput, match="multiple of 64, and this model's is 288"):
        on_standins(info_of, tmp_path / "mlp", {})
    with pytest.raises(BadInput, match="multiple of 32, and this model's is 48"):
        on_standins(info_of, tmp_path / "heads", {"kv": "q8"})


def misuse(folder, mistake):
    """Calls the fused attention as the library does, but for one mistake."""
    import exllamav2_ext as ext
    import torch

    model = load(folder, context=256)._model
    rows = 257 if mistake == "rows" else 2
    x = torch.ones(1, 2 * rows, 192, dtype=torch.float if mistake == "type" else torch.half)
    q, k, v = (torch.empty(1, rows, width, dtype=torch.half) for width in (192, 64, 64))
    tables = model.get_device_context(0)
    ext.q_attn_forward_1(
        model.modules[1].q_handle, x[:, ::2] if mistake == "stride" else x[:, :rows], 1, rows,
        255 if mistake == "position" else 254, torch.empty(1, device="meta"), q, k, v,
        tables.sin[0], tables.cos[0], [], None,
    )  # fmt: skip
    return bool(np.isfinite(q.numpy()).all())


def test_the_stand_ins_refuse_what_a_kernel_would_misread(on_standins, tiny):
    assert on_standins(misuse, tiny, None)
    mistakes = {"rows": "scratch for 256", "type": "float32", "stride": "strided", "position": "RoPE table"}
    for mistake, words in mistakes.items():
        with pytest.raises(AssertionError, match=words):
            on_standins(misuse, tiny, mistake)
