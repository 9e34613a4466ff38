"""Head counts, head dims, dtypes, strides and sizes of zero."""

import math
from dataclasses import replace

import pytest
import torch

import sparsetile
from tests.ops.attention.oracle import check_attention, evaluate, library_attention
from tests.ops.attention.suite.problems import HOPPER, assert_alike, on


def heads_first(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def channels_first(x):
    return x.transpose(1, 3).contiguous().transpose(1, 3)


def every_other(x):
    return torch.stack((x, torch.full_like(x, math.nan)), -1)[..., 0]


def offset_by_one(x):
    return torch.cat((x.new_full((1,), math.nan), x.flatten()))[1:].view(x.shape)


def between_nan(x):
    """Aligned for a kernel to read in place, with NaN just past the last channel, head and token."""
    _, tokens, heads, channels = x.shape
    return torch.nn.functional.pad(x, (0, 8, 0, 1, 0, 70), value=math.nan)[:, :tokens, :heads, :channels]


LAYOUTS = [heads_first, channels_first, every_other, offset_by_one, between_nan]


@on()
@pytest.mark.parametrize(("heads", "key_heads"), [(1, 1), (3, 3), (6, 2), (5, 1)])
def test_grouped_heads(make, heads, key_heads):
    check_attention(*make.qkv(40 if make.interpreted else 300, heads=heads, key_heads=key_heads), causal=True)


@on("torch", "portable")
@pytest.mark.parametrize(("dim", "dim_v"), [(1, 1), (31, 31), (59, 59), (72, 72), (111, 111), (256, 256), (192, 128)])
def test_any_head_dim(make, dim, dim_v):
    check_attention(*make.qkv(70, 90, dim=dim, dim_v=dim_v), causal=True)


@on(*HOPPER)
@pytest.mark.parametrize(
    ("dim", "dim_v"), [(8, 8), (40, 40), (64, 64), (72, 72), (96, 96), (120, 120), (128, 128), (128, 64), (32, 104)]
)
def test_hopper_head_dims(make, dim, dim_v):
    inputs = make.qkv(300, 333, dim=dim, dim_v=dim_v)
    check_attention(*map(between_nan, inputs), block_mask=make.mask(300, 333), causal=True)


@on("torch")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_other_dtypes_on_torch(make, dtype):
    make = replace(make, dtype=dtype)
    options = make.score_options() | {"bias": make.randn(150, 200), "block_mask": make.mask(150, 200, block=32)}
    results = check_attention(*make.qkv(150, 200), through_lse=True, **options)
    assert {results[name].dtype for name in ("dq", "dk", "dv", "dbias")} == {dtype}


@on("portable")
def test_fp16_on_portable(make):
    check_attention(*replace(make, dtype=torch.float16).qkv(100, 140), causal=True)


@on()
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(make, layout):
    inputs = make.qkv(70, 90)
    views = [layout(x) for x in inputs]
    assert check_attention(*views, causal=True)["out"].is_contiguous()
    assert all(map(torch.equal, views, inputs)), "an input was changed"


@on()
def test_only_v_is_transposed(make):
    q, k, v = make.qkv(70, 90, key_heads=2)
    check_attention(q, k, heads_first(v))


@on()
def test_keys_and_values_expanded_over_batch_and_heads(make):
    q, k, v = make.qkv(70, 90, batch=2, heads=2, key_heads=2)
    check_attention(q, k[:1, :, :1].expand_as(k), v[:1].expand_as(v))


@on()
@pytest.mark.parametrize("layout", [heads_first, every_other, offset_by_one, between_nan])
def test_output_gradient_in_any_layout(make, layout):
    leaves = [x.requires_grad_() for x in make.qkv(70, 90)]
    out = sparsetile.attention(*leaves)
    upstream = make.randn(*out.shape)
    expected = torch.autograd.grad(out, leaves, upstream, retain_graph=True)
    for pair in zip(torch.autograd.grad(out, leaves, layout(upstream)), expected, strict=True):
        assert_alike(*pair)


@on()
def test_backward_from_a_sum(make):
    leaves = [x.requires_grad_() for x in make.qkv(70, 90)]
    out = sparsetile.attention(*leaves)
    expected = torch.autograd.grad(out, leaves, torch.ones_like(out), retain_graph=True)
    out.sum().backward()
    for leaf, gradient in zip(leaves, expected, strict=True):
        assert_alike(leaf.grad, gradient)


@on()
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 7), (2, 0, 7), (2, 5, 0), (2, 0, 0)])
def test_sizes_of_zero(make, batch, queries, keys):
    q, k, v = make.qkv(queries, keys, batch=batch)
    results = evaluate(library_attention, q, k, v, causal=True, through_lse=True)
    assert [results[name].shape for name in ("out", "dq", "dk", "dv")] == [q.shape, q.shape, k.shape, v.shape]
    assert torch.equal(results.pop("lse").cpu(), torch.full((batch, make.heads, queries), -math.inf))
    assert not any(x.any() for x in results.values())
