"""A GPU's roofs, measured with torch."""

from typing import Any

import torch

from gputop_llm.core.model import Rates
from gputop_llm.sensors.timing import TimedRates, Timing, time_rate

# Several times the largest L2 cache, and big enough for a product to fill any card.
STREAM_BYTES = 2**30
SIDE = 8192
# Launches per timing, so that the wait for the device is a small part of it.
_LAUNCHES = 8


def _bandwidth(device: Any) -> Timing:
    """The better of a copy and a matrix-vector product: which one gets nearer the roof varies by card."""
    source, target = torch.ones((2, STREAM_BYTES // 4 // SIDE, SIDE), dtype=torch.half, device=device)
    vector = torch.zeros(SIDE, dtype=torch.half, device=device)

    def copy() -> None:
        for _ in range(_LAUNCHES):
            target.copy_(source)
        torch.cuda.synchronize(device)

    def read() -> None:
        for _ in range(_LAUNCHES):
            torch.mv(source, vector)
            torch.mv(target, vector)
        torch.cuda.synchronize(device)

    return max(time_rate(_LAUNCHES * 2 * source.nbytes, work, 0.4) for work in (copy, read))


def _compute(device: Any, fp32_sums: bool) -> Timing:
    # Random values: a product of constants draws less power, and so runs at a higher clock than real work.
    left, right, product = torch.randn((3, SIDE, SIDE), dtype=torch.half, device=device)

    def multiply() -> None:
        torch.matmul(left, right, out=product)
        torch.cuda.synchronize(device)

    # Packed matrices accumulate in FP16, which GeForce cards do at twice the rate of torch's FP32.
    matmul, switch = torch.backends.cuda.matmul, "allow_fp16_accumulation"
    rate = time_rate(2 * SIDE**3, multiply, 0.4)
    if fp32_sums or getattr(matmul, switch, True):
        return rate
    setattr(matmul, switch, True)
    try:
        return max(rate, time_rate(2 * SIDE**3, multiply, 0.4))
    finally:
        setattr(matmul, switch, False)


def measure_ordinal(ordinal: int, fp32_sums: bool = False) -> Rates:
    device = torch.device("cuda", ordinal)
    try:
        with torch.inference_mode():
            return TimedRates.of(_bandwidth(device), _compute(device, fp32_sums))
    finally:
        torch.cuda.empty_cache()
