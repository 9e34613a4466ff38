"""The public function. docs/guides/decoding.md describes it."""

from typing import Any

from torch import Tensor

from sparsetile.ops.attention import arguments as common
from sparsetile.ops.attention.arguments import Window
from sparsetile.ops.attention.block_mask import BlockMask
from sparsetile.ops.attention.cache import arguments, operators
from sparsetile.ops.attention.cache.call import CacheCall
from sparsetile.runtime.backends import forced_backend


def attention_with_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    block_table: Tensor | None = None,
    cache_rows: Tensor | None = None,
    cache_starts: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    block_mask: BlockMask | None = None,
    causal: bool = False,
    window: Window | None = None,
    sink_tokens: int | Tensor = 0,
    scale: float | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    precision: str | None = None,
    return_lse: bool = False,
) -> Any:
    """Write k and v into the caches, then attend q `(B, Sq, H, D)` to each sequence's tokens. There is no backward.

    The keywords not listed here mean what they mean for `attention`. `block_mask` is sized by the cache's capacity.

    Args:
        k_cache: `(B, capacity, Hkv, D)`, or `(pages, page_size, Hkv, D)` with `block_table`. Unused slots may hold NaN.
        v_cache: The same with `Dv`.
        cache_seqlens: `(B,)` ints: the tokens already in the cache. The caller advances them.
        k: New keys `(B, new, Hkv, D)`. With packed queries they may be packed in the same way, `(total_q, Hkv, D)`.
        v: New values, likewise.
        block_table: `(B, n)` ints: each sequence's pages, in order. The page size is a multiple of 16.
        cache_rows: `(B,)` ints: the row of a contiguous cache that each sequence uses.
        cache_starts: `(B,)` ints: each sequence's first valid position. `cache_seqlens` includes the padding before it.
        cu_seqlens_q: `(B + 1,)` ints, for packed queries `(total_q, H, D)`.
        max_seqlen_q: At least the longest count of packed queries.

    Returns:
        `out`, shaped like q with `Dv`, or `(out, lse)`.
    """
    q, k, v = arguments.autocast(k_cache, q, k, v)
    arguments.check_caches(q, k_cache, v_cache, packed=cu_seqlens_q is not None)
    cu_seqlens_q, batch, queries = arguments.query_lengths(q, cu_seqlens_q, max_seqlen_q)
    capacity = arguments.check_addressing(k_cache, batch, cache_seqlens, block_table, cache_rows, cache_starts)
    arguments.check_new_tokens(q, k_cache, v_cache, batch, k, v)
    device, (heads, dim) = q.device, q.shape[-2:]
    lefts, left, right = common.window_bounds(window, causal, device, heads)
    keep, block_q, block_k = common.mask_blocks(block_mask, device, (batch, heads, queries, capacity), causal)
    sinks, sink_count = common.sink_counts(sink_tokens, device, heads)
    call = CacheCall(
        q, k_cache, v_cache, cache_seqlens, k, v, block_table, cache_rows, cache_starts, cu_seqlens_q,
        common.sink_scores(sink_logits, q, heads), common.slopes(alibi_slopes, q, batch, heads), keep, lefts,
        sinks, queries, block_q, block_k, left, right, sink_count, common.score_scale(scale, dim),
        common.score_cap(softcap), common.operand_precision(precision, q), forced_backend(),
    )  # fmt: skip
    result = operators.attend(call)
    return result if return_lse else result[0]
