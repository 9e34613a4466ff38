"""What bounds a 2:4 product, and so what its result means."""

from sparsetile.bench.limits import Limits, Work
from sparsetile.bench.results import Row
from sparsetile.bench.sparse_gemm.cases import Case
from sparsetile.bench.sparse_gemm.peers import CUSPARSELT, dense_name

_LAUNCH_MS = 0.005  # A product with less work than this is mostly the launch.


def _expectation(case: Case, limits: Limits, backend: str) -> str:
    if backend == "torch":
        return "the torch back end expands the weight, so expect no gain from sparsity"
    sparse, dense_ms = case.work(sparse=True), limits.least_ms(case.work(sparse=False))
    if dense_ms < _LAUNCH_MS:
        return "bound by the launch, so expect no gain"
    least_ms = limits.least_ms(sparse)
    bound = "memory" if limits.least_ms(Work(0, sparse.bytes, sparse.dtype)) == least_ms else "arithmetic"
    return f"bound by {bound}, so expect at most {dense_ms / least_ms:.2f}x"


def verdict(case: Case, row: Row, limits: Limits) -> str | None:
    """One line on what bounds the case, the gain to expect, and the gain found."""
    found = row.measurement
    if found is None:
        return None
    parts = [_expectation(case, limits, found.backend)]
    if dense := found.peers.get(dense_name(limits.device)):
        gain = dense.ms / found.ours.ms
        parts.append(f"got {gain:.2f}x" + (", dense wins" if gain < 1 else ""))
    if (vendor := found.peers.get(CUSPARSELT)) and vendor.host_us:
        parts.append(f"eager cuSPARSELt {max(vendor.host_us, vendor.ms * 1e3):.0f} us")
    values = case.parameters()
    return f"{'x'.join(map(str, case.size))} {values['dtype']} {case.layout}: {'; '.join(parts)}"
