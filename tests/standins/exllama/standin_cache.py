"""The Q4, Q6 and Q8 caches, after the extension's cache.cu and cache_q.cuh.

The kernels see a cache as one flat array and work on whole blocks of it, so a step also rounds its
neighbours in the block again.
"""

import functools

import torch
from standin_checks import check, kernel

BLOCK, GROUP = 512, 32
BITS = {4: (4, 4), 6: (8, 4), 8: (8, 8)}
# Sylvester's matrix of order 32, applied to the even and to the odd elements of each 64.
HADAMARD = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 5 + [torch.eye(2)])


def _store(full, codes, scales, bits):
    middle = 2 ** (bits - 1)
    groups = (full.view(-1, 64).float() @ HADAMARD).view(-1, GROUP)
    steps = groups.abs().amax(1, keepdim=True) / middle
    levels = (groups / steps + middle).nan_to_num(0).round().clamp(0, 2 * middle - 1).byte().flatten()
    scales.copy_(steps.flatten())
    codes.copy_(levels if bits == 8 else levels[::2] + 16 * levels[1::2])


def _restore(full, codes, scales, bits):
    levels = codes if bits == 8 else torch.stack((codes & 15, codes >> 4), -1)
    groups = (levels.view(-1, GROUP).float() - 2 ** (bits - 1)) * scales[:, None]
    full.copy_((groups.view(-1, 64) @ HADAMARD).flatten() / GROUP)


def _unpaged_spans(cache, batch, offset, width):
    """Ranges of tokens, counted through the whole cache."""
    rows, length = cache.shape[:2]
    assert batch <= rows and offset >= 0 and offset + width <= length, "the range leaves the cache"
    return [(row * length + offset, row * length + offset + width) for row in range(batch)]


def _paged_spans(cache, page_size, table, ranges):
    """`ranges` has the positions of each sequence, and `table` its pages."""
    assert len(cache) == 1 and cache.shape[1] % page_size == 0
    spans = []
    for pages, (start, end) in zip(check("block_table", table, torch.int).tolist(), ranges, strict=True):
        assert 0 <= start <= end <= len(pages) * page_size, "a sequence is longer than its pages"
        for index in range(start // page_size, -(-end // page_size)):
            assert 0 <= pages[index] < cache.shape[1] // page_size, "a page outside the cache"
            shift = (pages[index] - index) * page_size
            spans.append((shift + max(start, index * page_size), shift + min(end, (index + 1) * page_size)))
    return spans


def _convert(convert, keys, values, spans, widths):
    """Each of `keys` and `values` is the FP16 state, the codes and the scales."""
    for (full, codes, scales), bits in zip((keys, values), BITS[widths], strict=True):
        per_token = full.shape[2] * full.shape[3]
        check("the FP16 state", full)
        check("the codes", codes, torch.uint8, full.numel() * bits // 8)
        check("the scales", scales, elements=full.numel() // GROUP)
        for start, end in spans:
            while start * per_token % BLOCK:
                start -= 1
            while end * per_token % BLOCK:
                end += 1
            first, last = start * per_token, end * per_token
            assert last <= full.numel(), "a block leaves the cache"
            convert(
                full.view(-1)[first:last],
                codes.view(-1)[first * bits // 8 : last * bits // 8],
                scales.view(-1)[first // GROUP : last // GROUP],
                bits,
            )


@kernel
def fp16_to_q_kv(
    k, k_codes, k_scales, v, v_codes, v_scales, batch, offset, width, page_size, lengths, table, widths
):
    if page_size:
        ranges = [(past, past + width) for past in check("cache_seqlens", lengths, torch.int).tolist()]
        spans = _paged_spans(k, page_size, table, ranges)
    else:
        spans = _unpaged_spans(k, batch, offset, width)
    _convert(_store, (k, k_codes, k_scales), (v, v_codes, v_scales), spans, widths)


@kernel
def q_to_fp16_kv(
    k_codes, k, k_scales, v_codes, v, v_scales, batch, offset, width, page_size, lengths, table, widths
):
    if page_size:
        ranges = [(0, past) for past in check("cache_seqlens", lengths, torch.int).tolist()]
        spans = _paged_spans(k, page_size, table, ranges)
    else:
        spans = _unpaged_spans(k, batch, offset, width)
    _convert(_restore, (k, k_codes, k_scales), (v, v_codes, v_scales), spans, widths)


def cache_rotate(cache, order, spare):
    """Defragmenting: each page in `order` takes the content of the next, and the last that of the first."""
    pages = check("cache", cache, cache.dtype).view(-1, spare.numel())
    pages[check("order", order, torch.int)] = pages[order.roll(-1)]
