"""Where llama-server put the layers, from its log."""

import pytest

from gputop_llm.core.readings import Gpu
from gputop_llm.engines.llama_server.placement import read_placements

SOFTWARE_GPUS = [f"Vulkan{n} (llvmpipe (LLVM 23.1.1, 256 bits)) (unknown id)" for n in (0, 1)]
BUFFER = "load_tensors:   CPU_Mapped model buffer size =   104.08 MiB\n"


def log(devices, offloaded=31, head=True, free=(8000, 8000)):
    lines = [
        f"llama: using device {device} - {mib} MiB free" for device, mib in zip(devices, free, strict=False)
    ]
    lines += ["load_tensors: offloading output layer to GPU"] * head
    return "\n".join([*lines, f"load_tensors: offloaded {offloaded}/31 layers to GPU", BUFFER])


def layout(text, split=None, gpus=()):
    placements = read_placements(text, 30, split, gpus, "CPU")
    assert [layer for place in placements for layer in place.layers] == list(range(30))
    return [(place.device, len(place.layers), place.head) for place in placements]


# What build 9222 logged for each layer under --verbose, with two software Vulkan devices.
@pytest.mark.parametrize(
    ("offloaded", "split", "expected"),
    [
        (31, None, [("Vulkan0", 16, False), ("Vulkan1", 14, True)]),
        (10, None, [("cpu", 21, False), ("Vulkan0", 5, False), ("Vulkan1", 4, True)]),
        (31, (3, 1), [("Vulkan0", 24, False), ("Vulkan1", 6, True)]),
        (21, (1, 2), [("cpu", 10, False), ("Vulkan0", 7, False), ("Vulkan1", 13, True)]),
        (30, (5,), [("cpu", 1, False), ("Vulkan0", 29, True)]),
    ],
)
def test_layers_are_dealt_as_llama_cpp_deals_them(offloaded, split, expected):
    assert layout(log(SOFTWARE_GPUS, offloaded), split) == expected


def test_free_memory_sets_the_split_and_an_older_build_keeps_the_head():
    assert layout(log(SOFTWARE_GPUS, free=(6000, 2000))) == [("Vulkan0", 24, False), ("Vulkan1", 6, True)]
    assert layout(log(["CUDA0 (NVIDIA A100)"], 10, head=False)) == [("cpu", 20, True), ("CUDA0", 10, False)]


def test_a_build_that_claims_to_offload_but_has_no_device_is_on_the_cpu():
    assert layout(log([])) == layout(BUFFER) == [("cpu", 30, True)]


@pytest.mark.parametrize(
    "text",
    ["", log(["RPC0 (10.0.0.2:50052) (unknown id)"]), "load_tensors:    CUDA0 model buffer size = 9.00 MiB"],
)
def test_a_log_that_is_not_understood_names_no_device(text):
    assert layout(text) == [("elsewhere", 30, True)]


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("ROCm0 (AMD Radeon RX 7900 XTX) (0000:0A:00.0)", "0000:0a:00.0"),
        ("MTL0 (Apple M4) (unknown id)", "APPLE-0"),
        ("MTL0 (Apple M4) (m4)", "APPLE-0"),
        ("Metal (Apple M2 Pro)", "APPLE-0"),
        ("SYCL0 (Intel(R) Arc(TM) B580 Graphics) (unknown id)", "arc"),
        ("Vulkan0 (AMD Radeon RX 7900 XTX (RADV NAVI31))", "Vulkan0"),  # It could be either card.
    ],
)
def test_a_device_is_matched_with_its_card(device, expected):
    cards = [
        ("APPLE-0", "Apple M4 10-core", "Apple"),
        ("display", "Intel UHD Graphics 770", "Intel"),
        ("arc", "Intel Arc B580", "Intel"),
        ("first", "AMD Radeon RX 7900 XTX", "AMD"),
        ("second", "AMD Radeon RX 7900 XTX", "AMD"),
    ]
    gpus = [Gpu(index, uuid, name, vendor=vendor) for index, (uuid, name, vendor) in enumerate(cards)]
    assert layout(log([device]), gpus=gpus) == [(expected, 30, True)]
