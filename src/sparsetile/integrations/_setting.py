"""What the results of `sparse_prefill` and `sparse_attention` have in common."""

from abc import ABC, abstractmethod
from typing import Self


class SparseSetting(ABC):
    """Reports the density of a model's sparse layers. As a context manager it removes itself at the end."""

    @property
    def density(self) -> float | None:
        """The share of the blocks that the counted calls kept, or None before the first. Waits for the GPU."""
        counts = self._counts().values()
        return sum(kept for kept, _ in counts) / sum(total for _, total in counts) if counts else None

    @property
    def layer_densities(self) -> dict[int, float]:
        """The same for each layer that has made such a call."""
        return {index: kept / total for index, (kept, total) in self._counts().items()}

    @abstractmethod
    def remove(self) -> None:
        """Undo the setting. The densities stay readable."""

    @abstractmethod
    def _counts(self) -> dict[int, tuple[int, int]]:
        """For each layer that has counted any: the blocks that it kept, and those that dense attention visits."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()
