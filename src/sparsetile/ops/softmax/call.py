"""One validated call, and what a back end does with it."""

from typing import NamedTuple, Protocol

from torch import Tensor

MAX_SIZE = 2**30  # of the rows, and of the columns, that a kernel indexes in 32 bits


class Call(NamedTuple):
    """A forward call, or with `probs` a backward one."""

    x: Tensor  # in a backward call, the gradient
    probs: Tensor | None
    mask: Tensor | None  # broadcasts to x
    scale: float
    causal_offset: int | None  # from -queries to the width; None if not causal
    backend: str  # the forced one, or ""

    @property
    def queries(self) -> int:
        return self.x.shape[-2] if self.x.dim() > 1 else 1


class Backend(Protocol):
    def unsupported(self, call: Call) -> str | None:
        """The feature of the call that the back end lacks, or None."""

    def run(self, call: Call, out: Tensor) -> None:
        """Fill `out`, which is not empty. It is either `call.x` itself or a new contiguous tensor."""


def unsupported_size(x: Tensor) -> str | None:
    width = x.shape[-1]
    return "more than 2**30 rows or columns" if width > MAX_SIZE or x.numel() > MAX_SIZE * width else None
