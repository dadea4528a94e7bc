"""Packed matrices, read as the extension's q_matrix.cu and pack_tensor.cu lay them out."""

import itertools
import os

import numpy as np
import torch
from standin_checks import check, kernel, optional

# The kernels take 32 rows at a time, which fill as many words as they have bits.
BLOCK = 32
WIDTHS = (2, 3, 4, 5, 6, 8)
JITTER = float(os.environ.get("STANDIN_JITTER", 0))


def unpack_rows(words, bits):
    """Each column is one stream of bits, low bits first; a value may straddle two words."""
    assert len(words) % bits == 0, f"{len(words)} words are not whole blocks of {bits}-bit rows"
    blocks = words.numpy().view(np.uint32).reshape(-1, bits, words.shape[1])
    values = np.empty((len(blocks), BLOCK, words.shape[1]), np.uint8)
    for row in range(BLOCK):
        word, shift = divmod(row * bits, 32)
        value = blocks[:, word] >> shift
        if shift + bits > 32:
            value |= blocks[:, word + 1] << (32 - shift)
        values[:, row] = value & (2**bits - 1)
    return torch.from_numpy(values).flatten(0, 1)


def unpack_nibbles(words):
    """Scales and zeros are packed along a row, eight to a word."""
    return ((words[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(1)


def unsigned(shorts):
    return shorts.long() & 0xFFFF


class Matrix:
    """A handle: the dequantized weights, inputs by outputs, in FP32 because a CPU multiplies that fastest."""

    def __init__(self, weights, bias):
        self.height, self.width = weights.shape
        assert self.height % BLOCK == 0 and self.width % BLOCK == 0, f"a matrix of {weights.shape}"
        self.weights, self.bias = weights, optional("bias", bias, elements=self.width)

    def multiply(self, rows):
        assert self.weights is not None, "the matrix was freed"
        product = rows.view(-1, self.height).float() @ self.weights
        if JITTER:
            product *= 1 + JITTER * torch.from_numpy(np.random.default_rng().standard_normal(product.shape))
        return product if self.bias is None else product + self.bias


def _groups(table, packed_rows):
    """The width and the number of rows of each group."""
    widths, starts = unsigned(table).view(-1, 2).T.tolist()
    assert set(widths) <= set(WIDTHS), f"no kernel for widths {set(widths)}"
    assert widths == sorted(widths, reverse=True), "wider groups must come first"
    assert starts[0] == 0
    words = [end - start for start, end in itertools.pairwise([*starts, packed_rows])]
    assert all(size > 0 and size % bits == 0 for size, bits in zip(words, widths, strict=True))
    return [(bits, size * 32 // bits) for size, bits in zip(words, widths, strict=True)]


def make_group_map(table, packed_rows):
    """For each row, its group and the rows that are left in it."""
    sizes = [rows for _, rows in _groups(check("q_groups", table, torch.short), packed_rows)]
    group = np.repeat(np.arange(len(sizes)), sizes)
    left = np.cumsum(sizes)[group] - np.arange(len(group))
    return torch.from_numpy(np.stack([group, left], 1).astype(np.int16)).flatten()


def _exl2_weights(packed, scale_codes, scale_max, table, group_map):
    groups = _groups(check("q_groups", table, torch.short), len(packed))
    check("q_scale", scale_codes, torch.int, len(groups) * packed.shape[1] // 8)
    check("q_scale_max", scale_max, elements=len(groups))
    parts, start = [], 0
    for bits, run in itertools.groupby(groups, lambda group: group[0]):
        end = start + sum(rows for _, rows in run) * bits // 32
        parts.append(unpack_rows(packed[start:end], bits).float().sub_(2 ** (bits - 1)))
        start = end
    levels = torch.cat(parts) if len(parts) > 1 else parts[0]
    check("q_group_map", group_map, torch.short, 2 * len(levels))
    # The library has already divided scale_max by 256. The kernel makes each scale in FP16.
    scales = ((unpack_nibbles(scale_codes) + 1).square().half() * scale_max[:, None]).float()
    assert scales.isfinite().all()
    return levels.mul_(scales[unsigned(group_map[::2])])


def _gptq_weights(packed, zeros, scales, row_groups):
    levels = unpack_rows(packed, 4).float()
    check("qzeros", zeros, torch.int, scales.numel() // 8)
    check("scales", scales, elements=len(zeros) * packed.shape[1])
    size = 1
    while size * len(zeros) < len(levels):
        size *= 2
    # The kernel sorts the rows by g_idx and then takes groups of that size, whatever g_idx says.
    place = torch.arange(len(levels))
    if optional("g_idx", row_groups, torch.int, len(levels)) is not None:
        place = row_groups.argsort(stable=True).argsort()
    group = place // size
    return (levels - (unpack_nibbles(zeros) + 1)[group]) * scales.float()[group]


@kernel
def make_q_matrix(
    packed, perm, invperm, scale_codes, scale_max, groups, group_map, zeros, scales, row_groups, bias,
    scratch, scratch_rows,
):  # fmt: skip
    check("q_weight", packed, torch.int)
    if scale_codes.is_meta:
        weights = _gptq_weights(packed, zeros, scales, row_groups)
    else:
        weights = _exl2_weights(packed, scale_codes, scale_max, groups, group_map)
        if optional("q_perm", perm, torch.short, len(weights)) is not None:
            # Packed row i meets input perm[i].
            inverse = unsigned(check("q_invperm", invperm, torch.short, len(weights)))
            assert torch.equal(unsigned(perm)[inverse], torch.arange(len(weights))), "not a permutation"
            weights = weights[inverse]
    if optional("temp_dq", scratch) is not None:
        assert len(scratch) >= weights.shape[1] * min(scratch_rows, len(weights)), "temp_dq is too small"
    return Matrix(weights, bias)


make_q_matrix_split = make_q_matrix


def free_q_matrix(matrix):
    matrix.weights = None


@kernel
def tensor_remap(packed, columns):
    check("index", columns, torch.int, packed.shape[1])
    check("q_weight", packed, torch.int).copy_(packed[:, columns])


@kernel
def tensor_remap_4bit(packed, columns):
    check("index", columns, torch.int, packed.shape[1] * 8)
    nibbles = unpack_nibbles(check("q_scale", packed, torch.int))[:, columns].unflatten(1, (-1, 8))
    packed.copy_((nibbles << torch.arange(0, 32, 4)).sum(-1))


@kernel
def gemm_half_q_half(rows, matrix, out, force_kernel):
    assert check("a", rows).shape == (len(out), matrix.height)
    assert check("c", out).shape == (len(rows), matrix.width)
    out.copy_(matrix.multiply(rows))


def reconstruct(matrix, out):
    check("output", out, elements=matrix.weights.numel()).copy_(matrix.weights)
