"""`sparsetile bench sparse-gemm` and `sparsetile tune`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import torch
import typer

from sparsetile.bench.results import Report, describe
from sparsetile.cli.benchmarking import Benchmark, bench_device
from sparsetile.cli.options import Reporting, listed, option_groups, parse_list, torch_dtype
from sparsetile.runtime import cache

if TYPE_CHECKING:
    from sparsetile.bench.sparse_gemm.problem import Case

_DTYPES = ("fp16", "bf16", "int8", "fp8")
_LAYOUTS = ("linear", "row-major", "column-major")


def _size(text: str) -> tuple[int, int, int]:
    rows, tokens, k = map(int, text.lower().split("x"))
    return rows, tokens, k


@dataclass
class Products:
    sizes: Annotated[str | None, listed("ROWSxTOKENSxK, such as 14336x16x4096. The sparse matrix is ROWS x K.")] = None
    dtype: Annotated[str | None, listed("Any of fp16, bf16, int8 and fp8.")] = None
    layout: Annotated[str | None, listed("linear for x @ W.T; row-major or column-major for B in A @ B.")] = None

    def cases(self, device: torch.device) -> list["Case"]:
        from sparsetile.bench.sparse_gemm.problem import build_cases

        want = "ROWSxTOKENSxK, each from 1 to 2**30"
        sizes = parse_list("--sizes", self.sizes, _size, lambda size: all(0 < n <= 2**30 for n in size), want)
        dtypes = parse_list("--dtype", self.dtype, str, _DTYPES.__contains__, ", ".join(_DTYPES))
        layouts = parse_list("--layout", self.layout, str, _LAYOUTS.__contains__, ", ".join(_LAYOUTS))
        return build_cases(device, sizes, [torch_dtype(name) for name in dtypes], layouts)


@option_groups
def sparse_gemm(products: Products, reporting: Reporting) -> Benchmark:
    """The 2:4 product, beside dense and cuSPARSELt."""
    from sparsetile.bench.sparse_gemm.jobs import make_job, verdict
    from sparsetile.bench.sparse_gemm.peers import DISTRIBUTIONS, FAMILIES, find_peers

    device = bench_device()
    cases, names = products.cases(device), reporting.peer_names()
    peers, absent = find_peers(FAMILIES if names is None else names, device)

    def verdicts(report: Report) -> list[str]:
        lines = (verdict(case, row, report.limits) for case, row in zip(cases, report.rows, strict=False))
        return [line for line in lines if line]

    report = Report.empty("2:4 sparse product", device, DISTRIBUTIONS, absent)
    return Benchmark([make_job(case, device, peers) for case in cases], report, reporting, remarks=verdicts)


@dataclass
class Keeping:
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the times, and keep nothing.")] = False


@option_groups
def tune(products: Products, keeping: Keeping) -> None:
    """Find the fastest tiling of 2:4 products on this card, and keep it in the cache."""
    from sparsetile.bench.sparse_gemm.search import search

    device = bench_device()
    cases = products.cases(device)
    if device.type != "cuda":
        raise ValueError("tuning needs a CUDA card, and none was found; `sparsetile doctor` says more")
    if not keeping.dry_run and cache.writable_directory() is None:
        raise ValueError(f"the winners could not be kept: {cache.describe()}")
    for case in cases:
        found = search(case, device, keep=not keeping.dry_run)
        print(f"{describe(case.parameters())}, on the {found.backend} back end")
        for tiling, ms in sorted(found.ms.items(), key=lambda entry: entry[1]):
            marks = " default" * (tiling == found.default) + " kept" * (tiling == found.winner and not keeping.dry_run)
            print(f"  {tiling!s:<22}{ms * 1e3:9.1f} us{marks}", flush=True)
