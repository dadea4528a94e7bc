"""Made-up machines for the monitor. No figure here is a measurement."""

import math

from msgspec.structs import replace

from gputop_llm.core.readings import GpuProcess, InferenceServer
from tests.scenes import GIB, Scene, gpu

VLLM = InferenceServer("vllm", 41822, "localhost:8000", "Qwen/Qwen3-8B")
NO_SM = "this card needs CUPTI"


def process(pid, user, gib, command, cpu=100.0, age=720, **more):
    return GpuProcess(pid, command.split()[0], user, int(gib * GIB), False, command, cpu, age, **more)


def processes_on(index):
    if index == 0:
        return (
            process(41822, "svc", 18.6, "vllm serve Qwen/Qwen3-8B", 101.0, 266_400, gpu_pct=96, server=VLLM),
        )
    if index % 4 == 2:
        return ()
    return (
        process(
            50100 + index, "ml", 9.5, f"python train.py --config base.yaml --rank {index}", 64.0, gpu_pct=40
        ),
        process(60100 + index, "guest", 0.4, "python -m ipykernel_launcher", 0.0, 9000, gpu_pct=0),
    )


def card(index, step, counters):
    processes = processes_on(index)
    wave = 0.5 + 0.5 * math.sin(step / (9 + 3 * index) + index)
    busy = 0 if not processes else round(97 * (step % 70 > 14) if index == 0 else 20 + 70 * wave)
    used = sum(each.memory_bytes for each in processes)
    readings = {"memory_busy_pct": round(busy * (0.9 if index == 0 else 0.4)), "sm_missing": NO_SM}
    if counters:
        readings |= {"name": "NVIDIA H100 80GB HBM3", "sm_pct": 0.7 * busy, "sm_missing": None}
        readings |= {
            "tensor_pct": busy * (0.03 if index == 0 else 0.7),
            "dram_pct": busy * (0.7 if index == 0 else 0.2),
        }
    return gpu(
        index, busy_pct=busy, memory_used_bytes=used, power_w=21 + 3.2 * busy, temperature_c=34 + busy // 3,
        memory_clock_mhz=10501, memory_clock_max_mhz=10501, processes=processes,
        throttle=("power cap",) if index == 3 else (), **readings,
    )  # fmt: skip


def machine(count, counters=False, samples=200):
    """A server on GPU 0, every fourth GPU idle, and training on the others."""
    scene = Scene(None, [card(index, 0, counters) for index in range(count)])
    scene.host = replace(scene.host, hostname="node7", driver_version="580.65", cuda_version="13.0")
    for step in range(1, samples):
        scene.gpus = tuple(card(index, step, counters) for index in range(count))
        scene.wait(0.5)
    return scene
