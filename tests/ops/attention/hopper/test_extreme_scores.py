"""Scores and caps at the ends of fp32's range, where the kernels' shortcuts with exponents could fail."""

import contextlib

import pytest
import torch

from tests.ops.attention.fusing import always_fusing
from tests.ops.attention.oracle import check_results, evaluate, library_attention, naive_attention

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", ["hopper"], indirect=True)]

LARGEST = {torch.float16: 16384, torch.bfloat16: 32768}
KINDS = [(torch.float16, 128), (torch.bfloat16, 128), (torch.bfloat16, 64)]


@pytest.fixture(params=[contextlib.nullcontext, always_fusing], ids=["separate", "fused"])
def backward_kind(request):
    with request.param():
        yield


def inputs(tokens, dim, dtype, device, factor=1):
    """Scores have a deviation of `factor` squared. The clamp keeps q and k within fp16."""
    q, k, v = torch.randn(3, 1, tokens, 2, dim, device=device).clamp(-3.9, 3.9)
    return (q * factor).to(dtype), (k * factor).to(dtype), v.to(dtype)


def factors(dtype):
    """At 5500 the rows' maxima lie on both sides of 2^27, where the forward kernel changes its way to scale."""
    return 256, 1024, 5500, LARGEST[dtype]


@pytest.mark.parametrize(("dtype", "dim"), KINDS, ids=str)
@pytest.mark.parametrize(("tokens", "causal", "sinks"), [(300, True, False), (1600, False, False), (300, False, True)])
def test_a_row_of_huge_scores_gets_the_value_of_its_largest(backend, device, dtype, dim, tokens, causal, sinks):
    for factor in factors(dtype):
        q, k, v = inputs(tokens, dim, dtype, device, factor)
        sink_logits = torch.zeros(2, device=device) if sinks else None
        out, lse = library_attention(q, k, v, causal=causal, sink_logits=sink_logits)

        scores = torch.einsum("qhd,khd->qhk", q[0].double(), k[0].double()) * dim**-0.5
        if causal:
            scores.masked_fill_(torch.ones(tokens, tokens, device=device).triu(1).bool()[:, None], -torch.inf)
        top, keys = scores.topk(2)
        clear = top[..., 0] - top[..., 1] > 1e-3 * factor**2  # Closer scores may swap places in fp32.
        expected = v[0][keys[..., 0], torch.arange(2, device=device)]
        assert clear.float().mean() > 0.95 and out.isfinite().all(), factor
        torch.testing.assert_close(out[0][clear], expected[clear], rtol=2 * torch.finfo(dtype).eps, atol=1e-6)
        torch.testing.assert_close(lse[0].T.double(), top[..., 0], rtol=0, atol=1e-4 * factor**2)


@pytest.mark.parametrize(("dtype", "dim"), KINDS, ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_equal_huge_scores_share_a_row(backend, device, dtype, dim, sign):
    *_, v = inputs(300, dim, dtype, device)
    for factor in factors(dtype):
        k = torch.full_like(v, factor)
        out, _ = library_attention(sign * k, k, v)
        expected = v.double().mean(1, keepdim=True).expand_as(v)
        torch.testing.assert_close(out.double(), expected, rtol=2 * torch.finfo(dtype).eps, atol=1e-4)


@pytest.mark.parametrize(("dtype", "dim"), KINDS, ids=str)
def test_huge_scores_have_finite_gradients(backend, backward_kind, device, dtype, dim):
    for factor in factors(dtype):
        for causal in (False, True):
            results = evaluate(library_attention, *inputs(300, dim, dtype, device, factor), causal=causal)
            assert [name for name, x in results.items() if not x.isfinite().all()] == [], (factor, causal)


def test_scores_of_thousands_have_accurate_gradients(backend, backward_kind, device):
    q, k, v = inputs(300, 128, torch.float16, device, factor=32)
    exact = evaluate(naive_attention, q, k, v, cast=torch.float64)
    results = evaluate(library_attention, q, k, v)
    for name, tolerance in (("dq", 0.1), ("dk", 0.1), ("dv", 0.01)):  # In most rows dP and delta cancel.
        assert (results[name] - exact[name]).norm() < tolerance * exact[name].norm(), name


@pytest.mark.parametrize(
    ("cap", "like"),
    [(1e-44, 1e-20), (1e-38, 1e-20), (1e-20, 1e-20), (1e10, None), (2.0**63, None), (torch.finfo().max, None)],
)
@pytest.mark.parametrize("alibi", [False, True])
def test_a_tiny_cap_levels_the_scores_and_a_huge_one_leaves_them(backend, backward_kind, device, cap, like, alibi):
    q, k, v = inputs(300, 128, torch.bfloat16, device)
    options = {"causal": True, "alibi_slopes": torch.tensor([0.5, 0.01], device=device) if alibi else None}
    check_results(evaluate(library_attention, q, k, v, softcap=cap, **options), q, k, v, softcap=like, **options)
