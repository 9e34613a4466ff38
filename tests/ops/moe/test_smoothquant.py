"""The results of `moe_smoothquant`, on every back end."""

import random

import pytest
import torch

from sparsetile import moe_smoothquant, use_backend
from tests.ops.moe.oracle import FP8, INT8, assert_quantized, routed, same_bytes
from tests.poison import poison_free_memory

both_types = pytest.mark.parametrize("dtype", [INT8, FP8], ids=["int8", "fp8"])
# The interpreter computes with NumPy, which remarks on the NaN and infinities that some tests feed it.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def usable(dtype, backend, device):
    """Triton's interpreter has no bfloat16, and float32 has the same range."""
    return torch.float32 if (dtype, backend, device.type) == (torch.bfloat16, "portable", "cpu") else dtype


def one_row(values, device, dtype=INT8):
    x = torch.tensor([values], dtype=torch.float32, device=device)
    return moe_smoothquant(x, torch.ones_like(x), x.new_zeros(1, 1, dtype=torch.int32), dtype=dtype)


@both_types
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("hidden", [1096, 1095])
def test_matches_the_formula(backend, device, source, dtype, hidden):
    inputs = routed(9, hidden, 4, 3, device, usable(source, backend, device))
    copies = [tensor.clone() for tensor in inputs]
    poison_free_memory(device)
    assert_quantized(moe_smoothquant(*inputs, dtype=dtype), *inputs, dtype)
    assert same_bytes(inputs, copies)


def test_int8_rounds_to_nearest_even(backend, device):
    q, scales = one_row([127, 0.75, -0.75, 2.5, 3.5], device)
    assert q.tolist() == [[127, 1, -1, 2, 4]] and scales.tolist() == [1.0]


def test_fp8_rounds_once_to_nearest_even(backend, device):
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (codes[1:] + codes[:-1]) / 2
    values = torch.cat([codes, ties, ties.nextafter(codes[1:]), ties.nextafter(codes[:-1])])
    values = torch.cat([values, -values])
    q, scales = one_row(values.tolist(), device, FP8)
    assert same_bytes([q[0].cpu()], [values.to(FP8)]) and scales.tolist() == [1.0]


@both_types
def test_zero_and_tiny_rows_give_zeros(backend, device, dtype):
    x = torch.tensor([0.0, 1.0, 1e-38, 1e-35], device=device)[:, None].repeat(1, 1096)
    x = x.to(usable(torch.bfloat16, backend, device))
    smooth = torch.tensor([1.0, 0.0], device=device)[:, None].repeat(1, 1096)
    ids = torch.tensor([[0], [1], [0], [0]], dtype=torch.int32, device=device)
    q, scales = moe_smoothquant(x, smooth, ids, dtype=dtype)
    assert not q[:3].float().any() and not scales[:3].any()
    assert_quantized((q[3:], scales[3:]), x[3:], smooth, ids[3:], dtype)


@pytest.mark.parametrize(
    ("ids", "kind"),
    [([[0, -1], [-1, -1], [4, 2]], torch.int32), ([[0, 2**32], [-(2**63), 2**32 + 1], [4, 2]], torch.int64)],
)
def test_invalid_ids_give_zeros(backend, device, ids, kind):
    x, smooth, _ = routed(3, 1096, 4, 2, device)
    x[1] = torch.nan
    ids = torch.tensor(ids, dtype=kind, device=device)
    out = x.new_ones(6, 1096, dtype=INT8), smooth.new_ones(6)
    assert_quantized(moe_smoothquant(x, smooth, ids, out=out), x, smooth, ids)
    assert out[1].ne(0).tolist() == [True, False, False, False, False, True]


@both_types
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_token_shows_in_its_scales_and_spares_the_others(backend, device, dtype, poison):
    x, smooth, _ = routed(2, 1095, 3, 2, device)
    x[0, 700] = poison
    ids = torch.tensor([[0, 0], [1, 2]], dtype=torch.int32, device=device)
    q, scales = moe_smoothquant(x, smooth, ids, dtype=dtype)
    assert not scales[::2].isfinite().any() and not q[::2].float().any()
    assert_quantized((q[1::2], scales[1::2]), x[1:], smooth, ids[1:], dtype)


def check_strided(device, tokens, hidden, stride, offset=0, dtype=INT8, experts=4, topk=2):
    """x's gaps hold NaN, and q's a pattern that must survive."""
    values, smooth, ids = routed(tokens, hidden, experts, topk, device)
    ids[::5] -= 1
    x = values.new_full((tokens * stride + offset,), torch.nan)[offset:].view(tokens, stride)[:, :hidden].copy_(values)
    buffer = x.new_full((topk * tokens * stride + offset + 32,), 0x55, dtype=INT8)
    q = buffer[offset:-32].view(-1, stride)[:, :hidden]
    out = q.view(dtype), smooth.new_empty(topk * tokens)
    result = moe_smoothquant(x, smooth, ids, dtype=dtype, out=out)
    assert result[0] is out[0] and result[1] is out[1]
    assert_quantized(result, x, smooth, ids, dtype)
    q.fill_(0x55)
    assert (buffer == 0x55).all()


@pytest.mark.parametrize(
    "shape", [(99, 13, 13), (22, 255, 256), (33, 313, 1000), (3, 17134, 17134), (5, 1, 1), (4, 1096, 1104)], ids=str
)
def test_row_strides_leave_the_gaps_alone(backend, device, shape):
    check_strided(device, *shape)


def test_random_offsets_and_routings(backend, device):
    draw = random.Random(0)
    for _ in range(12):
        hidden = draw.choice([13, 1095, 1096])
        shape = draw.randint(1, 12), hidden, hidden + draw.randint(0, 17), draw.randint(0, 17)
        check_strided(device, *shape, draw.choice([INT8, FP8]), experts=draw.randint(1, 9), topk=draw.randint(1, 4))


def test_any_layout_gives_the_same_bytes(backend, device):
    x, smooth, ids = routed(5, 1096, 4, 3, device)
    want = moe_smoothquant(x, smooth, ids)
    assert same_bytes(moe_smoothquant(x, smooth.flatten(), ids), want)
    out = x.new_empty(1096, 15, dtype=INT8).T, smooth.new_empty(15, 2)[:, 0]
    moe_smoothquant(*(tensor.T.contiguous().T for tensor in (x, smooth, ids)), out=out)
    assert same_bytes([tensor.contiguous() for tensor in out], want)
    repeated = x[:1].expand(5, -1)
    assert_quantized(moe_smoothquant(repeated, smooth, ids), repeated, smooth, ids)


def test_experts_without_tokens(backend, device):
    x, smooth, _ = routed(8, 1096, 4, 1, device)
    ids = torch.tensor([0, 2, 2, 0, 2, 2, 0, 2], dtype=torch.int32, device=device)[:, None]
    assert_quantized(moe_smoothquant(x, smooth, ids), x, smooth, ids)


@both_types
@pytest.mark.parametrize("sizes", [(0, 8, 4, 2), (3, 0, 4, 2), (3, 8, 0, 2), (3, 8, 4, 0)], ids=str)
def test_empty_sizes(backend, device, dtype, sizes):
    tokens, hidden, experts, topk = sizes
    x, smooth = torch.ones(tokens, hidden, device=device), torch.ones(experts, hidden, device=device)
    q, scales = moe_smoothquant(x, smooth, x.new_zeros(tokens, topk, dtype=torch.int64), dtype=dtype)
    assert (q.shape, scales.shape) == ((topk * tokens, hidden), (topk * tokens,))
    assert not q.float().any() and not scales.any()


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [1096, 1095])
@pytest.mark.parametrize("experts", [1, 300])
def test_long_runs_of_rows_match_and_repeat(backend, device, hidden, experts):
    """Half of the slots go to one expert, so that a block's pipeline of rows wraps many times."""
    x, smooth, ids = routed(3001, hidden, experts, 4, device)
    ids[:, ::2], ids[::7, 1] = 0, experts
    first = moe_smoothquant(x, smooth, ids)
    assert_quantized(first, x, smooth, ids)
    assert all(same_bytes(moe_smoothquant(x, smooth, ids), first) for _ in range(50))


@pytest.mark.gpu
@pytest.mark.parametrize("source", [torch.float16, torch.float32], ids=str)
def test_a_long_call_that_ends_in_padding(backend, device, source):
    """The blocks that release `smooth` from L2 then have no slot."""
    x, smooth, ids = routed(4000, 1096, 64, 4, device)
    x, ids[3000:] = x.to(source), -1
    assert_quantized(moe_smoothquant(x, smooth, ids), x, smooth, ids)


@pytest.mark.parametrize("backend", [pytest.param("hopper", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(
    ("hidden", "stride", "experts", "dtype"),
    [(1, 1, 2, INT8), (1025, 1027, 56, FP8), (1154, 1155, 9, INT8), (2056, 2064, 50, FP8), (8191, 8191, 3, INT8)],
    ids=str,
)
def test_many_tokens_of_few_experts(backend, device, hidden, stride, experts, dtype):
    """These keep `smooth` in a cluster's shared memory."""
    check_strided(device, 1100, hidden, stride, 0 if stride % 8 == 0 else 3, dtype, experts)


@pytest.mark.parametrize("backend", [pytest.param("hopper", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(("source", "hidden"), [(torch.float32, 4096), (torch.bfloat16, 4096), (torch.float32, 4095)])
def test_both_hopper_kernels_give_the_same_bits(backend, device, source, hidden):
    x, smooth, ids = routed(1500, hidden, 32, 5, device, source)
    x[0], x[1], x[2, 3000], x[3, 5], ids = 0, 1e-38, torch.nan, torch.inf, ids.long()
    ids[4], ids[5, 1] = -1, 2**32
    many, few = moe_smoothquant(x, smooth, ids), moe_smoothquant(x[:500], smooth, ids[:500])
    for ours, expected in zip(many, few, strict=True):
        torch.testing.assert_close(
            ours.unflatten(0, (5, -1))[:, :500].flatten(0, 1), expected, rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.gpu
def test_rows_too_long_for_the_hopper_kernel(device):
    inputs = routed(3, 40001, 4, 2, device)
    assert_quantized(moe_smoothquant(*inputs), *inputs)
    with use_backend("hopper"), pytest.raises(ValueError, match="hopper back end was forced"):
        moe_smoothquant(*inputs)


@pytest.mark.large
@pytest.mark.parametrize("backend", ["portable", "hopper"], indirect=True)
@pytest.mark.parametrize("experts", [32, 256])
def test_more_than_2_31_output_values(backend, device, experts):
    x = torch.randn(65537, 4096, dtype=torch.float16, device=device)
    _, smooth, _ = routed(1, 4096, experts, 8, device)
    ids = torch.randint(experts, (65537, 8), dtype=torch.int32, device=device)
    q, scales = moe_smoothquant(x, smooth, ids)
    solo = moe_smoothquant(x[-1:], smooth, ids[-1:])
    assert_quantized(solo, x[-1:], smooth, ids[-1:])
    assert torch.equal(q[65536::65537], solo[0]) and torch.equal(scales[65536::65537], solo[1])
