"""Norms, RoPE, and the fused attention and MLP calls, after the extension's q_attn.cu and q_mlp.cu."""

from collections import namedtuple

import torch
from standin_checks import check, fail_if_asked, kernel, optional
from torch.nn import functional

NO_ROPE, NEOX = 0, 2

Attention = namedtuple(
    "Attention",
    "norm norm_bias norm_is_rms head_norm_is_rms eps q k v o state scratch max_rows width heads kv_heads "
    "head_dim max_length has_residual rope_style rope_size q_norm k_norm post_norm post_norm_bias "
    "residual_fp32 use_graphs",
)
Mlp = namedtuple(
    "Mlp",
    "norm norm_bias norm_is_rms eps gate up down state temp_a temp_b scratch max_rows gelu has_residual "
    "post_norm post_norm_bias residual_fp32 use_graphs",
)


def _normed(x, weight, bias, eps, rms):
    """In FP32, over the last dimension."""
    fail_if_asked()
    normalize = functional.rms_norm if rms else functional.layer_norm
    normed = normalize(x.float(), x.shape[-1:], eps=eps) * check("a norm's weight", weight)
    return normed if bias is None or bias.is_meta else normed + check("a norm's bias", bias)


def rms_norm(x, weight, out, eps):
    for name, tensor in (("x", x), ("y", out)):
        check(name, tensor, torch.float if tensor.dtype == torch.float else torch.half)
    assert x.shape == out.shape == (len(x), len(weight))
    out.copy_(_normed(x, weight, None, eps, True))


def layer_norm(x, weight, bias, out, eps):
    assert check("x", x).shape == check("y", out).shape == (len(x), len(weight))
    out.copy_(_normed(x, weight, bias, eps, False))


def head_norm(x, weight, bias, out, eps, rms):
    assert check("x", x).shape[-2:] == weight.shape
    check("y", out, elements=x.numel()).copy_(_normed(x, weight, bias, eps, rms))


def softcap_(x, scale):
    check("x", x, torch.float if x.dtype == torch.float else torch.half)
    x.copy_((x.float() / scale).tanh() * scale)


def _angles(sin, cos, batch, length, past_len, past_lens):
    """The rows of the tables that these tokens use, which the kernel would read wherever they lie."""
    assert past_len >= 0
    assert check("sin", sin).shape == check("cos", cos).shape
    positions = torch.arange(past_len, past_len + length)[None, :]
    if optional("past_lens", past_lens, torch.int, batch) is not None:
        positions = positions + past_lens.view(-1, 1)
    first, last = positions.aminmax()
    assert first >= 0 and last < sin.shape[-2], f"position {last} is outside a RoPE table of {sin.shape[-2]}"
    return [table.view(-1, table.shape[-1])[positions][:, :, None].float() for table in (sin, cos)]


def _rotate(heads, sin, cos, neox):
    """In place. `heads` is (batch, length, heads, head_dim); the tables may cover only its first columns."""
    rotary = heads[..., : sin.shape[-1]]
    if neox:
        first, second = rotary.chunk(2, -1)
        turned = torch.cat((-second, first), -1)
    else:
        turned = torch.stack((-rotary[..., 1::2], rotary[..., ::2]), -1).flatten(-2)
    rotary.copy_(rotary * cos + turned * sin)


def rope_(x, sin, cos, past_len, heads, head_dim, past_lens, neox):
    rows = check("x", x).view(len(x), -1, heads, head_dim)
    _rotate(rows, *_angles(sin, cos, *rows.shape[:2], past_len, past_lens), neox)


def _count_rows(layer, x, width):
    check("x", x, torch.float if layer.residual_fp32 else torch.half)
    assert x.shape[-1] == width
    rows = x.numel() // width
    assert 0 < rows <= layer.max_rows, f"{rows} rows, and scratch for {layer.max_rows}"
    check("temp_state", layer.state)
    assert layer.state.numel() >= rows * width, "temp_state is too small"
    return rows


def _layer_input(layer, x):
    if layer.norm.is_meta:
        return check("x", x)
    bias = None if layer.norm_is_rms else layer.norm_bias
    return _normed(x, layer.norm, bias, layer.eps, layer.norm_is_rms).half()


def _add_output(layer, x, output):
    output = output.view(x.shape)
    if not layer.post_norm.is_meta:
        bias = None if layer.norm_is_rms else layer.post_norm_bias
        x += _normed(output.half(), layer.post_norm, bias, layer.eps, layer.norm_is_rms)
    elif layer.has_residual:
        check("x", x).add_(output)
    else:
        check("x", x).copy_(output)


def make_q_attn(*arguments):
    layer = Attention(*arguments)
    query_width, kv_width = layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim
    assert [(matrix.height, matrix.width) for matrix in (layer.q, layer.k, layer.v, layer.o)] == [
        (layer.width, query_width), (layer.width, kv_width), (layer.width, kv_width),
        (query_width, layer.width),
    ]  # fmt: skip
    optional("layernorm", layer.norm, elements=layer.width)
    optional("post_layernorm", layer.post_norm, elements=layer.width)
    optional("q_norm", layer.q_norm, elements=query_width)
    optional("k_norm", layer.k_norm, elements=kv_width)
    return layer


@kernel
def q_attn_forward_1(layer, x, batch, length, past_len, past_lens, q, k, v, sin, cos, loras, lora_scratch):
    """Norm, projections, head norms and RoPE. `k` and `v` may be views of the cache."""
    assert not loras
    assert _count_rows(layer, x, layer.width) == batch * length
    normed = _layer_input(layer, x)
    angles = None
    if layer.rope_style != NO_ROPE:
        assert sin.shape[-1] == layer.rope_size
        angles = _angles(sin, cos, batch, length, past_len, past_lens)
    projections = (("q", q, layer.q, layer.q_norm), ("k", k, layer.k, layer.k_norm), ("v", v, layer.v, None))
    for name, out, matrix, norm in projections:
        heads = check(name, out, elements=batch * length * matrix.width).view(
            batch, length, -1, layer.head_dim
        )
        heads.copy_(matrix.multiply(normed).view(heads.shape))
        if norm is not None and not norm.is_meta:
            heads.copy_(_normed(heads, norm, None, layer.eps, layer.head_norm_is_rms))
        if angles and name != "v":
            _rotate(heads, *angles, layer.rope_style == NEOX)


@kernel
def q_attn_forward_2(layer, x, attended, batch, length, loras, lora_scratch):
    assert not loras
    assert _count_rows(layer, x, layer.width) == batch * length
    check("attn_output", attended, elements=batch * length * layer.o.height)
    _add_output(layer, x, layer.o.multiply(attended))


def make_q_mlp(*arguments):
    layer = Mlp(*arguments)
    width, inner = layer.up.height, layer.up.width
    assert (layer.down.height, layer.down.width) == (inner, width)
    assert not layer.gate or (layer.gate.height, layer.gate.width) == (width, inner)
    assert inner % 64 == 0, "the kernel would skip the activation of the last 32 columns"
    optional("layernorm", layer.norm, elements=width)
    optional("post_layernorm", layer.post_norm, elements=width)
    return layer


@kernel
def q_mlp_forward_(layer, x, loras, lora_scratch):
    assert not loras
    needed = _count_rows(layer, x, layer.up.height) * layer.up.width
    assert min(layer.temp_a.numel(), layer.temp_b.numel()) >= needed, "temp_a or temp_b is too small"
    normed = _layer_input(layer, x)
    inner = (layer.gate or layer.up).multiply(normed)
    inner = functional.gelu(inner, approximate="tanh") if layer.gelu else functional.silu(inner)
    if layer.gate:
        inner *= layer.up.multiply(normed)
    _add_output(layer, x, layer.down.multiply(inner.half()))


def free_q_attn(layer):
    assert isinstance(layer, Attention)


def free_q_mlp(layer):
    assert isinstance(layer, Mlp)
