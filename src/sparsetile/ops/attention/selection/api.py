"""`select_blocks`. docs/guides/select-blocks.md gives each argument's meaning."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparsetile.ops.attention import arguments as common
from sparsetile.ops.attention.block_mask import BlockMask, block_pair, has_later_keys
from sparsetile.ops.attention.call import MAX_TOKENS
from sparsetile.ops.attention.selection import arguments, operators
from sparsetile.ops.attention.selection.call import LARGEST_BLOCK, SelectionCall
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.checks import autocast
from sparsetile.runtime.scalars import check_count


def select_blocks(
    q: Tensor,
    k: Tensor,
    *,
    method: str = "antidiagonal",
    top_p: float | Sequence[float] | Tensor | None = None,
    top_k: int | None = None,
    causal: bool = False,
    block_size: int | tuple[int, int] = 128,
    stride: int = 16,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    lookahead: bool = True,
) -> BlockMask:
    """Estimate how much attention falls on each block, and keep the heaviest blocks of each row.

    q is `(B, Sq, H, D)` and k is `(B, Sk, Hkv, D)`, as `attention` takes them. With `cu_seqlens_q`, `cu_seqlens_k`,
    `max_seqlen_q` and `max_seqlen_k` they are packed, as `attention_varlen` takes them.

    Args:
        method: "antidiagonal" scores each pair of groups of `stride` tokens by the mean of its antidiagonal. "pooled"
            scores each pair of blocks by the product of their mean query and mean key, and is cheaper.
        top_p: Keep blocks by falling mass until they hold this share of the row, above 0 and at most 1. A number, or
            one for each head. The default is 0.9 if `top_k` is not given either.
        top_k: Keep this many blocks in each row; with `top_p`, at most this many.
        causal: Consider only what causal attention sees. The first block and those on the diagonal are always kept,
            and count first. The mask then needs `causal=True` in `attention` too.
        block_size: Tokens in a block, or a (query, key) pair. Each is 16, 32 or a multiple of 64 up to 16,384.
        stride: 8 or 16. The smaller one samples twice as many scores.
        scale: Multiplies `q . k`, as in `attention`. The default is `D ** -0.5`.
        lookahead: If False, a row is chosen from the block of queries that ends at its first one, and with `causal`
            from no later key, so that no token's result depends on a later token. Training and scoring need that.

    Returns:
        A mask `(B, H, rows, cols)` on q's device. No gradient flows through it.
    """
    call = make_call(
        q, k, method, top_p, top_k, causal, block_size, stride, scale, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
        max_seqlen_k, lookahead,
    )  # fmt: skip
    needs_causal = has_later_keys(call.causal, call.max_seqlen_q)
    return BlockMask(operators.select(call), (call.block_q, call.block_k), needs_causal)


def make_call(
    q: Tensor,
    k: Tensor,
    method: str = "antidiagonal",
    top_p: float | Sequence[float] | Tensor | None = None,
    top_k: int | None = None,
    causal: bool = False,
    block_size: int | tuple[int, int] = 128,
    stride: int = 16,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    lookahead: bool = True,
) -> SelectionCall:
    packed = arguments.is_packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    q, k = autocast(q, k)
    common.check_qkv(q, k, k, packed)
    q, k = q.detach(), k.detach()
    if packed:
        sequences = common.packing(q.device, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)  # type: ignore[arg-type]
    starts_q, starts_k, queries, keys = sequences if packed else (None, None, q.shape[1], k.shape[1])
    for name, length in (("max_seqlen_q", queries), ("max_seqlen_k", keys)):  # They size the mask.
        check_count(name, length, MAX_TOKENS)
    top_ps, share = arguments.shares(top_p, top_k, q)
    return SelectionCall(
        q, k, starts_q, starts_k, top_ps, queries, keys, arguments.cap(top_k), share, arguments.estimator(method),
        common.check_causal(causal), arguments.looks_ahead(lookahead), *block_pair(block_size, LARGEST_BLOCK),
        arguments.group_size(stride), common.score_scale(scale, q.shape[-1]), common.default_precision(q),
        forced_backend(),
    )  # fmt: skip


def backend_of(q: Tensor, k: Tensor, **keywords: Any) -> str:
    """The back end that `select_blocks` runs these arguments on."""
    return operators.backend_name(make_call(q, k, **keywords))
