"""What the hardware can do, measured on a large GEMM and a large copy."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from sparsetile.bench.timing import Call, Effort, race

Gemm = Callable[[], Tensor]

# After a race an H100 is at its power limit, and a GEMM runs up to a fifth slower than it can. This rest restores the
# full rate, for about 20 calls.
_REST_SECONDS, _CALLS = 0.25, 14


@dataclass(frozen=True)
class Work:
    """What a call cannot avoid doing."""

    flops: float
    bytes: float
    dtype: torch.dtype  # of the GEMMs' operands
    tf32: bool = False  # float32 operands are rounded to TF32, which tensor cores multiply.


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def random_matrix(rows: int, columns: int, dtype: torch.dtype, device: torch.device, seed: int = 0) -> Tensor:
    values = torch.randn(rows, columns, device=device, generator=torch.Generator(device).manual_seed(seed))
    return (values.mul_(3).round_() if dtype == torch.int8 else values).to(dtype)


def dense_gemm(a: Tensor, b: Tensor) -> Gemm:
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


@contextmanager
def _fp32_gemms_in(precision: str) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        matmul.fp32_precision = previous


@dataclass
class Limits:
    """Each rate is measured when it is first needed."""

    device: torch.device
    copy_gbps: float | None = None
    matmul_tflops: dict[str, float] = field(default_factory=dict)

    def least_ms(self, work: Work) -> float:
        """The larger of the times that the work's arithmetic and its memory traffic take at these rates."""
        if self.copy_gbps is None:
            self.copy_gbps = self._measure_copy()
        return max(work.flops and work.flops / self._tflops(work) / 1e9, work.bytes / self.copy_gbps / 1e6)

    def _tflops(self, work: Work) -> float:
        name = "tf32" if work.tf32 else dtype_name(work.dtype)
        if name not in self.matmul_tflops:
            with _fp32_gemms_in("tf32" if work.tf32 else "ieee"):
                self.matmul_tflops[name] = self._measure_matmul(work.dtype)
        return self.matmul_tflops[name]

    def _ms(self, call: Call) -> float:
        call()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            time.sleep(_REST_SECONDS)
        return race({"": call}, self.device, Effort(repeats=_CALLS))[""].ms

    def _measure_matmul(self, dtype: torch.dtype) -> float:
        """Tensor cores multiply int8 and fp8 at one rate. The faster of PyTorch's two GEMMs measures it."""
        if dtype.itemsize > 1:
            return self._measure_gemm(dtype)
        return max(map(self._measure_gemm, (torch.int8, torch.float8_e4m3fn)[: 1 + has_fp8(self.device)]))

    def _measure_gemm(self, dtype: torch.dtype) -> float:
        size = 8192 if self.device.type == "cuda" else 512
        a, b = (random_matrix(size, size, dtype, self.device, seed) for seed in (0, 1))
        return 2 * size**3 / self._ms(dense_gemm(a, b.T)) / 1e9

    def _measure_copy(self) -> float:
        source = torch.randn(1 << (27 if self.device.type == "cuda" else 23), device=self.device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self._ms(lambda: target.copy_(source)) / 1e6
