"""Rounding one matrix to EXL2's levels, and packing it as ExLlamaV2's kernels read it.

A weight is `(level - 2^(bits - 1)) * (code + 1)^2 * unit`. Each output has one 4-bit scale code for every
group of 32 inputs, and each group has one `unit` that all outputs share.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil

Array = np.ndarray[Any, Any]
ReadRows = Callable[[int, int], Array]
"""Gives the outputs from the first number up to the second, as FP32 of shape (outputs, inputs)."""
Layout = dict[str, tuple[str, tuple[int, ...]]]
"""The safetensors type and the shape of each tensor, by name."""

GROUP = 32
_CODES = 16
# How many scale codes are tried, from the smallest that clips nothing down. Fewer levels gain from clipping.
_SEARCH_DEPTH = {2: 7, 3: 4, 4: 3, 5: 3, 6: 2, 8: 1}
# A block of this many weights stays in a core's cache through the whole search.
_BLOCK_WEIGHTS = 2**17
_MOST_THREADS = 8
_FP16_LEAST, _FP16_MOST = 2**-24, 65504


def padded(outputs: int) -> int:
    return outputs + -outputs % GROUP


def packed_layout(outputs: int, inputs: int, bits: int) -> Layout:
    groups, columns = inputs // GROUP, padded(outputs)
    return {
        "q_weight": ("I32", (groups * bits, columns)),
        "q_scale": ("I32", (groups, columns // 8)),
        "q_scale_max": ("F16", (groups,)),
        "q_groups": ("I16", (2 * groups,)),
        "q_invperm": ("I32", (inputs,)),
    }


def pack_bits(values: Array, bits: int) -> Array:
    """From (groups, 32, n) to (groups, bits, n) words: one unbroken stream of bits, the low ones first."""
    values = values.astype(np.uint32)
    words = np.zeros((len(values), bits, values.shape[2]), np.uint32)
    for position in range(GROUP):
        word, shift = divmod(position * bits, 32)
        words[:, word] |= values[:, position] << np.uint32(shift)
        if shift + bits > 32:
            words[:, word + 1] |= values[:, position] >> np.uint32(32 - shift)
    return words


def _unclipped_scales(block: Array, bits: int) -> Array:
    """The smallest scale that reaches every weight of a group. There is one more level below zero."""
    middle = 2 ** (bits - 1)
    scales: Array = np.maximum(block.max(1) / (middle - 1), block.min(1) / -middle)
    return scales


def _units(largest_scales: Array) -> Array:
    """The library divides the stored maximum by 256 in FP16, so the unit is what survives that."""
    if not (largest_scales < _FP16_MOST).all():
        raise ValueError("its weights are not finite in FP16")
    # Small units fall among FP16's evenly spaced values, where rounding down would clip the largest weights.
    whole_steps = np.maximum(np.ceil(largest_scales / _CODES**2 / _FP16_LEAST), 1)
    units: Array = (whole_steps * _FP16_LEAST).astype(np.float16)
    return units


def _scales(roots: Array, units: Array) -> Array:
    """`roots` are the codes plus one. The kernels multiply in FP16."""
    scales: Array = (roots * roots * units[:, None]).astype(np.float16).astype(np.float32)
    return scales[:, None, :]


def _levels(block: Array, scales: Array, bits: int) -> Array:
    """Centred on zero."""
    levels: Array = block / scales
    np.rint(levels, out=levels)
    np.clip(levels, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, out=levels)
    return levels


def _best_roots(block: Array, units: Array, bits: int, depth: int) -> Array:
    """For each group of each output, the scale with the least squared error."""
    widest: Array = np.ceil(np.sqrt(_unclipped_scales(block, bits) / units[:, None])).clip(1, _CODES)
    if depth == 1:
        return widest
    candidates = np.stack([np.maximum(widest - step, 1) for step in range(depth)])
    errors = []
    for roots in candidates:
        scales = _scales(roots, units)
        misses = _levels(block, scales, bits)
        misses *= scales
        misses -= block
        errors.append(np.einsum("gio,gio->go", misses, misses))
    best: Array = np.take_along_axis(candidates, np.argmin(errors, 0)[None], 0)[0]
    return best


def pack_rows(read: ReadRows, outputs: int, inputs: int, bits: int, search: bool = True) -> dict[str, Array]:
    """The tensors of `packed_layout`. Only they are held whole: the matrix is read twice, in blocks."""
    groups, columns = inputs // GROUP, padded(outputs)
    step = max(1, _BLOCK_WEIGHTS // inputs // GROUP) * GROUP
    starts = range(0, columns, step)
    words = np.empty((groups, bits, columns), np.uint32)
    codes = np.empty((groups, columns), np.uint8)

    def block_at(start: int) -> Array:
        """As (groups, 32, outputs), with zeros for the padding."""
        rows = read(start, min(start + step, outputs))
        block = np.zeros((inputs, padded(len(rows))), np.float32)
        block[:, : len(rows)] = rows.T
        return block.reshape(groups, GROUP, -1)

    def largest_scales(start: int) -> Array:
        largest: Array = _unclipped_scales(block_at(start), bits).max(1)
        return largest

    def pack_block(start: int) -> None:
        block = block_at(start)
        roots = _best_roots(block, units, bits, _SEARCH_DEPTH[bits] if search else 1)
        levels = _levels(block, _scales(roots, units), bits) + 2 ** (bits - 1)
        words[:, :, start : start + step] = pack_bits(levels, bits)
        codes[:, start : start + step] = roots - 1

    pool = ThreadPoolExecutor(min(_MOST_THREADS, psutil.cpu_count() or 1))
    try:
        units = _units(np.max(list(pool.map(largest_scales, starts)), 0)).astype(np.float32)
        list(pool.map(pack_block, starts))
    finally:
        pool.shutdown(cancel_futures=True)
    first_words = np.arange(groups) * bits
    return {
        "q_weight": words.reshape(-1, columns).view(np.int32),
        "q_scale": (codes[:, ::2] | codes[:, 1::2] << 4).view("<i4"),
        "q_scale_max": (units * _CODES**2).astype(np.float16),
        "q_groups": np.stack([np.full(groups, bits), first_words], 1).ravel().astype(np.int16),
        "q_invperm": np.arange(inputs, dtype=np.int32),
    }


def pack_matrix(weight: Array, bits: int, search: bool = True) -> dict[str, Array]:
    """`weight` is (outputs, inputs), as a model stores it. Without `search`, no weight is clipped."""
    outputs, inputs = weight.shape
    return pack_rows(lambda start, end: weight[start:end].astype(np.float32), outputs, inputs, bits, search)
