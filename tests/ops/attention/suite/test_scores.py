"""What makes a score: scale, softcap, bias, ALiBi and sink logits, alone and together, and extreme values."""

import math
from dataclasses import replace

import pytest
import torch

import sparsetile
from tests.ops.attention.oracle import check_attention, evaluate, library_attention, naive_attention
from tests.ops.attention.suite.problems import HOPPER, assert_alike, assert_same, on


@on()
@pytest.mark.parametrize("scale", [0.0, -0.1, 0.3])
def test_any_scale(make, scale):
    check_attention(*make.qkv(140, 100), scale=scale, causal=True)


@on("torch", *HOPPER)
@pytest.mark.parametrize("scale", [0.0, -0.1])
def test_any_scale_with_every_option(make, scale):
    check_attention(*make.qkv(300), scale=scale, causal=True, **make.score_options())


@on()
def test_no_finite_number_stands_in_for_minus_infinity(make):
    q, k, v = make.qkv(4, heads=1)
    assert_alike(sparsetile.attention(q.fill_(64), k.fill_(-64), v), v.mean(1, keepdim=True).expand_as(v))


@on(*HOPPER)
@pytest.mark.parametrize("deterministic", [False, True], ids=["fused", "separate"])
def test_backward_subtracts_all_bits_of_a_large_log_sum_exp(make, always_fused, deterministic):
    """The tensor cores add it in three parts of 8 bits. Here it is about 500, so two parts would be about 1% off."""
    q, k, v = make.qkv(600)
    q[..., 0], k[..., 0] = 64, 64
    found = evaluate(library_attention, q, k, v, deterministic=deterministic, scale=0.125)["dv"]
    expected = evaluate(naive_attention, q, k, v, cast=torch.float64, scale=0.125)["dv"]
    assert (found - expected).norm() < torch.finfo(make.dtype).eps * expected.norm()


@on(*HOPPER)
@pytest.mark.parametrize("deterministic", [False, True], ids=["fused", "separate"])
def test_a_nan_in_v_stays_out_of_its_gradient(make, always_fused, deterministic):
    """It makes delta NaN, which dV does not depend on."""
    q, k, v = make.qkv(600)
    expected = evaluate(library_attention, q, k, v, deterministic=deterministic)
    v[:, 7] = torch.nan
    results = evaluate(library_attention, q, k, v, deterministic=deterministic)
    assert results["dk"].isnan().all()
    assert_same(results, expected, ["dv"])


@on()
@pytest.mark.parametrize("rising", [True, False], ids=["rising", "falling"])
@pytest.mark.parametrize("climb", [12, 200])
def test_maximum_keeps_moving_along_the_keys(make, rising, climb):
    """A kernel that puts off rescaling meets small steps that add up, and large ones, in whichever order it walks."""
    keys = 260 if make.interpreted else 2048
    q, k, v = make.qkv(keys // 8, keys)
    ramp = torch.linspace(-climb / 2, climb / 2, keys, device=make.device) * make.dim**0.5 / 8
    q[..., 0], k[..., 0] = 8, (ramp if rising else -ramp)[:, None]
    q[:, ::3, :, 0] = 0  # Neighbouring rows disagree on whether to rescale.
    check_attention(q, k, v)


@on()
@pytest.mark.parametrize("names", ["softcap", "alibi_slopes", "sink_logits", "dropout seed_offset"])
def test_each_option_alone(make, names):
    options = make.score_options()
    check_attention(*make.qkv(150, 131), causal=True, **{name: options[name] for name in names.split()})


@on()
def test_alibi_for_each_sequence_on_both_sides_of_the_diagonal(make):
    slopes = make.randn(2, make.heads, dtype=torch.float32).abs() / 8
    check_attention(*make.qkv(70, 131, batch=2), alibi_slopes=slopes)


@on()
def test_softcap_of_scores_far_beyond_it(make):
    check_attention(*make.qkv(70, 131), scale=4.0, softcap=10.0)


@on()
@pytest.mark.parametrize("keys", [0, 2])
def test_sink_logits_count_on_empty_rows(make, keys):
    logits = make.randn(make.heads, dtype=torch.float32)
    results = check_attention(*make.qkv(5, keys), causal=True, sink_logits=logits, through_lse=True)
    torch.testing.assert_close(results["lse"][0, :, 0], logits)


@on()
def test_extreme_sink_logits(make):
    logits = torch.tensor([-math.inf, 120.0, -120.0, 0.0][: make.heads], device=make.device)
    check_attention(*make.qkv(70, 60), causal=True, sink_logits=logits)


@on()
def test_gradient_through_the_log_sum_exp(make):
    check_attention(*make.qkv(150, 131), causal=True, through_lse=True)


@on()
def test_gradient_through_the_log_sum_exp_alone(make):
    leaves = [x.requires_grad_() for x in make.qkv(70)]
    out, lse = library_attention(*leaves)
    expected = torch.autograd.grad((out, lse), leaves, (out.detach() * 0, torch.ones_like(lse)), retain_graph=True)
    for pair in zip(torch.autograd.grad(lse.sum(), leaves), expected, strict=True):
        assert_alike(*pair)


@on("torch", "torch-cuda", "portable", *HOPPER)
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_every_option_together(make, packed):
    queries, keys = (100, 140) if make.interpreted else (450, 530)
    inputs = make.packed([queries, 33], [70, keys]) if packed else make.qkv(queries, keys, batch=2)
    mask = make.mask(queries, keys, block=64, planes=(2, make.heads), share=0.7)
    limits = {"window": (make.ints([50, -1, 200, 0][: make.heads]), 20), "sink_tokens": 3}
    check_attention(*inputs, block_mask=mask, through_lse=True, **limits, **make.score_options())


@on("torch")
def test_gradients_agree_with_finite_differences(make):
    make = replace(make, dtype=torch.float64, dim=3)
    options = make.score_options() | {"block_mask": make.mask(20, 35, block=16), "causal": True}
    leaves = [x.requires_grad_() for x in (*make.qkv(20, 35), make.randn(20, 35), options.pop("sink_logits"))]

    def function(q, k, v, bias, sink_logits):
        return library_attention(q, k, v, bias=bias, sink_logits=sink_logits, **options)

    assert torch.autograd.gradcheck(function, leaves, fast_mode=True)
