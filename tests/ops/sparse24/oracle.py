"""Random operands, and the GEMM in float64."""

import torch
from torch.nn import functional

F16, BF16, INT8, FP8 = DTYPES = torch.float16, torch.bfloat16, torch.int8, torch.float8_e4m3fn
ACTIVATIONS = {
    None: lambda y: y,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda y: functional.gelu(y, approximate="tanh"),
    "silu": functional.silu,
}
_PATTERNS = torch.tensor([[n >> i & 1 for i in range(4)] for n in range(16) if n.bit_count() <= 2])


def draw(*shape, dtype=F16, device="cpu", offset=0):
    """`offset` is the mean of floats."""
    return (torch.randint(-128, 128, shape) if dtype == INT8 else torch.randn(shape) + offset).to(dtype).to(device)


def draw_2_4(rows, columns, dtype=F16, device="cpu", offset=0):
    """Each group has its own pattern, and some have fewer than two non-zeros."""
    keep = _PATTERNS[torch.randint(len(_PATTERNS), (rows, (columns + 3) // 4))].flatten(1)[:, :columns]
    return torch.where(keep.bool(), draw(rows, columns, dtype=dtype, offset=offset).float(), 0).to(dtype).to(device)


def same(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(a.double(), b.double())


def linear(x, weight, bias=None, x_scale=None, weight_scale=None, activation=None):
    y = x.double() @ weight.double().T
    y = y if x_scale is None else y * x_scale.double().reshape(*x.shape[:-1], 1)
    y = y if weight_scale is None else y * weight_scale.double().flatten()
    return ACTIVATIONS[activation](y if bias is None else y + bias.double())


def assert_matches(got, expected, sums=2e-5):
    """Within one rounding of each element, plus the share `sums` of the largest for the error of summing."""
    assert got.shape == expected.shape
    if not got.is_floating_point():
        assert torch.equal(got.double(), expected)
    elif got.numel():
        floor = sums * expected.abs().max().item() + 1e-7
        torch.testing.assert_close(got.double(), expected, rtol=torch.finfo(got.dtype).eps, atol=floor)


def summing_error(dtype):
    return 2e-3 if dtype == FP8 else 2e-5
