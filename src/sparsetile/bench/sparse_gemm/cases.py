"""The cases of the 2:4 benchmark, and the work that they stand for."""

from dataclasses import dataclass

import torch

from sparsetile.bench.limits import Work, dtype_name
from sparsetile.bench.products import has_fp8
from sparsetile.bench.results import Record

Size = tuple[int, ...]
"""Rows of the sparse matrix, tokens, and the length of each sum."""

_GPU_SIZES = [
    (3072, 3072, 10240),
    (8192, 8192, 8192),
    (14336, 2048, 4096),
    (14336, 256, 4096),
    (14336, 16, 4096),
    (4096, 16, 14336),
]
_CPU_SIZES = [(512, 512, 1024), (2048, 16, 1024)]


@dataclass(frozen=True)
class Case:
    size: Size
    dtype: torch.dtype
    layout: str  # "linear" is x @ W.T. "row-major" and "column-major" are A @ B, with B in that layout.

    @property
    def out_dtype(self) -> torch.dtype:
        return {torch.int8: torch.int32, torch.float8_e4m3fn: torch.float16}.get(self.dtype, self.dtype)

    def parameters(self) -> Record:
        rows, tokens, k = self.size
        return {"rows": rows, "tokens": tokens, "k": k, "dtype": dtype_name(self.dtype), "layout": self.layout}

    def work(self, sparse: bool) -> Work:
        """Sparse work counts the products with kept values, and the compressed bytes."""
        (rows, tokens, k), size = self.size, self.dtype.itemsize
        weight_bytes = rows * k * (size / 2 + 1 / 8 if sparse else size)
        moved = weight_bytes + tokens * (k * size + rows * self.out_dtype.itemsize)
        return Work((1 if sparse else 2) * rows * tokens * k, moved, self.dtype)


def build_cases(device: torch.device, sizes: list[Size], dtypes: list[torch.dtype], layouts: list[str]) -> list[Case]:
    """What is not given takes the suite's values. The whole suite also has its first size with a row-major B."""
    chosen = sizes or (_GPU_SIZES if device.type == "cuda" else _CPU_SIZES)
    dtypes = dtypes or [torch.float16, torch.float8_e4m3fn][: 1 + (has_fp8(device) and not sizes)]
    cases = [Case(size, dtype, layout) for dtype in dtypes for size in chosen for layout in layouts or ["linear"]]
    if not sizes and not layouts and dtypes[0].itemsize == 2:
        cases.append(Case(chosen[0], dtypes[0], "row-major"))
    return cases
