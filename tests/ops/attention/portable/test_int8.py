"""Q K^T in int8, on what is particular to these kernels: their tiles, slots, splits and workspaces."""

import math
import random
from itertools import accumulate

import pytest
import torch

import sparsetile
from sparsetile import BlockMask
from tests.ops.attention.oracle import library_attention, naive_attention
from tests.ops.attention.portable.test_random_calls import random_options

pytestmark = pytest.mark.parametrize("backend", ["portable"], indirect=True)

DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def make(device, queries, keys, dim, dim_v=None, dtype=torch.float16, batch=(1,), heads=(2, 1)):
    """The keys share an offset, so the mean's term matters."""
    q = torch.randn(*batch, queries, heads[0], dim)
    k = torch.randn(*batch, keys, heads[1], dim) + 3 * torch.randn(heads[1], dim)
    return [x.to(device, dtype) for x in (q, k, torch.randn(*batch, keys, heads[1], dim_v or dim))]


def check(q, k, v, *packing, **options):
    """Rounding to 8 bits costs about 1% of a score of size 1. A wrong scale, mean or slot costs far more than 3%."""
    out, lse = library_attention(q, k, v, *packing, precision="int8", **options)
    exact_out, exact_lse = naive_attention(q.double(), k.double(), v.double(), *packing, **options)
    assert (out - exact_out).norm() <= 0.03 * exact_out.norm()
    torch.testing.assert_close(out.double(), exact_out, atol=0.12, rtol=0)
    torch.testing.assert_close(lse.double(), exact_lse, atol=0.1, rtol=0)
    return out, lse


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dims", [(5, 40), (32, 32), (64, 64), (72, 64), (128, 128), (160, 128), (256, 256)], ids=str)
def test_head_dims(backend, device, dims, dtype):
    check(*make(device, 140, 270, *dims, dtype), causal=True)


@pytest.mark.parametrize("padding", [False, True])
@pytest.mark.parametrize("sides", [(16, 16), (128, 16), (64, 32), (64, 64), (128, 128)], ids=str)
def test_small_groups(backend, device, sides, padding):
    keep = torch.rand(1, 2, -(-70 // sides[0]), -(-150 // sides[1]), device=device) < 0.7
    bias = torch.rand(1, 1, 1, 150, device=device) < 0.8 if padding else None
    check(*make(device, 70, 150, 64), block_mask=BlockMask.from_dense(keep, sides), bias=bias)


@pytest.mark.parametrize("queries", [1, 12])
def test_few_queries_split_keys_that_grow(backend, device, queries):
    for keys in (530, 641, 768):
        check(*make(device, queries, keys, 64, batch=(2,), heads=(4, 1)), causal=True)


def test_packed_sequences_keep_their_own_groups(backend, device):
    lengths = [1, 127, 0, 129, 2, 130]
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    q, k, v = make(device, sum(lengths), sum(lengths), 64, batch=(), heads=(2, 2))
    out, _ = check(q, k, v, starts, starts, 130, 130)
    k[128:257] = v[128:257] = math.nan
    again = sparsetile.attention_varlen(q, k, v, starts, starts, 130, 130, precision="int8")
    assert torch.equal(again[:128], out[:128]) and torch.equal(again[257:], out[257:])
    assert again[128:257].isnan().all()


@pytest.mark.parametrize("floats", [False, True])
def test_padded_keys_reach_no_result(backend, device, floats):
    q, k, v = make(device, 40, 200, 64, batch=(2,))
    valid = torch.arange(200, device=device) >= torch.tensor([[140], [3]], device=device)
    bias = (torch.randn_like(valid, dtype=q.dtype).where(valid, -math.inf) if floats else valid)[:, None, None]
    out, _ = check(q, k, v, bias=bias)
    k[~valid] = v[~valid] = math.nan
    assert torch.equal(sparsetile.attention(q, k, v, bias=bias, precision="int8"), out)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_values_that_are_not_finite_give_nan(backend, device, value):
    q, k, v = make(device, 20, 20, 64, batch=(3,))
    q[0, 5, :, 7] = k[1, 5, :, 7] = v[2, 5, :, 7] = value
    out = sparsetile.attention(q, k, v, precision="int8")
    assert out[0, 5].isnan().all() and out[0, 6:].isfinite().all()
    assert out[1].isnan().all() and out[2, :, :, 7].isnan().all()


def test_the_largest_inputs_give_results_within_the_range_of_v(backend, device):
    q, k, v = make(device, 20, 150, 64)
    out = sparsetile.attention(q.sign() * 65504, k.sign() * 65504, v.sigmoid() + 1, precision="int8")
    assert ((out >= 1) & (out <= 2)).all()


def test_strided_channels(backend, device):
    q, k, v = make(device, 40, 150, 160)
    check(q[..., ::2], k[..., 1::2], v[..., 3:67])


@pytest.mark.parametrize(
    ("dim", "dtype", "feature"), [(64, torch.float32, "float32 inputs"), (264, torch.float16, "head dims above 256")]
)
def test_refusals_name_the_feature(backend, device, dim, dtype, feature):
    with pytest.raises(ValueError, match=feature):
        sparsetile.attention(*make(device, 4, 4, dim, dtype=dtype), precision="int8")


@pytest.mark.parametrize("seed", [0, 1, 2, *[pytest.param(s, marks=pytest.mark.exhaustive) for s in range(3, 24)]])
def test_random_call(backend, device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    lengths = [[rng.randint(1, 300) for _ in range(2)] for _ in "qk"]
    longest, dims = [max(side) for side in lengths], rng.choice([(16, 16), (5, 40), (72, 24), (64, 64)])
    if rng.random() < 0.5:
        packing, tensors = (), make(device, *longest, *dims, batch=(2,))
    else:
        packing = *[torch.tensor([0, *accumulate(side)], device=device) for side in lengths], *longest
        tensors = make(device, *[sum(side) + 2 for side in lengths], *dims, batch=())
    options = random_options(rng, 2, 2, *longest, device)
    if rng.random() < 0.5:
        bias = torch.randn(rng.choice([1, 2]), 1, 1, rng.choice([1, longest[1], longest[1]]), device=device).half()
        options["bias"] = bias if rng.random() < 0.5 else bias > -1
    check(*tensors, *packing, **options)
