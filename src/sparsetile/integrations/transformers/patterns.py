"""What one layer keeps during sparse prefill, and how much that came to."""

from typing import Any

import torch
from torch import Tensor

import sparsetile
from sparsetile.integrations._setting import BlockCount
from sparsetile.ops.attention.api import Packing

ATTRIBUTE = "_sparsetile_pattern"
"""Of an attention module that is sparse."""


class Pattern:
    """Its tensors start on the layer's device, and follow the queries if those are elsewhere."""

    def __init__(self, block_size: tuple[int, int], min_tokens: int, local: int) -> None:
        self.block_size, self.min_tokens = block_size, min_tokens
        self.local = local  # every query sees this many latest tokens, its own included
        self.count = BlockCount()

    def keywords(self, q: Tensor, k: Tensor, packing: Packing | None, scale: float | None) -> dict[str, Any]:
        """What to add to a causal call of `attention`, or with `packing` of `attention_varlen`."""
        nearby, visible = self._rows(q, k, packing)
        keywords, kept = self._choose(q, k, packing, scale, nearby, visible)
        self.count.add(kept, visible.sum() * q.shape[-2])
        return keywords

    def _choose(
        self, q: Tensor, k: Tensor, packing: Packing | None, scale: float | None, nearby: Tensor, visible: Tensor
    ) -> tuple[dict[str, Any], Tensor]:
        """The keywords, and the number of blocks that they keep."""
        raise NotImplementedError

    def _rows(self, q: Tensor, k: Tensor, packing: Packing | None) -> tuple[Tensor, Tensor]:
        """For each sequence and block of queries: the first block with local tokens, and how many blocks it sees."""
        block_q, block_k = self.block_size
        if packing is None:
            longest = q.shape[1]
            queries, keys = (torch.full((len(q), 1), x.shape[1], device=q.device) for x in (q, k))
        else:
            longest, queries, keys = packing[2], packing[0].diff()[:, None], packing[1].diff()[:, None]
        first = torch.arange(0, longest, block_q, device=q.device) + (keys - queries)
        last = torch.minimum(first + block_q, keys) - 1
        return (first - self.local + 1) // block_k, torch.where(first < keys, last // block_k + 1, 0)


class Selected(Pattern):
    """The blocks that `select_blocks` finds heaviest, and those that hold the latest tokens."""

    def __init__(
        self, block_size: tuple[int, int], min_tokens: int, local: int, selection: dict[str, Any], device: torch.device
    ) -> None:
        super().__init__(block_size, min_tokens, local)
        self.selection = dict(selection)
        if isinstance(shares := selection.get("top_p"), (list, tuple)):  # Numbers would take a launch for each head.
            self.selection["top_p"] = torch.tensor(shares, dtype=torch.float32, device=device)

    def _choose(
        self, q: Tensor, k: Tensor, packing: Packing | None, scale: float | None, nearby: Tensor, visible: Tensor
    ) -> tuple[dict[str, Any], Tensor]:
        if isinstance(shares := self.selection.get("top_p"), Tensor) and shares.device != q.device:
            self.selection["top_p"] = shares.to(q.device)
        names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
        lengths: dict[str, Any] = {} if packing is None else dict(zip(names, packing, strict=True))
        mask = sparsetile.select_blocks(q, k, causal=True, scale=scale, **self.selection, **lengths)
        if self.local > 1:
            columns = torch.arange(mask.shape[3], device=q.device)
            local = (columns >= nearby[..., None]) & (columns < visible[..., None])
            mask = sparsetile.BlockMask(mask.keep | local[:, None], self.block_size)
        return {"block_mask": mask}, mask.keep.sum()


class Streaming(Pattern):
    """Some heads see the first and the latest tokens only."""

    def __init__(self, block_size: tuple[int, int], min_tokens: int, local: int, sinks: int, heads: Tensor) -> None:
        super().__init__(block_size, min_tokens, local)
        self.sinks, self.lefts = sinks, torch.where(heads, local - 1, -1).int()

    def _choose(
        self, q: Tensor, k: Tensor, packing: Packing | None, scale: float | None, nearby: Tensor, visible: Tensor
    ) -> tuple[dict[str, Any], Tensor]:
        if self.lefts.device != q.device:
            self.lefts = self.lefts.to(q.device)
        block_k = self.block_size[1]
        between = nearby - (self.sinks + block_k - 1) // block_k
        skipped = torch.where(visible > 0, between.clamp(min=0), 0).sum() * (self.lefts >= 0).sum()
        return {"window": (self.lefts, None), "sink_tokens": self.sinks}, visible.sum() * q.shape[-2] - skipped
