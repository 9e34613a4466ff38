"""PyTorch's dense matrix products, in every type that a benchmark multiplies."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Product = Callable[[], Tensor]


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def random_matrix(rows: int, columns: int, dtype: torch.dtype, device: torch.device, seed: int = 0) -> Tensor:
    values = torch.randn(rows, columns, device=device, generator=torch.Generator(device).manual_seed(seed))
    return (values.mul_(3).round_() if dtype == torch.int8 else values).to(dtype)


def dense_product(a: Tensor, b: Tensor) -> Product:
    """`a @ b`. A GPU's 8-bit kernels need `a` row-major and `b` column-major, so any copy is part of the call."""
    if a.element_size() > 1:
        return partial(torch.mm, a, b)
    if not a.is_cuda:
        return partial(torch.mm, a.float(), b.float())
    if a.dtype == torch.int8:
        return lambda: torch._int_mm(a.contiguous(), b.T.contiguous().T)
    one = torch.ones((), device=a.device)
    scaled = partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.float16, use_fast_accum=True)
    return lambda: scaled(a.contiguous(), b.T.contiguous().T)
