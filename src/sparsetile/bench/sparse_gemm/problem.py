"""The cases, their random operands, and the check of a result."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

import sparsetile
from sparsetile.bench.limits import Work, dtype_name
from sparsetile.bench.products import has_fp8, random_matrix
from sparsetile.bench.results import Record
from sparsetile.bench.runner import CheckFailedError
from sparsetile.ops.sparse24.call import Call
from sparsetile.runtime.backends import forced_backend

Size = tuple[int, int, int]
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
_TOLERANCES = {torch.float16: 3e-3, torch.bfloat16: 2e-2, torch.float8_e4m3fn: 3e-2, torch.int8: 0.0}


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


class Problem:
    def __init__(self, case: Case, device: torch.device) -> None:
        rows, tokens, k = case.size
        self.case, self.device = case, device
        self.dense = sparsetile.prune_2_4(random_matrix(rows, k, case.dtype, device), inplace=True)
        self.sparse = sparsetile.compress_2_4(self.dense)
        if case.layout == "row-major":
            self.x = random_matrix(k, tokens, case.dtype, device, seed=1).T
        else:
            self.x = random_matrix(tokens, k, case.dtype, device, seed=1)
        self.b = self.x.T

    def ours(self) -> Tensor:
        if self.case.layout == "linear":
            return sparsetile.sparse_linear(self.x, self.sparse, out_dtype=self.case.out_dtype)
        return sparsetile.sparse_matmul(self.sparse, self.b, out_dtype=self.case.out_dtype)

    def call(self) -> Call:
        """What `ours` hands to a back end."""
        case = self.case
        call = Call(self.x, None, None, self.sparse._packed, None, None, case.size[0], case.dtype, case.out_dtype)
        return call._replace(transposed=case.layout != "linear", backend=forced_backend())

    @cached_property
    def _expected(self) -> Tensor:
        return self.dense.float() @ self.b.float()

    def check(self, result: Tensor, by_token: bool) -> None:
        """Compares every element. `by_token` says that the result is (tokens, rows)."""
        expected = self._expected
        allowed = _TOLERANCES[self.case.dtype] * (expected.abs() + expected.square().mean().sqrt())
        wrong = ~(((result.T if by_token else result).float() - expected).abs() <= allowed)
        if wrong.any():
            row, token = divmod(int(wrong.flatten().byte().argmax()), wrong.shape[1])
            count = int(wrong.sum())
            raise CheckFailedError(f"{count} of {wrong.numel()} values differ, the first in row {row}, token {token}")
