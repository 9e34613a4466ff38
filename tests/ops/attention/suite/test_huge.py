"""Sizes past what a grid dimension or a 32-bit offset holds."""

import pytest
import torch

import sparsetile
from tests.ops.attention.oracle import evaluate, library_attention, violation
from tests.ops.attention.suite.problems import KERNELS, assert_alike, on


def two_token_formula(q, k, v, *packing):
    """Attention within each pair of tokens, all at once: the oracle would take one step for each sequence."""
    q, k, v = (x.reshape(-1, 2, *x.shape[-2:]).transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    out, lse = (scores.softmax(-1) @ v).transpose(1, 2), scores.logsumexp(-1)
    return (out.flatten(0, 1), lse.transpose(0, 1).flatten(1)) if packing else (out, lse)


@on("torch", *KERNELS)
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_70000_sequences_of_two_tokens(make, packed):
    sizes = {"heads": 1, "dim": 8 if make.backend == "torch" else None}
    inputs = make.packed([2] * 70_000, **sizes) if packed else make.qkv(2, batch=70_000, **sizes)
    exact, plain = (evaluate(two_token_formula, *inputs, cast=dtype) for dtype in (torch.float64, make.dtype))
    for name, result in evaluate(library_attention, *inputs).items():
        assert violation(name, result, exact[name], plain[name], make.dtype) is None


def run(inputs, upstream, **options):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = sparsetile.attention(*leaves, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, upstream)


@pytest.mark.large
@on("portable-cuda", "hopper-128")
def test_more_than_2_to_the_31_elements(make):
    q, k, v = (torch.randn(9, 65_536, 32, 128, dtype=make.dtype, device=make.device) for _ in range(3))
    mask = sparsetile.BlockMask.streaming(65_536, 65_536, sink_blocks=1, local_blocks=2, device=make.device)
    last = [x[-1:].clone() for x in run((q, k, v), q, block_mask=mask, causal=True)]
    solo = run([x[-1:].clone() for x in (q, k, v)], q[-1:].clone(), block_mask=mask, causal=True)
    for actual, expected in zip(last, solo, strict=True):
        assert expected.abs().max() > 0
        assert_alike(actual, expected)


@pytest.mark.large
@on("portable-cuda", "hopper-128")
def test_row_stride_of_2_to_the_20(make):
    """Queries and the output's gradient both reach past 2 ** 32 elements."""
    q, k, v = make.qkv(2100)
    upstream = make.randn(*q.shape)
    rows = torch.empty(2, 2100, 2**20 // make.dim, make.dim, dtype=make.dtype, device=make.device)
    spread_q, spread_upstream = rows[:, :, :4].copy_(q), rows[:, :, 4:8].copy_(upstream)
    expected = run((q, k, v), upstream, causal=True)
    for pair in zip(run((spread_q, k, v), spread_upstream, causal=True), expected, strict=True):
        assert_alike(*pair)
