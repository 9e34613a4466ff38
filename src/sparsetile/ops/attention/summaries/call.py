"""The descriptions of the calls that write and read summaries, and their checks.

A summary describes a span of 16 slots of one KV head: a centre of the keys, and then their spread in each of 16 classes
of channels. docs/guides/sparse-decoding.md has the formulas. It is always made from all of the span's slots as they are
now, so it inherits nothing from an earlier user of the page. That of a span with unused slots is meaningless, and is
never read: such a span lies in a block that is kept in any case.
"""

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.attention import call as attention
from sparsetile.ops.attention import values
from sparsetile.ops.attention.arguments import MAX_TOKENS
from sparsetile.ops.attention.cache_format import FP8, check_cache_shape
from sparsetile.ops.attention.cache_writing.call import check_slot_values, check_slots
from sparsetile.ops.attention.selection.cache import attention_over, cache_faults, capacity_of
from sparsetile.runtime.faults import Fault
from sparsetile.runtime.scalars import check_count, check_finite, check_int
from sparsetile.runtime.tensors import ALL_FLOATS, check_tensor, check_writable

SPAN = attention.PAGE_MULTIPLE
CLASSES = 16  # Channel `c` is in class `c % CLASSES`.
BLOCK_SIZES = (64, 128)
MOST_QUERIES = 16

SHARE_BITS = 20
"""A share is applied in fixed point, so that the host and every back end count the same number of blocks."""

UPDATE_FAULTS, CHOICE_FAULTS = cache_faults("update_summaries"), cache_faults("select_decoding_blocks")
BAD_SLOTS = Fault("update_summaries", "slots", "that the cache does not have")


def summary_shape(k_cache: Tensor) -> tuple[int, int, int, int]:
    check_tensor("k_cache", k_cache, (*ALL_FLOATS, FP8))
    check_cache_shape("k_cache", k_cache)
    pages, tokens, heads, dim = k_cache.shape
    return pages, (tokens + SPAN - 1) // SPAN, heads, dim + CLASSES


def _check_summaries(summaries: Tensor, k_cache: Tensor) -> None:
    shape = summary_shape(k_cache)
    check_tensor("summaries", summaries, (k_cache.dtype,), k_cache.device)
    if tuple(summaries.shape) != shape:
        raise ValueError(
            f"summaries must have shape {shape}, as summarize_keys gives for this k_cache; got {tuple(summaries.shape)}"
        )


def _check_positive(name: str, count: int) -> int:
    if (count := check_int(name, count)) < 1:
        raise ValueError(f"{name} must be at least 1, got {count}")
    return min(count, MAX_TOKENS)


class Update(NamedTuple):
    """With neither `slots` nor `cache_seqlens`, every span is summarised."""

    k: Tensor  # the cache
    summaries: Tensor
    slots: Tensor | None = None  # (n,)
    cache_seqlens: Tensor | None = None  # (B,), with the new tokens
    block_table: Tensor | None = None
    cache_rows: Tensor | None = None
    new_tokens: Annotated[int, _check_positive] = 1
    backend: str = ""

    @property
    def reader(self) -> attention.Call:
        """Attention over these sequences, with a stand-in for the queries that takes no memory."""
        k, lengths = self.k, self.cache_seqlens
        assert lengths is not None
        dtype = k.dtype if k.dtype in ALL_FLOATS else torch.float16
        q = torch.empty((lengths.numel(), 0, *k.shape[2:]), dtype=dtype, device=k.device)
        places = {"block_table": self.block_table, "cache_rows": self.cache_rows}
        return attention_over(q, k, cache_seqlens=lengths, max_seqlen_q=1, **places)

    @property
    def spans(self) -> int:
        """The most that it can reach, counting those that it reaches twice."""
        if self.slots is not None:
            return self.slots.shape[0]
        if self.cache_seqlens is None:
            return self.summaries.shape[0] * self.summaries.shape[1]
        return self.cache_seqlens.shape[0] * ((self.new_tokens + 2 * SPAN - 2) // SPAN)

    def check(self) -> "Update":
        _check_summaries(self.summaries, self.k)
        check_writable("summaries", self.summaries)
        if self.slots is not None:
            check_slots(self.slots, self.k)
        if self.cache_seqlens is not None:
            check_tensor("cache_seqlens", self.cache_seqlens)
            attention.check(self.reader)
        elif self.block_table is not None or self.cache_rows is not None:
            raise ValueError("block_table and cache_rows go with cache_seqlens; slots already name their pages")
        return self

    def check_values(self) -> None:
        if self.cache_seqlens is not None:
            values.check_values(self.reader._replace(left=self.new_tokens - 1))
        elif self.slots is not None:
            check_slot_values(self.slots, self.k)


def _check_share(name: str, share: float) -> float:
    if not 0 <= (share := check_finite(name, share)) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {share}")
    return share


def _check_block_size(name: str, size: int) -> int:
    size = check_int(name, size)
    for allowed in BLOCK_SIZES:
        if size == allowed:
            return allowed
    raise ValueError(f"{name} must be 64 or 128, got {size}")


def _check_local_tokens(name: str, count: int) -> int:
    if (count := check_count(name, count, MAX_TOKENS)) < SPAN:
        raise ValueError(f"{name} must be at least {SPAN}, got {count}")
    return count


class Choice(NamedTuple):
    """A sequence keeps block 0 and the blocks that hold its `latest` keys. The blocks between them compete."""

    q: Tensor  # (B, Sq, H, D)
    k: Tensor  # the cache, which is not read
    summaries: Tensor
    cache_seqlens: Tensor  # (B,), with the queries' own keys
    block_table: Tensor | None
    cache_rows: Tensor | None
    cache_starts: Tensor | None
    top_k: Annotated[int, _check_positive]
    share: Annotated[float, _check_share]
    block_size: Annotated[int, _check_block_size]
    local_tokens: Annotated[int, _check_local_tokens]
    backend: str

    @property
    def reader(self) -> attention.Call:
        places = {"block_table": self.block_table, "cache_rows": self.cache_rows, "cache_starts": self.cache_starts}
        return attention_over(self.q, self.k, cache_seqlens=self.cache_seqlens, max_seqlen_q=1, **places)

    @property
    def columns(self) -> int:
        return (capacity_of(self.k, self.block_table) + self.block_size - 1) // self.block_size

    @property
    def latest(self) -> int:
        return self.local_tokens + self.q.shape[1] - 1

    @property
    def fixed_share(self) -> int:
        return int(self.share * 2**SHARE_BITS)

    def budget(self, blocks: int) -> Any:
        """How many blocks a sequence of this many may keep."""
        return torch.sym_max(self.top_k, (blocks * self.fixed_share + 2**SHARE_BITS - 1) // 2**SHARE_BITS)

    @property
    def lists_shape(self) -> tuple[int, int, int, int]:
        forced = 2 + (self.latest + self.block_size - 2) // self.block_size
        width: Any = torch.sym_min(torch.sym_max(self.budget(self.columns), forced), torch.sym_max(self.columns, 1))
        return self.q.shape[0], self.k.shape[2], 1, width

    def check(self) -> "Choice":
        check_tensor("cache_seqlens", self.cache_seqlens)
        attention.check(self.reader)
        _check_summaries(self.summaries, self.k)
        if not 1 <= self.q.shape[1] <= MOST_QUERIES:
            raise ValueError(
                f"q must have from 1 to {MOST_QUERIES} tokens of each sequence, got {self.q.shape[1]}; "
                "select_blocks takes a chunk of a prompt"
            )
        return self

    def check_values(self) -> None:
        values.check_values(self.reader)
