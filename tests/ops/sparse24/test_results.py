"""What every back end must compute."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from sparsetile import SparseLinear, compress_2_4, sparse_linear, sparse_matmul
from tests.ops.sparse24 import oracle
from tests.ops.sparse24.oracle import BF16, DTYPES, F16, FP8, INT8, assert_matches, draw, draw_2_4, same, summing_error
from tests.poison import poison_free_memory

pytestmark = pytest.mark.usefixtures("backend")


def test_negative_zero_is_zero(device):
    weight = torch.tensor([-0.0, 1, -0.0, 2], dtype=F16, device=device).repeat(64, 32)
    assert (sparse_linear(torch.ones(3, 128, dtype=F16, device=device), compress_2_4(weight)) == 96).all()


def test_each_row_gets_its_own_bias(device):
    weight = compress_2_4(torch.tensor([1, 0, 0, 1], dtype=F16, device=device).repeat(128, 40))
    bias = torch.arange(128, dtype=F16, device=device)
    assert (sparse_linear(torch.ones(3, 160, dtype=F16, device=device), weight, bias) == 80 + bias).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_identity_gives_the_weight(dtype, device):
    weight, eye = draw_2_4(136, 272, dtype, device), torch.eye(272, device=device).to(dtype)
    assert torch.equal(sparse_linear(eye, compress_2_4(weight)).double(), weight.double().T)
    assert torch.equal(sparse_matmul(compress_2_4(weight), eye).double(), weight.double())


def test_leading_dimensions_give_a_contiguous_result(device):
    weight, x = draw_2_4(40, 128, F16, device), draw(5, 2, 128, device=device).transpose(0, 1)
    for view in (x, x[0, 0], x[:, :0], x[:1, :1, :].expand(2, 3, 128)):
        out = sparse_linear(view, compress_2_4(weight))
        assert out.is_contiguous()
        assert_matches(out, oracle.linear(view, weight))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [(1, 1, 1), (67, 3, 1027), (200, 33, 96), (264, 200, 520), (0, 3, 8), (8, 3, 0)])
def test_any_size(size, dtype, device):
    rows, tokens, columns = size
    weight, x = draw_2_4(rows, columns, dtype, device), draw(tokens, columns, dtype=dtype, device=device)
    sparse = compress_2_4(weight)
    poison_free_memory(device)
    out = sparse_linear(x, sparse)
    assert out.dtype == {INT8: torch.int32, FP8: BF16}.get(dtype, dtype)
    assert_matches(out, oracle.linear(x, weight), summing_error(dtype))


def test_views_of_x_see_nothing_around_them(device):
    weight, x = draw_2_4(72, 40, F16, device), draw(8, 40, device=device)
    for window in (lambda t: t[:8, :40], lambda t: t[1:9, 1:41], lambda t: t[:8, :80:2], lambda t: t.T[8:16, :40]):
        view = window(torch.full((96, 96), torch.nan, dtype=F16, device=device)).copy_(x)
        assert_matches(sparse_linear(view, compress_2_4(weight)), oracle.linear(x, weight))


@pytest.mark.parametrize("tokens", [5, 100])
@pytest.mark.parametrize(
    ("dtype", "activation", "out_dtype"),
    [(F16, "relu", None), (BF16, "gelu", torch.float32), (INT8, "gelu_tanh", BF16), (FP8, "silu", F16)],
)
def test_the_fused_epilogue(tokens, dtype, activation, out_dtype, device):
    weight, x = draw_2_4(136, 200, dtype, device), draw(2, tokens, 200, dtype=dtype, device=device)
    unit = 0.005 if dtype == INT8 else 0.5
    scales = {"x_scale": unit * torch.rand(2, tokens, 1), "weight_scale": unit * torch.rand(136)}
    scales = {name: scale.to(device) for name, scale in scales.items()}
    bias = draw(272, dtype=BF16 if dtype == BF16 else F16, device=device)[::2]
    out = sparse_linear(x, compress_2_4(weight), bias, **scales, activation=activation, out_dtype=out_dtype)
    assert out.dtype == (out_dtype or dtype)
    assert_matches(out, oracle.linear(x, weight, bias, **scales, activation=activation), summing_error(dtype))


@pytest.mark.parametrize("tokens", [8, 136])
def test_fp8_with_shorter_sums_and_one_scale(tokens, device):
    weight, x = draw_2_4(64, 8192, FP8, device), draw(tokens, 8192, dtype=FP8, device=device)
    half = torch.tensor(0.5, device=device)
    out = sparse_linear(x, compress_2_4(weight), weight_scale=half, out_dtype=torch.float32, fast_accum=False)
    assert_matches(out, oracle.linear(x, weight) / 2, 4e-4)


def of_mean_1(kind, *shape):
    return (torch.randn(shape) + 1 if kind == "normal" else 2 * torch.rand(shape)).to(FP8)


@pytest.mark.parametrize("kind", ["normal", "uniform"])
@pytest.mark.parametrize("columns", [14336, 53248])
@pytest.mark.parametrize("tokens", [8, 640])
def test_long_fp8_sums_of_values_with_mean_1(kind, columns, tokens, device):
    """On a GPU the many tokens take large tiles, which do not split K."""
    rows, tokens = (4096, tokens) if device.type == "cuda" else (4, 2)
    mask = torch.tensor([1, 0, 0, 1], dtype=F16, device=device).repeat(columns // 4)
    weight = (of_mean_1(kind, 64, columns).to(device).half() * mask).to(FP8)[:rows]
    x = of_mean_1(kind, tokens, columns).to(device)
    expected, copies = oracle.linear(x, weight).repeat(1, rows // len(weight)), rows // len(weight)
    sparse = compress_2_4(weight.view(torch.int8).repeat(copies, 1).view(FP8))
    layer = SparseLinear(columns, rows, False, device, FP8)
    layer.packed = sparse._packed
    loud = x.float()
    loud[:, 1] = 448  # The layer's scale is then 1, and this column's weights are 0.
    options = {"out_dtype": torch.float32}
    for out in (sparse_linear(x, sparse, **options), sparse_matmul(sparse, x.T, **options).T, layer(loud)):
        assert (out / expected - 1).abs().max() < 0.004


def test_the_longest_int8_sum_is_exact_and_a_longer_one_is_refused(device):
    weight = torch.tensor([[-128, 0, -128, 0]], dtype=INT8, device=device).repeat(1, 2**16 - 1)
    assert sparse_linear(weight, compress_2_4(weight)).item() == 2**31 - 2**15
    with pytest.raises(ValueError, match=r"alpha = 2\.0 times .* could wrap"):
        sparse_matmul(compress_2_4(weight), weight.T, alpha=2)
    assert sparse_matmul(compress_2_4(weight), weight.T, alpha=2, out_dtype=torch.float32).item() == 2**32 - 2**16
    with pytest.raises(ValueError, match="at most 262140 columns"):
        SparseLinear(270336, 1, device=device, dtype=INT8)(torch.ones(1, 270336, device=device))


def test_lazy_tensors_and_subclasses_give_their_values(device):
    weight, x, bias = draw_2_4(24, 40, F16, device), draw(3, 40, device=device), draw(24, device=device)
    sparse, scale = compress_2_4(weight), torch.rand(3, device=device)
    out = sparse_linear(torch._neg_view(x), sparse, torch._neg_view(bias), x_scale=torch._neg_view(scale))
    assert_matches(out, oracle.linear(-x, weight, -bias, -scale))
    assert same(sparse_linear(torch._efficientzerotensor(3, 40, dtype=F16, device=device), sparse, bias)[2], bias)
    assert same(sparse_linear(x, sparse, AsyncCollectiveTensor(bias)), sparse_linear(x, sparse, bias))
    around = torch.zeros(24, 3, dtype=F16, device=device)
    sparse_matmul(sparse, x.T, out=torch._neg_view(around))
    assert_matches(around, -oracle.linear(x, weight).T)
    for activation in (None, "gelu"):
        (grad,) = torch.autograd.grad(sparse_linear(x.requires_grad_(), sparse, activation=activation).sgn().sum(), x)
        assert not grad.any()


def test_scales_of_any_float_type_and_layout(device):
    weight, x = draw_2_4(24, 40, F16, device), draw(2, 3, 40, device=device)
    scales = {"x_scale": torch.rand(3, 2, device=device).T, "weight_scale": draw(24, 2, device=device)[:, :1]}
    assert_matches(sparse_linear(x, compress_2_4(weight), **scales), oracle.linear(x, weight, **scales))


def test_int8_is_exact_past_float32(device):
    weight = torch.tensor([127, 0, -128, 0], dtype=INT8, device=device).repeat(3, 1001)
    c = torch.full((3, 3), 2**25 + 1, dtype=torch.int32, device=device)
    out = sparse_matmul(compress_2_4(weight), weight.T, c=c, alpha=3, beta=-1)
    assert out.dtype == torch.int32 and (out == 3 * 1001 * (127**2 + 128**2) - 2**25 - 1).all()


@pytest.mark.parametrize(("dtype", "tokens"), [(F16, 7), (F16, 24), (F16, 200), (INT8, 200)])
@pytest.mark.parametrize("row_major", [True, False])
def test_matmul_accumulates_in_place(dtype, tokens, row_major, device):
    a, b = draw_2_4(136, 328, dtype, device), draw(328, tokens, dtype=dtype, device=device)
    b, alpha = b if row_major else b.T.contiguous().T, 1e-4 if dtype == INT8 else 0.5
    around = draw(140, tokens + 16, device=device)
    before, c = around.clone(), around[2:138, 8:-8]
    expected = alpha * a.double() @ b.double() - 2 * c.double()
    assert_matches(sparse_matmul(compress_2_4(a), b, c=c, alpha=alpha, beta=-2), expected)
    assert same(around, before)
    assert sparse_matmul(compress_2_4(a), b, c=c, alpha=alpha, beta=-2, out=c) is c
    assert_matches(c, expected)
    before[2:138, 8:-8] = c
    assert same(around, before)


@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=pytest.mark.gpu) for name in ("hopper", "portable")], indirect=True
)
def test_repeated_large_gemms(backend, device):
    """The later ones reuse a plan, and all store whole lines."""
    held = []  # so that each round has addresses of its own
    for _ in range(3):
        weight, x, bias = draw_2_4(4096, 256, F16, device), draw(2, 500, 256, device=device), draw(4096, device=device)
        sparse, scales = compress_2_4(weight), {"x_scale": torch.rand(2, 500, 1, device=device)}
        assert_matches(sparse_linear(x, sparse, bias, **scales), oracle.linear(x, weight, bias, **scales))
        b, c = draw(256, 1000, device=device), draw(4096, 1000, device=device)
        expected = weight.double() @ b.double() + 2 * c.double()
        assert_matches(sparse_matmul(sparse, b, c=c, beta=2, out=c), expected)
        held.append((sparse, x, bias, scales, b, c))


@pytest.mark.parametrize(("dtype", "out_dtype"), [(INT8, torch.int32), (F16, torch.float32)])
@pytest.mark.parametrize("row_major", [True, False])
def test_32_bit_results_in_whole_lines(dtype, out_dtype, row_major, device):
    """On a GPU the size takes large tiles. Both edges end inside a line."""
    rows, tokens = (4132, 1004) if device.type == "cuda" else (68, 12)
    a, b = draw_2_4(rows, 256, dtype, device), draw(tokens, 256, dtype=dtype, device=device).T
    around = torch.randint(-9, 9, (rows + 8, tokens + 8), dtype=out_dtype, device=device)
    around = around if row_major else around.T.contiguous().T
    before, c = around.clone(), around[4:-4, 4:-4]
    expected = a.double() @ b.double() + 2 * c.double()
    assert_matches(sparse_matmul(compress_2_4(a), b, c=c, beta=2, out=c), expected, summing_error(dtype))
    before[4:-4, 4:-4] = c
    assert torch.equal(around, before)


def test_beta_zero_does_not_read_c(device):
    a, b = draw_2_4(72, 64, F16, device), draw(64, 72, device=device)
    c = torch.full((72, 72), torch.nan, dtype=F16, device=device).T
    assert_matches(sparse_matmul(compress_2_4(a), b, c=c, out=c), a.double() @ b.double())


def test_out_may_overlap_the_inputs(device):
    a, b = draw_2_4(72, 72, F16, device), draw(72, 72, device=device)
    expected = a.double() @ b.double() + b.double().T
    assert_matches(sparse_matmul(compress_2_4(a), b, c=b.T, beta=1, out=b), expected)


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_gradients_of_x_and_bias(activation, device):
    weight, grad = draw_2_4(24, 40, F16, device), draw(2, 3, 24, device=device)
    x, bias = (draw(*shape, device=device).requires_grad_() for shape in ((2, 3, 40), (24,)))
    options = {"activation": activation}
    if activation == "gelu":
        options |= {"x_scale": torch.rand(2, 3, device=device), "weight_scale": torch.rand(24, device=device)}
    got = torch.autograd.grad(sparse_linear(x, compress_2_4(weight), bias, **options), (x, bias), grad)
    expected = torch.autograd.grad(oracle.linear(x, weight, bias, **options), (x, bias), grad.double())
    for ours, theirs in zip(got, expected, strict=True):
        assert_matches(ours, theirs.double(), 1e-3)


def test_gradients_pass_through_out(device):
    a, b = draw_2_4(24, 40, F16, device), draw(40, 7, device=device).requires_grad_()
    sparse_matmul(compress_2_4(a), b, out=torch.empty(24, 7, device=device)).sum().backward()
    assert_matches(b.grad, a.double().sum(0)[:, None].expand(40, 7))


def test_gradients_of_b_and_c(device):
    a = draw_2_4(24, 40, F16, device)
    b, c = (draw(rows, 7, device=device).requires_grad_() for rows in (40, 24))
    sparse_matmul(compress_2_4(a), b, c=c, alpha=2, beta=3).sum().backward()
    assert_matches(b.grad, 2 * a.double().sum(0)[:, None].expand(40, 7))
    assert (c.grad == 3).all()
