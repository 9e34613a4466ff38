"""The error on ordinary inputs, and on those that are hard for 8 bits."""

import pytest
import torch

from tests.ops.attention.int8.rounding import (
    EVERYWHERE,
    UNINTERPRETED,
    attend,
    check_against_simulation,
    exactly,
    relative_error,
)
from tests.ops.attention.suite.problems import on

TARGET = 0.045


def error_of(make, *inputs, **options):
    (out, lse), (exact, _) = attend(*inputs, **options), exactly(*inputs, **options)
    assert out.isfinite().all() and lse.isfinite().all()
    if make.backend == "hopper":
        check_against_simulation(out, lse, exact, *inputs, **options)
    return relative_error(out, exact)


def assert_bounded(results, v):
    """A result is a mean of values, whatever the weights."""
    assert all(x.isfinite().all() for x in results)
    assert results[0].abs().max().item() <= 1.01 * v.abs().max().item()


@on(*UNINTERPRETED)
def test_normal_inputs(make):
    dim = 128 if make.backend == "torch" else make.dim
    assert 0.005 < error_of(make, *make.qkv(256, 4096, batch=1, heads=2, dim=dim)) < TARGET


@on(*UNINTERPRETED)
def test_keys_with_large_and_offset_channels(make):
    q, k, v = make.qkv(256, 4096, batch=1, heads=2, dim=128)
    k[..., :4] *= 4
    k[..., 4:8] += 20
    assert error_of(make, q, k, v) < TARGET


@on(*UNINTERPRETED)
def test_131072_keys_and_values_of_mean_1(make):
    """Sums that stay in fp8 tensor cores' accumulators lose more than half of this result."""
    q, k, v = make.qkv(16, 131_072, batch=1, heads=1)
    assert error_of(make, q, k, v + 1) < 0.005


@on(*UNINTERPRETED)
@pytest.mark.parametrize("name", list("qkv"))
def test_an_outlier_channel(make, name):
    inputs = dict(zip("qkv", make.qkv(128, 1000, batch=1), strict=True))
    inputs[name][..., 5] *= 100 if name == "v" else 8
    assert error_of(make, *inputs.values()) < TARGET


@on(*UNINTERPRETED)
@pytest.mark.parametrize("logit", [9, 14])
def test_a_strong_sink_does_not_flush_a_long_tail(make, logit):
    """All of the result comes from keys that each weigh a tiny share of the first, whose value is 0."""
    q, k, v = make.qkv(64, 16_384, batch=1, heads=1)
    q[..., 0], k[..., 0] = 8, 0
    k[:, 0], v[:, 0] = 0, -1
    k[:, 0, :, 0] = logit * make.dim**0.5 / 8
    assert error_of(make, q, k, v + 1) < TARGET


@on(*UNINTERPRETED)
@pytest.mark.parametrize("value", [0, 1.5])
@pytest.mark.parametrize("name", list("qkv"))
def test_constant_blocks(make, name, value):
    inputs = dict(zip("qkv", make.qkv(300, 520, batch=1), strict=True))
    inputs[name][:, :256] = value
    assert error_of(make, *inputs.values(), causal=True) < TARGET


@on(*EVERYWHERE)
@pytest.mark.parametrize("value", [0, -3])
def test_constant_inputs(make, value):
    inputs = [torch.full_like(x, value) for x in make.qkv(20, 150)]
    out, lse = attend(*inputs)
    torch.testing.assert_close(out, torch.full_like(out, value), rtol=2e-3, atol=0)
    torch.testing.assert_close(lse.double(), exactly(*inputs)[1], rtol=0.01, atol=1e-3)


@on(*UNINTERPRETED)
@pytest.mark.parametrize("size", [2**4, 2**7, 2**14, 2**30])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_huge_scores_pick_one_key(make, size, causal):
    q, k, v = make.qkv(150, 400)
    size = min(size, 2**14) if make.dtype == torch.float16 else size
    q, k = (x.clamp(-3.9, 3.9) * size for x in (q, k))
    results = attend(q, k, v, causal=causal)
    assert_bounded(results, v)
    exact, softer = (exactly(q, k, v, causal=causal, scale=factor / size**2)[0] for factor in (256, 8))
    clear = (exact - softer).abs().amax(-1) < 1e-6  # Rounding cannot change which key is the first.
    assert clear.any()
    torch.testing.assert_close(results[0][clear].double(), exact[clear], rtol=0.07, atol=1e-3)


@on(*UNINTERPRETED)
def test_scores_that_are_all_far_below_zero(make):
    q, k, v = make.qkv(150, 400)
    q[..., 0], k[..., 0] = 100, -100
    results = attend(q, k, v, causal=True)
    assert_bounded(results, v)
    torch.testing.assert_close(results[1].double(), exactly(q, k, v, causal=True)[1], rtol=0.01, atol=0)


@on("torch", "portable-cuda", "hopper-128")  # fp16 lacks the range.
@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_the_error_does_not_depend_on_the_units(make, size):
    q, k, v = make.qkv(150, 400)
    assert error_of(make, q * size, k / size, v * size) < TARGET


@on(*UNINTERPRETED)
def test_values_at_the_end_of_fp16(make):
    q, k, v = make.qkv(150, 400)
    v = torch.full_like(v, torch.finfo(torch.float16).max)
    assert_bounded(attend(q, k, v, causal=True), v)


@on(*UNINTERPRETED)
def test_one_huge_token_costs_accuracy_only_to_the_rows_that_see_its_group(make):
    q, k, v = make.qkv(400)
    k[:, 300] *= 1000
    v[:, 300] *= 1000
    results = attend(q, k, v, causal=True)
    assert_bounded(results, v)
    assert relative_error(results[0][:, :256], exactly(q, k, v, causal=True)[0][:, :256]) < TARGET
