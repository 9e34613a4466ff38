"""`quantize.quantize_rows` in one kernel, for the tokens that enter an 8-bit `SparseLinear`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.sparse24.cuda.launch import TYPE_CODES, has_aligned_lines
from sparsetile.runtime import driver
from sparsetile.runtime.compiler import Program
from sparsetile.runtime.kernel import Kernel

_THREADS = 256


def can_read(x: Tensor) -> bool:
    return x.shape[1] % 8 == 0 and has_aligned_lines(x, 1)


@functools.cache
def kernel(source: torch.dtype, target: torch.dtype) -> Kernel:
    macros = ("SOURCE", TYPE_CODES[source]), ("TARGET", TYPE_CODES[target]), ("THREADS", _THREADS)
    return Kernel(Program(Path(__file__).with_name("quantizer.cu"), macros), "sparsetile_quantize_rows", _THREADS)


class Quantizer(NamedTuple):
    """A launch without its addresses. It serves any x with the same strides and alignment."""

    kernel: Kernel
    device: int
    tokens: int
    columns: int
    stride_bytes: int
    dtype: torch.dtype

    def run(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The quantised tokens and their scales."""
        _, _, tokens, columns, _, dtype = self
        q, scales = x.new_empty(tokens, columns, dtype=dtype), x.new_empty(tokens, dtype=torch.float32)
        _bound(self, x.data_ptr(), q.data_ptr(), scales.data_ptr())()
        return q, scales


def prepare(x: Tensor, dtype: torch.dtype) -> Quantizer:
    tokens, columns = x.shape
    return Quantizer(kernel(x.dtype, dtype), x.get_device(), tokens, columns, x.stride(0) * x.element_size(), dtype)


@functools.lru_cache(maxsize=1024)
def _bound(plan: Quantizer, x: int, q: int, scales: int) -> Callable[[], None]:
    values = {"x": x, "q": q, "scales": scales, "x_stride": plan.stride_bytes, "octets": plan.columns // 8}
    with driver.on_device(plan.device):
        return plan.kernel.bind(plan.device, plan.tokens, values)
