"""What the back ends of `select_blocks` receive."""

from typing import NamedTuple

from torch import Tensor

METHODS = ("antidiagonal", "pooled")
STRIDES = (8, 16)
LARGEST_BLOCK = 2**14
"""Whole blocks are scored, however short the sequence is."""

FILLER_KEYS = 128
"""A short group of keys is filled up with the mean of this many last keys. Zeros would make its score depend on an
offset that all keys share, which attention ignores, and copies of single keys would count a strong key twice."""

NO_CAP = 2**29
"""A `top_k` above the number of blocks in any row."""


class SelectionCall(NamedTuple):
    """One call whose shapes are valid. The fields are the registered operator's arguments, in order.

    Values that live on a GPU are unchecked, so back ends clamp the starts of sequences.
    """

    q: Tensor  # (B, Sq, H, D), or (total_q, H, D) when packed
    k: Tensor
    cu_seqlens_q: Tensor | None  # int32, contiguous
    cu_seqlens_k: Tensor | None
    top_ps: Tensor | None  # (H,), contiguous, in the dtype of the sums; replaces `top_p`
    max_seqlen_q: int  # Sq itself unless packed
    max_seqlen_k: int
    top_k: int
    top_p: float  # 1 sets no limit
    method: str
    causal: bool
    lookahead: bool
    block_q: int
    block_k: int
    stride: int
    scale: float
    precision: str
    backend: str

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def longest_q(self) -> int:
        return min(self.max_seqlen_q, self.q.shape[-3])

    @property
    def longest_k(self) -> int:
        return min(self.max_seqlen_k, self.k.shape[-3])

    @property
    def groups(self) -> tuple[int, int]:
        """How many queries and how many keys share a score. The pooled estimator's groups are the blocks."""
        return (self.block_q, self.block_k) if self.method == "pooled" else (self.stride, self.stride)

    @property
    def lag(self) -> int:
        """How far before a row's first query the queries that choose its blocks begin."""
        return 0 if self.lookahead else self.block_q - 1

    @property
    def mask_shape(self) -> tuple[int, int, int, int]:
        rows = (self.max_seqlen_q + self.block_q - 1) // self.block_q
        columns = (self.max_seqlen_k + self.block_k - 1) // self.block_k
        return self.batch, self.q.shape[-2], rows, columns
