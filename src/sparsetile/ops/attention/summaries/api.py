"""Sparse decoding. docs/guides/sparse-decoding.md shows how its three functions work together."""

from torch import Tensor

from sparsetile.ops.attention.block_mask import BlockMask
from sparsetile.ops.attention.cache_format import cast_for
from sparsetile.ops.attention.summaries.call import Choice, Update, summary_shape
from sparsetile.ops.attention.summaries.operation import CHOOSE, UPDATE
from sparsetile.runtime import private
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.scalars import check_int


def summarize_keys(k_cache: Tensor) -> Tensor:
    """Summarise all that a contiguous or paged cache holds now. The cache may still be empty.

    Returns:
        `(rows or pages, ceil(tokens / 16), Hkv, D + 16)` in the cache's dtype: for every 16 slots, a centre of the
        keys and then 16 measures of their spread.
    """
    shape = summary_shape(k_cache)
    summaries = k_cache.new_empty(shape)
    UPDATE(Update(k_cache, summaries, backend=forced_backend()))
    return summaries


def update_summaries(
    summaries: Tensor,
    k_cache: Tensor,
    slots: Tensor | None = None,
    *,
    cache_seqlens: Tensor | None = None,
    new_tokens: int = 1,
    block_table: Tensor | None = None,
    cache_rows: Tensor | None = None,
) -> None:
    """Bring `summaries` up to date, in place, after keys were written. Give either `slots` or `cache_seqlens`.

    Args:
        slots: `(tokens,)`: those that `write_cache` was given. -1 is skipped.
        cache_seqlens: `(B,)`: the lengths after an append, with `block_table` or `cache_rows` as attention had them.
        new_tokens: With `cache_seqlens`, the most tokens that were appended to one sequence.
    """
    if (slots is None) == (cache_seqlens is None):
        raise ValueError("update_summaries needs either slots or cache_seqlens")
    UPDATE(Update(k_cache, summaries, slots, cache_seqlens, block_table, cache_rows, new_tokens, forced_backend()))


def select_decoding_blocks(
    q: Tensor,
    k_cache: Tensor,
    summaries: Tensor,
    cache_seqlens: Tensor,
    *,
    top_k: int = 40,
    share: float = 0.5,
    block_size: int = 64,
    local_tokens: int = 128,
    block_table: Tensor | None = None,
    cache_rows: Tensor | None = None,
    cache_starts: Tensor | None = None,
) -> BlockMask:
    """Choose the blocks of keys that a decoding step reads, from their summaries alone.

    Args:
        q: `(B, Sq, H, D)`, with at most 16 tokens. They and the heads of a group share one choice.
        k_cache: Only its shape is read. The indices address it as in `attention_with_cache`.
        cache_seqlens: `(B,)`: the lengths with the queries' own keys, which need not have been written yet.
        top_k: How many blocks a sequence keeps. The first block and the latest ones count first, and always stay.
        share: A sequence keeps this share of its blocks, rounded up, if that is more than `top_k`.
        block_size: 64 or 128.
        local_tokens: Every query sees this many latest tokens, its own included. At least 16.

    Returns:
        A mask `(B, Hkv, 1, blocks of the capacity)` for `attention_with_cache`.
    """
    if private.is_any_autocast_enabled():
        (q,) = cast_for(k_cache, q)
    places = block_table, cache_rows, cache_starts
    call = Choice(
        q, k_cache, summaries, cache_seqlens, *places, top_k, share, block_size, local_tokens, forced_backend()
    )
    (lists,) = CHOOSE(call)
    size = check_int("block_size", block_size)
    keys = call._replace(block_size=size).columns * size
    return BlockMask(lists, size, mask_q=size, mask_k=keys, mask_width=lists.shape[3])
