"""Biases, scores, caps and lengths at the edge of what floats can hold."""

import pytest
import torch

import sparsetile
from tests.ops.attention.oracle import check_attention, evaluate, library_attention
from tests.ops.attention.suite.problems import HOPPER, assert_same, on


@on("torch", "torch-cuda", "portable", *HOPPER)
@pytest.mark.parametrize("hidden", [torch.finfo(torch.float32).min, -1e9])
def test_a_row_hidden_by_a_huge_bias_has_the_gradients_of_its_forward_pass(make, hidden):
    q, k, v = (x.requires_grad_() for x in make.qkv(2, 4, batch=1, heads=1))
    bias = torch.tensor([[hidden] * 4, [0, hidden, hidden, hidden]], device=make.device, requires_grad=True)
    out = sparsetile.attention(q * 0, k, v, bias=bias)
    grad_v, grad_bias = torch.autograd.grad(out.sum(), (v, bias))
    expected = torch.tensor([1.25, 0.25, 0.25, 0.25], device=make.device)
    torch.testing.assert_close(grad_v[0, :, 0, 0].float(), expected, rtol=0, atol=1e-6)
    sums = v[0, :, 0].detach().float().sum(1)
    torch.testing.assert_close(grad_bias[0], (sums - sums.mean()) / 4, rtol=0, atol=0.03)


@on()
def test_the_largest_softcap_is_no_cap(make):
    inputs, options = make.qkv(70), {"deterministic": True}
    capped = evaluate(library_attention, *inputs, softcap=torch.finfo(torch.float32).max, **options)
    assert_same(capped, evaluate(library_attention, *inputs, **options))


@on("torch", "portable", "hopper-128")  # The oracle's plain fp16 would overflow.
@pytest.mark.parametrize("softcap", [1e6, 1e19])
def test_a_large_softcap(make, softcap):
    check_attention(*make.qkv(70), softcap=softcap)


@on()
def test_huge_scores_pick_one_key_and_give_finite_gradients(make):
    q, k, v = make.qkv(70, 200, key_heads=make.heads)
    q, k = (x.clamp(-3.9, 3.9) * (16384 if make.dtype == torch.float16 else 32768) for x in (q, k))
    results = evaluate(library_attention, q, k, v)
    top, best = torch.einsum("bihd,bjhd->bihj", q.double(), k.double()).topk(2)
    clear = top[..., 0] - top[..., 1] > 1e-4 * top[..., 0]
    expected = v.gather(1, best[..., :1].expand(*q.shape))
    assert torch.equal(results["out"][clear], expected[clear])
    assert all(x.isfinite().all() for x in results.values())


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_few_queries_on_a_million_keys_do_not_drift(device, packed):
    q, k = (torch.randn(1, tokens, 2, 64, device=device, dtype=torch.float16) for tokens in (16, 2**20))
    v = torch.randn_like(k) + 1
    if packed:
        bounds = (torch.tensor([0, x.shape[1]], device=device, dtype=torch.int32) for x in (q, k))
        out = sparsetile.attention_varlen(q[0], k[0], v[0], *bounds, 16, 2**20)[None]
    else:
        out = sparsetile.attention(q, k, v)
    weights = (torch.einsum("bihd,bjhd->bhij", q.double(), k.double()) / 8).softmax(-1)
    assert (out.double() - torch.einsum("bhij,bjhd->bihd", weights, v.double())).abs().max() < 1e-3


@on("portable")
@pytest.mark.parametrize("packed", [False, True])
def test_few_queries_split_their_keys_with_every_option(make, packed):
    inputs = make.packed([3, 0, 1], [600, 9, 40], spare=2, dim=16) if packed else make.qkv(3, 600, dim=16)
    options = {name: value for name, value in make.score_options().items() if name not in ("dropout", "seed_offset")}
    check_attention(*inputs, causal=True, bias=make.randn(make.heads, 3, 600), through_lse=True, **options)


@on("torch", "portable")
@pytest.mark.parametrize("dims", [(512, 512), (320, 64)])
def test_head_dims_up_to_512(make, dims):
    check_attention(*make.qkv(20, 40, dim=dims[0], dim_v=dims[1]), causal=True)
