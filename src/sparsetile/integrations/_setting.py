"""What `sparse_prefill` and `sparse_attention` have in common."""

from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from torch import Tensor

from sparsetile.ops.attention.selection.api import make_call
from sparsetile.runtime.checks import is_recording


def selection_keywords(heads: int, **options: Any) -> dict[str, Any]:
    """Those that are not None, with `top_p` as numbers. `select_blocks` refuses bad ones now, not in the first call."""
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(given.get("top_p"), Tensor):
        given["top_p"] = given["top_p"].tolist()
    sample = torch.empty(1, 0, heads, 8, device="cpu")
    make_call(sample, sample, **given)
    return given


class BlockCount:
    """The blocks that one layer has kept, and those that dense attention visits. They stay on the device until read."""

    def __init__(self) -> None:
        self._sums: Tensor | None = None

    def add(self, kept: Tensor, total: Tensor | int) -> None:
        """Counts eager calls only. A sum made in a CUDA graph lives in the graph's memory, which the next run reuses,
        and a compiled checkpoint may change nothing outside itself."""
        if is_recording(kept):
            return
        sums = torch.stack((kept, total if isinstance(total, Tensor) else kept.new_full((), total)))
        self._sums = sums if self._sums is None else sums + self._sums.to(sums.device)

    def read(self) -> tuple[int, int]:
        kept, total = (0, 0) if self._sums is None else self._sums.tolist()
        return kept, total

    def reset(self) -> None:
        self._sums = None


class SparseSetting(ABC):
    """Reports the density of a model's sparse layers. As a context manager it removes itself at the end."""

    def __init__(self, counts: dict[int, BlockCount]) -> None:
        self._counts = counts

    @property
    def density(self) -> float | None:
        """The share of the blocks that the eager calls kept, or None before the first. Waits for the GPU."""
        counts = self._read().values()
        return sum(kept for kept, _ in counts) / sum(total for _, total in counts) if counts else None

    @property
    def layer_densities(self) -> dict[int, float]:
        """The same for each layer that has made such a call."""
        return {index: kept / total for index, (kept, total) in self._read().items()}

    def reset(self) -> None:
        """Forget the calls so far."""
        for count in self._counts.values():
            count.reset()

    @abstractmethod
    def remove(self) -> None:
        """Undo the setting. The densities stay readable."""

    def _read(self) -> dict[int, tuple[int, int]]:
        read = {index: count.read() for index, count in self._counts.items()}
        return {index: (kept, total) for index, (kept, total) in read.items() if total}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()
