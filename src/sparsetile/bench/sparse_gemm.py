"""The benchmark of the 2:4 GEMM, beside dense cuBLAS and cuSPARSELt."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

import sparsetile
from sparsetile.bench.limits import Gemm, Limits, Work, dense_gemm, dtype_name, has_fp8, random_matrix
from sparsetile.bench.results import Record, Report, Status
from sparsetile.bench.runner import NEEDS_A_GPU, CheckFailedError, Job, Trial
from sparsetile.bench.timing import Call

Size = tuple[int, ...]
"""Rows of the sparse matrix, tokens, and the length of each sum."""

FAMILIES = ("dense", "cusparselt")
DISTRIBUTIONS = ("nvidia-cusparselt-cu12", "nvidia-cusparselt-cu13")
CUSPARSELT = "cuSPARSELt default"
DTYPES = ("fp16", "bf16", "int8", "fp8")
LAYOUTS = ("linear", "row-major", "column-major")
_TOLERANCES = {torch.float16: 3e-3, torch.bfloat16: 2e-2, torch.float8_e4m3fn: 3e-2, torch.int8: 0.0}
_LAUNCH_MS = 0.005  # A GEMM with less work than this is mostly the launch.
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
        """Sparse work counts the multiplications by kept values, and the compressed bytes."""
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


Peer = Callable[[Problem], tuple[Gemm, bool]]
"""Gives the call to time, and whether its result is (tokens, rows)."""


def dense_name(device: torch.device) -> str:
    return "dense cuBLAS" if device.type == "cuda" else "dense PyTorch"


def _dense(problem: Problem) -> tuple[Gemm, bool]:
    # PyTorch's int8 GEMM wants more than 16 rows on its left.
    if problem.case.layout == "linear" and problem.case.dtype != torch.int8:
        return dense_gemm(problem.x, problem.dense.T), True
    return dense_gemm(problem.dense, problem.b), False


def _cusparselt(problem: Problem, searched: bool) -> tuple[Gemm, bool]:
    """It writes (rows, tokens) whatever the case's layout, which spares it a transposition."""
    case, compressed = problem.case, torch._cslt_compress(problem.dense)
    out_dtype = None if case.out_dtype == case.dtype else case.out_dtype
    gemm = partial(torch._cslt_sparse_mm, compressed, problem.b, out_dtype=out_dtype)
    if searched:
        search = torch._C._cusparselt.mm_search  # type: ignore[attr-defined]
        algorithm, splits, mode, _ = search(compressed, problem.b, None, None, out_dtype, False)
        gemm = partial(gemm, alg_id=algorithm, split_k=splits, split_k_mode=mode)
    return gemm, False


def find_peers(families: Sequence[str], device: torch.device) -> tuple[dict[str, Peer], dict[str, str]]:
    """The peers that are here, and why the others are not."""
    peers: dict[str, Peer] = {dense_name(device): _dense} if "dense" in families else {}
    if "cusparselt" not in families:
        return peers, {}
    if device.type != "cuda":
        return peers, {"cuSPARSELt": NEEDS_A_GPU}
    if not torch.backends.cusparselt.is_available():
        return peers, {"cuSPARSELt": "is not in this build of PyTorch"}
    peers[CUSPARSELT] = partial(_cusparselt, searched=False)
    peers["cuSPARSELt searched"] = partial(_cusparselt, searched=True)
    return peers, {}


def _ours(problem: Problem) -> tuple[Gemm, bool]:
    return problem.ours, problem.case.layout == "linear"


def _trial(case: Case, device: torch.device, peers: Mapping[str, Peer]) -> Trial:
    problem = Problem(case, device)

    def checked(build: Peer) -> Call:
        gemm, by_token = build(problem)
        problem.check(gemm(), by_token)
        return gemm

    rivals = {name: partial(checked, peer) for name, peer in peers.items()}
    return Trial(case.work(sparse=True), partial(checked, _ours), rivals)


def make_jobs(cases: Sequence[Case], device: torch.device, peers: Mapping[str, Peer]) -> list[Job]:
    return [Job(case.parameters(), [partial(_trial, case, device, peers)]) for case in cases]


def _expectation(case: Case, limits: Limits, backend: str) -> str:
    if backend == "torch":
        return "the torch back end expands the weight, so expect no gain from sparsity"
    sparse, dense_ms = case.work(sparse=True), limits.least_ms(case.work(sparse=False))
    if dense_ms < _LAUNCH_MS:
        return "bound by the launch, so expect no gain"
    least_ms = limits.least_ms(sparse)
    bound = "memory" if limits.least_ms(Work(0, sparse.bytes, sparse.dtype)) == least_ms else "arithmetic"
    return f"bound by {bound}, so expect at most {dense_ms / least_ms:.2f}x"


def verdict(case: Case, row: Record, limits: Limits) -> str:
    """One line on what bounds a measured case, the gain to expect, and the gain found."""
    parts = [_expectation(case, limits, row["backend"])]
    if gain := row.get(f"{dense_name(limits.device)} over ours"):
        parts.append(f"got {gain:.2f}x" + (", dense wins" if gain < 1 else ""))
    if host_us := row.get(f"{CUSPARSELT} host_us"):
        parts.append(f"eager cuSPARSELt {max(host_us, row[f'{CUSPARSELT} ms'] * 1e3):.0f} us")
    return f"{'x'.join(map(str, case.size))} {dtype_name(case.dtype)} {case.layout}: {'; '.join(parts)}"


def verdicts(cases: Sequence[Case], report: Report) -> list[str]:
    pairs = zip(cases, report.rows, strict=False)
    return [verdict(case, row, report.limits) for case, row in pairs if row["status"] == Status.OK]
