"""A case's random operands, and the check of a result."""

from functools import cached_property

import torch
from torch import Tensor

import sparsetile
from sparsetile.bench.products import random_matrix
from sparsetile.bench.runner import CheckFailedError
from sparsetile.bench.sparse_gemm.cases import Case
from sparsetile.ops.sparse24.call import Call
from sparsetile.runtime.backends import forced_backend

_TOLERANCES = {torch.float16: 3e-3, torch.bfloat16: 2e-2, torch.float8_e4m3fn: 3e-2, torch.int8: 0.0}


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
