"""What the hardware can do, measured on a large matrix product and a large copy."""

from dataclasses import dataclass, field

import torch

from sparsetile.bench.timing import Call, Effort, race

_EFFORT = Effort(budget_ms=60.0)


@dataclass(frozen=True)
class Work:
    """What a call cannot avoid doing."""

    flops: float
    bytes: float
    dtype: torch.dtype  # of the matrix products


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass
class Limits:
    """Each rate is measured when it is first needed."""

    device: torch.device
    copy_gbps: float | None = None
    matmul_tflops: dict[str, float] = field(default_factory=dict)

    def least_ms(self, work: Work) -> float:
        """The larger of the times that the work's arithmetic and its memory traffic take at these rates."""
        name = dtype_name(work.dtype)
        if name not in self.matmul_tflops:
            self.matmul_tflops[name] = self._measure_matmul(work.dtype)
        if self.copy_gbps is None:
            self.copy_gbps = self._measure_copy()
        return max(work.flops / self.matmul_tflops[name] / 1e9, work.bytes / self.copy_gbps / 1e6)

    def _ms(self, call: Call) -> float:
        call()
        return race({"": call}, self.device, _EFFORT)[""].ms

    def _measure_matmul(self, dtype: torch.dtype) -> float:
        size = 8192 if self.device.type == "cuda" else 512
        a, b = torch.randn(2, size, size, dtype=dtype, device=self.device)
        return 2 * size**3 / self._ms(lambda: a @ b.T) / 1e9

    def _measure_copy(self) -> float:
        source = torch.randn(1 << (27 if self.device.type == "cuda" else 23), device=self.device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self._ms(lambda: target.copy_(source)) / 1e6
