"""What the back ends of `attention_with_cache` receive."""

from typing import NamedTuple

from torch import Tensor


class CacheCall(NamedTuple):
    """One call whose shapes are valid. The fields are the registered operator's arguments, in order.

    Those shared with `attention.call.Call` mean the same. The lengths, the table, the rows and the starts are int32 or
    int64 with any strides. On a GPU their values are unchecked: reads clamp them, and invalid writes are dropped.
    """

    q: Tensor  # (B, Sq, H, D), or (total_q, H, D) when packed
    k_cache: Tensor  # (rows, capacity, Hkv, D), or (pages, page_size, Hkv, D)
    v_cache: Tensor
    cache_seqlens: Tensor  # (B,)
    k: Tensor | None  # (B, new, Hkv, D), or (total_q, Hkv, D) packed as q is
    v: Tensor | None
    block_table: Tensor | None  # (B, pages of a sequence)
    cache_rows: Tensor | None  # (B,); never with a table
    cache_starts: Tensor | None  # (B,)
    cu_seqlens_q: Tensor | None
    sink_logits: Tensor | None
    alibi_slopes: Tensor | None
    keep: Tensor | None
    lefts: Tensor | None
    sinks: Tensor | None
    max_seqlen_q: int
    block_q: int
    block_k: int
    left: int
    right: int
    sink_tokens: int
    scale: float
    softcap: float
    precision: str
    backend: str

    @property
    def batch(self) -> int:
        return self.cache_seqlens.shape[0]

    @property
    def capacity(self) -> int:
        """The tokens that one sequence can hold."""
        pages, page_size = self.k_cache.shape[:2]
        if not pages:
            return 0
        return page_size if self.block_table is None else page_size * self.block_table.shape[1]

    @property
    def longest_q(self) -> int:
        return min(self.max_seqlen_q, self.q.shape[-3])

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:-1], self.v_cache.shape[-1])

    @property
    def lse_shape(self) -> tuple[int, ...]:
        *batch, tokens, heads, _ = self.q.shape
        return (*batch, heads, tokens)
