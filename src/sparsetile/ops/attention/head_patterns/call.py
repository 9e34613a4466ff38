"""What the two back ends receive."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

BLOCK = 128


class Patterns(NamedTuple):
    """The registered operator's arguments, in order."""

    types: Tensor  # (H,): 0 dense, negative streaming, 1 the next plane of `base`, m >= 2 its plane m - 1
    streaming: Tensor | None  # (2H,): each head's sink and local sizes
    base: Tensor | None  # (B or 1, planes, rows, cols), with at least one plane
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    rows: int
    cols: int
    causal: bool
    in_tokens: bool  # the streaming sizes count tokens, and so give windows, not blocks

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[:5]

    @property
    def has_blocks(self) -> bool:
        return self.base is not None or (self.streaming is not None and not self.in_tokens)

    @property
    def has_windows(self) -> bool:
        return self.streaming is not None and self.in_tokens

    def allocate(self) -> list[Tensor]:
        """`keep` if it has blocks, then `lefts` and `sinks` if it has windows."""
        types, heads, results = self.types, self.types.shape[0], []
        if self.has_blocks:
            results.append(
                types.new_empty(self.cu_seqlens_q.shape[0] - 1, heads, self.rows, self.cols, dtype=torch.bool)
            )
        if self.has_windows:
            results += types.new_empty(heads, dtype=torch.int32), types.new_empty(heads, dtype=torch.int32)
        return results


def plane_numbers(types: Tensor) -> Tensor:
    """Each block-sparse head's plane of `base`."""
    return torch.where(types == 1, (types == 1).cumsum(0), types.long()) - 1
