"""`sparsetile bench sparse-gemm`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import torch

from sparsetile.bench.results import Report
from sparsetile.cli.benchmarking import Benchmark, bench_device
from sparsetile.cli.options import Reporting, listed, option_groups, parse_choices, parse_shapes, torch_dtype

if TYPE_CHECKING:
    from sparsetile.bench.sparse_gemm.cases import Case

_DTYPES = ("fp16", "bf16", "int8", "fp8")
_LAYOUTS = ("linear", "row-major", "column-major")


@dataclass
class Products:
    sizes: Annotated[str | None, listed("ROWSxTOKENSxK, such as 14336x16x4096. The sparse matrix is ROWS x K.")] = None
    dtype: Annotated[str | None, listed("Any of fp16, bf16, int8 and fp8.")] = None
    layout: Annotated[str | None, listed("linear for x @ W.T; row-major or column-major for B in A @ B.")] = None

    def cases(self, device: torch.device) -> list["Case"]:
        from sparsetile.bench.sparse_gemm.cases import build_cases

        sizes = parse_shapes("--sizes", self.sizes, "ROWS", "TOKENS", "K")
        dtypes = parse_choices("--dtype", self.dtype, _DTYPES)
        layouts = parse_choices("--layout", self.layout, _LAYOUTS)
        return build_cases(device, sizes, [torch_dtype(name) for name in dtypes], layouts)


@option_groups
def sparse_gemm(products: Products, reporting: Reporting) -> Benchmark:
    """The 2:4 product, beside dense and cuSPARSELt."""
    from sparsetile.bench.sparse_gemm.jobs import make_jobs
    from sparsetile.bench.sparse_gemm.peers import DISTRIBUTIONS, FAMILIES, find_peers
    from sparsetile.bench.sparse_gemm.verdicts import verdict

    device = bench_device()
    cases = products.cases(device)
    peers, absent = find_peers(reporting.families(FAMILIES, FAMILIES), device)

    def verdicts(report: Report) -> list[str]:
        lines = (verdict(case, row, report.limits) for case, row in zip(cases, report.rows, strict=False))
        return [line for line in lines if line]

    report = Report.empty("2:4 sparse product", device, DISTRIBUTIONS, absent)
    return Benchmark(make_jobs(cases, device, peers), report, reporting, remarks=verdicts)
