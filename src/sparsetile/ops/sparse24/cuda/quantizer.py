"""`quantize.quantize_rows` in one kernel, for the tokens that enter an 8-bit `SparseLinear`."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from sparsetile.ops.sparse24.cuda.launch import TYPE_CODES, has_aligned_lines
from sparsetile.runtime.compiler import Program
from sparsetile.runtime.kernel import Kernel

_THREADS = 256


def can_read(x: Tensor) -> bool:
    return x.shape[1] % 8 == 0 and has_aligned_lines(x, 1)


@functools.cache
def kernel(source: torch.dtype, target: torch.dtype) -> Kernel:
    macros = ("SOURCE", TYPE_CODES[source]), ("TARGET", TYPE_CODES[target]), ("THREADS", _THREADS)
    return Kernel(Program(Path(__file__).with_name("quantizer.cu"), macros), "quantize_rows", _THREADS)


def quantize_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    tokens, columns = x.shape
    q, scales = x.new_empty((tokens, columns), dtype=dtype), x.new_empty(tokens, dtype=torch.float32)
    pointers = {"x": x.data_ptr(), "q": q.data_ptr(), "scales": scales.data_ptr()}
    sizes = {"x_stride": x.stride(0) * x.element_size(), "octets": columns // 8}
    kernel(x.dtype, dtype).launch(x.get_device(), tokens, pointers | sizes)
    return q, scales
