"""One way to select blocks, and the work that it stands for."""

from dataclasses import dataclass
from typing import Any

from sparsetile.bench.attention.cases import Case
from sparsetile.bench.limits import Work
from sparsetile.bench.results import Record

_SHAPE = ("batch", "length", "heads", "kv_heads", "head_dim", "dtype", "causal")


@dataclass(frozen=True)
class Selection:
    case: Case  # the dense attention that has these queries and keys
    method: str
    stride: int | None  # None for the pooled estimator
    block: int
    top_p: float | None
    top_k: int | None

    def keywords(self) -> dict[str, Any]:
        keywords = {"method": self.method, "top_p": self.top_p, "top_k": self.top_k, "causal": self.case.causal}
        return keywords | {"block_size": self.block} | ({"stride": self.stride} if self.stride else {})

    def parameters(self) -> Record:
        shape = {key: value for key, value in self.case.parameters().items() if key in _SHAPE}
        own: Record = {"block": self.block, "method": self.method, "stride": self.stride}
        return shape | own | {"top_p": self.top_p, "top_k": self.top_k}

    def work(self) -> Work:
        """One product of each visible pair of groups, one read of q and k, and the mask's bytes."""
        case, planes, blocks = self.case, self.case.batch * self.case.heads, -(-self.case.length // self.block)
        token_pairs = case.length**2 / self.stride if self.stride else blocks**2
        flops = 2 * case.head_dim * planes * token_pairs / (2 if case.causal else 1)
        read = case.batch * case.length * (case.heads + case.key_heads) * case.head_dim * case.dtype.itemsize
        return Work(flops, read + planes * blocks**2, case.dtype)
