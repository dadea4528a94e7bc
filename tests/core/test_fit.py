"""Predictions. The measured figures are a few rows of the sources that docs/fit.md cites."""

import json

import pytest
from gguf.constants import GGML_QUANT_SIZES, LlamaFileType
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import gputop_llm
from benchmarks.contenders import model_file
from benchmarks.terminal import Terminal
from gputop_llm.core.errors import BadInput
from gputop_llm.core.fit.calibration import Calibration, Measurement
from gputop_llm.core.fit.cards import find_by_name
from gputop_llm.core.fit.footprint import Job
from gputop_llm.core.fit.offload import Host
from gputop_llm.core.fit.prediction import Predictor, constants_for
from gputop_llm.engines.llamacpp.files import gguf_file
from gputop_llm.models.built_in import DESIGNS
from gputop_llm.models.formats.ggml_types import FILE_TYPES, QUANTS, TENSOR_TYPES
from gputop_llm.models.locate import Located
from gputop_llm.models.outline import local_outline, read_outline
from gputop_llm.sensors.catalogue import cards
from gputop_llm.store.device_files import with_devices
from tests.models.test_hub import files_of, hub  # noqa: F401
from tests.scenes import Scene, model
from tests.support import PROGRAM, SMOL, cli, cli_json
from tests.tui.test_dashboard import dashboard, screen_text


@pytest.fixture(autouse=True)
def no_measurements(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def card(name):
    return find_by_name(name, cards())


def predicted(name, gpu, count=1, measured=(), **job):
    outline = read_outline(name)
    return Predictor(outline.shape, outline.format, Job(**job)).predict(card(gpu), count, measured)


@pytest.mark.parametrize(
    ("name", "gpu", "context", "engine", "decode"),
    [
        ("llama-2-7b:Q4_0", "RTX 3090", 128, "llamacpp", 161.89),
        ("llama-2-7b:Q4_0", "RTX 4060 Ti", 128, "llamacpp", 64.03),
        ("llama-2-7b:4.0bpw", "RTX 4090", 128, "exllamav2", 211),
        ("llama-3-8b:Q4_K_M", "RTX 3070", 1024, "llamacpp-2024", 70.94),
    ],
)
def test_the_range_holds_published_results(name, gpu, context, engine, decode):
    rate = predicted(name, gpu, context=context, engine=engine).decode
    assert rate.low < decode < rate.high < 1.8 * rate.low and rate.bound == "memory"


@pytest.mark.parametrize("engine", ["llamacpp", "llamacpp-2024"])
def test_the_two_cells_that_bound_the_reserve(engine):
    assert [predicted("llama-3-8b", "RTX 4080", context=n, engine=engine).fits for n in (4096, 8192)] == [
        True,
        False,
    ]
    assert predicted("llama-3-70b", "RTX 3090", 6, context=8192, engine=engine).fits


@pytest.mark.slow
@given(
    st.sampled_from(list(DESIGNS)),
    st.sampled_from(cards()),
    st.integers(1, 8),
    st.integers(1, 40_000),
    st.integers(1, 64),
    st.booleans(),
)
def test_what_a_prediction_says_fits_does(name, device, count, context, batch, tensor):
    job = {"context": context, "batch": batch, "tensor_parallel": tensor}
    row = predicted(f"{name}:Q4_K_M", device.name, count, **job)
    assert (row.decode is not None) == row.fits
    if row.fits:
        assert 0 < row.decode.low < row.decode.tok_s <= row.decode.high
        assert row.decode.tok_s < batch * count * device.bandwidth / row.step_bytes
    if row.fewest_cards:
        fits = [
            predicted(f"{name}:Q4_K_M", device.name, n, **job).fits
            for n in (row.fewest_cards - 1, row.fewest_cards)
        ]
        assert fits == [False, True]
    if longest := row.longest_context:
        fits = [
            predicted(f"{name}:Q4_K_M", device.name, count, **job | {"context": n}).fits
            for n in (longest, longest + 1)
        ]
        assert fits[0] and (not fits[1] or longest == DESIGNS[name].context)


def test_only_fp16_on_exllamav2_prefills_at_the_rate_of_fp32_sums():
    geforce = card("RTX 4090")
    unhalved = replace(geforce, fp16_fp32_accumulate=geforce.fp16)
    for quant, engine in (("F16", "exllamav2"), ("Q8_0", "exllamav2"), ("F16", "llamacpp")):
        predictor = Predictor(read_outline(f"llama-3-8b:{quant}").shape, quant, Job(engine=engine))
        slow, fast = (predictor.predict(each).prefill.tok_s for each in (geforce, unhalved))
        assert (slow < fast) == ((quant, engine) == ("F16", "exllamav2"))


def test_a_layer_split_adds_memory_and_tensor_parallelism_speed():
    one, layers, tensors = (
        predicted("llama-3-8b", "A6000", n, tensor_parallel=tp)
        for n, tp in ((1, False), (2, False), (2, True))
    )
    assert layers.decode.tok_s == one.decode.tok_s and "adds memory, not decode speed" in layers.notes[0]
    assert 1.2 < tensors.decode.tok_s / one.decode.tok_s < 2 and "assumed" in tensors.notes[0]
    assert tensors.decode.high / tensors.decode.low > 1.5 * one.decode.high / one.decode.low


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("llama-2-7b", 6.74),
        ("llama-3-70b", 70.55),
        ("qwen3-30b-a3b", 30.53),
        ("qwen3-32b", 32.76),
        ("mixtral-8x7b", 46.70),
        ("gpt-oss-120b", 116.8),
        ("gemma-3-27b", 27.0),
    ],
)
def test_built_in_shapes_have_their_published_sizes(name, billions):
    assert read_outline(name).shape.parameters == pytest.approx(billions * 1e9, rel=0.002)


def test_ggml_tables_match_the_gguf_package():
    assert all(GGML_QUANT_SIZES[number] == kind[1:] for number, kind in TENSOR_TYPES.items())
    assert all(LlamaFileType(number).name.split("_", 1)[1] == name for number, name in FILE_TYPES.items())


@pytest.mark.slow
def test_sizes_in_every_format_equal_the_real_quantizers(smol, tmp_path):
    from benchmarks.random_model import TOY, write_model
    from gputop_llm.models.formats.folder import ModelFolder

    # Rows that the K-quants' blocks divide, and enough layers for each mix.
    folder = write_model(
        tmp_path / "wide", TOY._replace(layers=16, width=256, mlp=256, heads=4, kv_heads=1), smol, "f16", 16
    )
    pairs = [
        (folder, gguf_file(Located("wide", folder, ModelFolder(folder), quant), lambda *a, **k: None), quant)
        for quant in QUANTS
        if quant != "F16"
    ]
    for source, file, quant in [
        *pairs,
        *((smol, model_file(SMOL, quant), quant) for quant in ("Q4_K_M", "Q2_K")),
    ]:
        assert local_outline(source, quant).shape.multiplied == local_outline(file).shape.multiplied, quant


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("rtx4090", "RTX 4090"), (" NVIDIA GeForce RTX  4090", "RTX 4090"), ("3090", "RTX 3090"),
        ("l4", "L4"),
        ("a100-pcie-80gb", "A100 PCIe 80GB"), ("H100 SXM 80GB", "H100 SXM"), ("RTX 3080", "RTX 3080 10GB"),
        ("4070tisuper", "RTX 4070 Ti SUPER"), ("m2 ultra", "M2 Ultra 76-core"),
        ("DGX Spark", "GB10"),
    ],
)  # fmt: skip
def test_names_in_any_case_and_spacing(typed, name):
    assert card(typed).name == name


def test_every_card_is_found_by_its_own_name():
    assert all(card(each.name.upper().replace(" ", "")) == each for each in cards())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--gpu", "A100"], "A100 PCIe 40GB, A100 PCIe 80GB, A100 SXM 40GB, A100 SXM 80GB"),
        (["--gpu", "M1"], "The nearest: M1 Max"),
        (["--gpu", "0x 4090"], "from 1 to 64"),
        (["--quant", "Q9"], "no known format"),
        (["--quant", "4.0bpw", "--engine", "llamacpp"], "does not run"),
        (["--context", "0"], "from 1 to"),
    ],
)
def test_bad_input_is_named(arguments, words):
    assert words in cli_json("fit", "llama-3-8b", *arguments, status=2)["error"]


def test_rows_costs_and_the_comparison():
    flags = [
        "--gpu",
        "2x 3090",
        "--gpu",
        "RTX 4000 Ada",
        "--quant",
        "q4_k_m",
        "--quant",
        "F16",
        "--context",
        "8k",
    ]
    money = ["--price", "3090=700", "--hourly", "4000 ada=0.36", "--electricity", 0.3, "--years", 2]
    result = cli_json("fit", "Llama 3 70B", *flags, *money)
    assert [(row["gpu"], row["count"], row["quant"], row["fits"]) for row in result["rows"]] == [
        ("RTX 3090", 2, "Q4_K_M", True), ("RTX 3090", 2, "F16", False),
        ("RTX 4000 Ada", 1, "Q4_K_M", False), ("RTX 4000 Ada", 1, "F16", False),
    ]  # fmt: skip
    row, _, small, _ = result["rows"]
    assert (row["weights_bytes"], row["kv_bytes"]) == (41_921_527_808, 8192 * 327_680)
    assert (row["price_usd"], row["price_year"], small["fewest_cards"], small["decode_tok_s"]) == (
        1400,
        None,
        3,
        None,
    )
    hourly = 1400 / (2 * 8766) + 0.7 * 0.3
    assert row["usd_per_million_tokens"] == pytest.approx(hourly / 3600 / row["decode_tok_s"] * 1e6)
    assert "Memory decides" in result["comparison"][0]["what_matters"][0]
    text = cli("fit", "llama-3-70b", *flags, *money).stdout
    assert all(words in text for words in ("PREDICTED", "NVLink", "not decode speed", "needs 3 cards"))
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('name,vram_gb,bandwidth_gb_s,price_usd\nMy Card,24,1008.5,\nrtx 4090,,,"$1,800"\n', "utf-8-sig"),
        (
            "Our cards\r\n\r\nName;VRAM GB;bandwidth_gb_s;Price (USD)\r\nMy "
            "Card;24;1008,5;\r\n;;;\r\n4090;;;1800\r\n",
            "utf-16",
        ),
    ],
)
def test_a_users_devices_and_prices(text, encoding, tmp_path):
    (tmp_path / "d.csv").write_bytes(text.encode(encoding))
    known = with_devices(cards(), str(tmp_path / "d.csv"))
    assert (known[-1].name, known[-1].bandwidth, known[-1].fp16) == ("My Card", 1008.5e9, None)
    assert find_by_name("4090", known) == replace(card("4090"), price_usd=1800, price_year=None)
    (row,) = cli_json("fit", "llama-3-8b", "--devices", tmp_path / "d.csv", "--gpu", "my card")["rows"]
    assert row["decode_tok_s"] > 100 and row["prefill_tok_s"] is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("name,vram\nX,1", "column, 'vram'"),
        ("name,vram_gb\nX,24", "line 2: a new device needs"),
        ("name;vram_gb;bandwidth_gb_s\nX;24;1.008", "bandwidth_gb_s is '1.008'"),
        ("name,vram_gb,bandwidth_gb_s\nX,24,1,008", "more fields"),
        ("name,price_usd,format_version\n4090,1,2", "format version 2"),
        ("4090,1800", "no line of headings"),
    ],
)
def test_a_device_file_that_could_be_misread_is_refused(text, words, tmp_path):
    (tmp_path / "d.csv").write_text(text)
    with pytest.raises(BadInput, match=words):
        with_devices(cards(), str(tmp_path / "d.csv"))


def test_a_hub_model_costs_only_its_headers(hub, toy, smol, tmp_path):  # noqa: F811
    gguf = model_file(SMOL, "Q4_K_M")
    hub.repos |= {
        "plain": {"main": files_of(toy())},
        "ggufs": {"main": {f"m-{q}.gguf": gguf.read_bytes() for q in ("Q4_K_M", "Q2_K")}},
    }
    for name, flags, path in (("plain", [], toy()), ("ggufs", ["--quant", "Q4_K_M"], gguf)):
        (row,) = cli_json("fit", f"acme/{name}", "--gpu", "4090", *flags)["rows"]
        assert row["weights_bytes"] == local_outline(path).shape.multiplied.bytes
    assert sum(file.stat().st_size for file in (tmp_path / "hf").rglob("*") if file.is_file()) < 100_000


def test_two_measurements_recover_both_constants():
    truth, device, runs = Calibration(1.3, 2.5, 0.5), card("4090"), []
    predictors = [
        Predictor(read_outline(f"llama-3-8b:{q}").shape, q, Job(512)) for q in ("Q4_0", "F16", "Q8_0")
    ]
    times = [each.seconds(device, 1, constants_for(device, "llamacpp"), truth) for each in predictors]
    for each, bits, (step_s, prefill_s) in zip(predictors, (4.7, 16), times, strict=False):
        runs.append(
            Measurement(
                "4090",
                "llamacpp",
                None,
                "m",
                32,
                bits,
                each.step,
                1 / step_s,
                each.prompt,
                512,
                512 / prefill_s,
            )
        )
    unseen = predictors[2].predict(device, 1, runs)
    assert (unseen.decode.tok_s, unseen.prefill.tok_s) == pytest.approx((1 / times[2][0], 512 / times[2][1]))


@pytest.mark.slow
def test_a_bench_calibrates_this_machines_predictions(smol, tmp_path, monkeypatch):
    def own(**options):
        return gputop_llm.fit(smol, gpu=["local"], context=96, **options).to_dict()

    def bench(**options):
        sweep = {"prompt_tokens": [40], "gen_tokens": [16], "repeat": 1, "measure_roofs": "never"}
        return gputop_llm.bench(smol, **sweep, **options).to_dict()

    # A cell that other work disturbed is not kept, and a test cannot count on a quiet machine.
    monkeypatch.setattr("gputop_llm.core.folds.bench_row.other_work", lambda *_, **__: None)
    assert own()["rows"][0]["decode_tok_s"] is None
    saved = bench()
    (tmp_path / "b.json").write_text(json.dumps(saved))
    assert len(saved["calibration"]) == 1
    assert own()["rows"][0]["decode_tok_s"] == pytest.approx(saved["rows"][0]["decode"]["tok_s"], rel=0.02)
    assert own(calibrate=[str(tmp_path / "b.json")]) == own() != own(no_calibration=True)

    store = tmp_path / "state/gputop-llm/measurements.json"
    store.write_text(json.dumps({"version": 99}))
    bench()
    assert "format version 99" in own()["notes"][0] and json.loads(store.read_text()) == {"version": 99}


def test_this_machines_gpu_has_the_memory_that_its_driver_reports(monkeypatch):
    monkeypatch.setenv("STANDIN_GPUS", "h100,h100")
    rows = cli_json("fit", "llama-3-8b", "--gpu", "local")["rows"]
    assert [(row["gpu"], row["count"]) for row in rows] == [("H100 SXM", 2), ("H100 SXM", 1), ("CPU", 1)]
    assert all(row["local"] for row in rows) and rows[0]["available_bytes"] == 2 * 81559 << 20


def test_the_dashboard_warns_before_loading_and_offers_a_context(smol, tmp_path):
    from tests.support import variant

    endless = variant(smol, tmp_path / "endless", max_position_embeddings=2**24)
    with Terminal([*PROGRAM, str(endless), "--context", str(2**24), "--measure-roofs", "never"]) as terminal:
        terminal.wait_for("will probably not fit")
        terminal.wait_for("Load it with a context of")
        terminal.type(b"\x1b[B\r")
        terminal.wait_for(lambda text: "Too large" not in text and "No model" in text)


async def test_the_offer_loads_with_the_shorter_context():
    from gputop_llm.core import events as ev

    scene = Scene()
    scene.emit(ev.Failed, "It will not fit.", True, True, no_room=True, fitting_context=2048)
    async with dashboard(scene).run_test() as pilot:
        assert "context of 2,048" in await screen_text(pilot)
        await pilot.press("enter")
        assert "Too large" not in await screen_text(pilot)
    assert scene.calls == [("load_unchecked", 2048)]


async def shows(pilot, words):
    for _ in range(50):
        if words in await screen_text(pilot):
            return True
        await pilot.pause(0.1)
    return False


@pytest.mark.slow
async def test_the_screen_starts_from_the_loaded_model_and_follows_the_form(monkeypatch):
    monkeypatch.setattr("gputop_llm.engines.local.host_memory.this_host", lambda *_: Host(2**36, 50e9))
    async with dashboard(Scene(model())).run_test() as pilot:
        await pilot.press("f4")
        assert await shows(pilot, "llama-3-8b Q4_K_M, context 8,192")
        await pilot.press(*"F16", "tab", *"A100")
        assert await shows(pilot, "could be any of")
        await pilot.press("ctrl+u", *"3070,3090")
        assert await shows(pilot, "RTX 3090")  # "3070" alone, half typed, gives the same placement.
        assert await shows(pilot, "-ngl")
        await pilot.press("enter", "down", "enter")
        assert await shows(pilot, "Memory decides")
        await pilot.press("escape")
        for size in ((9, 4), (40, 12), (300, 80)):
            await pilot.resize_terminal(*size)
            await screen_text(pilot)
