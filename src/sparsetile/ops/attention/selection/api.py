"""`select_blocks`. docs/guides/select-blocks.md gives each argument's meaning."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from sparsetile.ops.attention import arguments
from sparsetile.ops.attention.block_mask import BlockMask, block_pair, has_later_keys
from sparsetile.ops.attention.cache_format import cast_for, scale_fields
from sparsetile.ops.attention.selection.cache import capacity_of
from sparsetile.ops.attention.selection.call import LARGEST_BLOCK, Call, check_cap, check_share
from sparsetile.ops.attention.selection.operation import SELECT
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.checks import autocast
from sparsetile.runtime.scalars import check_flag, check_int
from sparsetile.runtime.tensors import check_tensor

_DEFAULT_TOP_P = 0.9
_PACKING = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")


@overload
def select_blocks(q: Tensor, k: Tensor, *, return_scores: Literal[False] = False, **options: Any) -> BlockMask: ...
@overload
def select_blocks(
    q: Tensor, k: Tensor, *, return_scores: Literal[True], **options: Any
) -> tuple[BlockMask, Tensor]: ...
def select_blocks(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    *,
    method: str = "antidiagonal",
    top_p: float | Sequence[float] | Tensor | None = None,
    top_k: int | Sequence[int] | Tensor | None = None,
    causal: bool = False,
    block_size: int | tuple[int, int] = 128,
    stride: int = 16,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    lookahead: bool = True,
    share_heads: bool = False,
    return_scores: bool = False,
    cache_seqlens: Tensor | None = None,
    block_table: Tensor | None = None,
    k_scale: float | Tensor | None = None,
) -> BlockMask | tuple[BlockMask, Tensor]:
    """Estimate how much attention falls on each block, and keep the heaviest blocks of each row.

    q is `(B, Sq, H, D)` and k is `(B, Sk, Hkv, D)`, as `attention` takes them. With `cu_seqlens_q`, `cu_seqlens_k`,
    `max_seqlen_q` and `max_seqlen_k` they are packed, as `attention_varlen` takes them.

    Args:
        method: "antidiagonal" scores each pair of groups of `stride` tokens by the mean of its antidiagonal. "pooled"
            scores each pair of blocks by the product of their mean query and mean key, and is cheaper.
        top_p: Keep blocks by falling mass until they hold this share of the row, above 0 and at most 1. A number, or
            one for each head. The default is 0.9 if `top_k` is not given either.
        top_k: Keep this many blocks in each row; with `top_p`, at most this many. A number, or one for each head.
        causal: Consider only what causal attention sees. The first block and those on the diagonal are always kept,
            and count first. The mask then needs `causal=True` in `attention` too.
        block_size: Tokens in a block, or a (query, key) pair. Each is 16, 32 or a multiple of 64 up to 16,384.
        stride: 8 or 16. The smaller one samples twice as many scores.
        scale: Multiplies `q . k`, as in `attention`. The default is `D ** -0.5`.
        lookahead: If False, a row is chosen from the block of queries that ends at its first one, and with `causal`
            from no later key, so that no token's result depends on a later token. Training and scoring need that.
        share_heads: Make one choice for each KV head, from the mean of its query heads' masses. The mask, the scores
            and a `top_p` or `top_k` for each head then have `Hkv` heads.
        return_scores: Also return the masses, as each block's share of its row.
        cache_seqlens: `(B,)`. k is then a KV cache that holds this many keys of each sequence, the queries' own
            included, and the mask is for `attention_with_cache`. `cu_seqlens_q` and `max_seqlen_q` alone pack q.
        block_table: With `k_scale`, as in `attention_with_cache`.

    Returns:
        A mask `(B, H, rows, cols)` on q's device, and with `return_scores` also an fp32 tensor of that shape. No
        gradient flows through either.
    """
    check_tensor("q", q)
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    missing = [name for name, value in zip(_PACKING, packing, strict=True) if value is None]
    k_scales = None
    if cache_seqlens is not None:
        if missing not in (list(_PACKING), list(_PACKING[1::2])):
            raise ValueError(
                "with cache_seqlens, give cu_seqlens_q and max_seqlen_q together or not at all, and no others"
            )
        (q,), (k_scales, k_scale) = cast_for(k, q), scale_fields(k_scale)
    elif block_table is not None or k_scale is not None:
        raise ValueError("block_table and k_scale describe a KV cache, and need cache_seqlens")
    elif 0 < len(missing) < len(_PACKING):
        raise ValueError(f"packed sequences need all of {', '.join(_PACKING)}; got no {' and no '.join(missing)}")
    else:
        q, k = autocast(q, k)
    packed = cu_seqlens_q is not None
    if isinstance(top_p, (list, tuple)):
        shares = _for_each_head("top_p", top_p, check_share, q, k, packed, share_heads)
        top_p = _as_tensor(shares, q, arguments.sum_dtype(q))
    elif top_p is None:
        top_p = _DEFAULT_TOP_P if top_k is None else 1.0
    top_ks = None
    if isinstance(top_k, (list, tuple)):
        caps = _for_each_head("top_k", top_k, check_cap, q, k, packed, share_heads)
        larger: Any = torch.sym_max  # `max` would recompile.
        top_k, top_ks = functools.reduce(larger, caps, 1), _as_tensor(caps, q, torch.int32)
    elif isinstance(top_k, Tensor):
        top_k, top_ks = None, arguments.as_int32(top_k)
    blocks = block_pair(block_size, LARGEST_BLOCK)
    call = Call(
        q=q,
        k=k,
        cu_seqlens_q=arguments.as_int32(cu_seqlens_q),
        cu_seqlens_k=arguments.as_int32(cu_seqlens_k),
        top_ps=top_p if isinstance(top_p, Tensor) else None,
        top_ks=top_ks,
        cache_seqlens=cache_seqlens,
        block_table=block_table,
        k_scales=k_scales,
        max_seqlen_q=0 if max_seqlen_q is None else check_int("max_seqlen_q", max_seqlen_q),
        max_seqlen_k=0 if max_seqlen_k is None else check_int("max_seqlen_k", max_seqlen_k),
        top_k=top_k,  # type: ignore[arg-type]
        top_p=1.0 if isinstance(top_p, Tensor) else top_p,  # type: ignore[arg-type]
        method=method,
        causal=arguments.check_causal(causal),
        lookahead=lookahead,
        share_heads=share_heads,
        return_scores=return_scores,
        block_q=blocks[0],
        block_k=blocks[1],
        stride=stride,
        scale=scale,  # type: ignore[arg-type]
        k_scale=1.0 if k_scale is None else k_scale,  # type: ignore[arg-type]
        precision=arguments.default_precision(q),
        backend=forced_backend(),
    )
    keep, row_starts, scores = SELECT(call)
    lengths = (call.max_seqlen_q, call.max_seqlen_k) if packed else (q.shape[1], k.shape[1])
    if cache_seqlens is not None:
        lengths = lengths[0], capacity_of(k, block_table)
    more: dict[str, Any] = {"row_starts": row_starts, "packed": True} if packed else {}
    if more or keep.dtype == torch.int32:
        more["mask_q"], more["mask_k"] = (
            (n + size - 1) // size * size for n, size in zip(lengths, blocks, strict=True)
        )
    if top_k is not None:
        more["mask_width"] = call._replace(top_k=check_cap("top_k", call.top_k)).width
    mask = BlockMask(keep, blocks, has_later_keys(call.causal, lengths[0]), **more)
    return (mask, scores) if return_scores else mask


def _for_each_head(
    name: str, values: Sequence[Any], check: Callable[[str, Any], Any], q: Tensor, k: Tensor, packed: bool, shared: bool
) -> list[Any]:
    arguments.check_qkv(q, q, q, packed)
    heads, kind = q.shape[-2], "heads"
    if check_flag("share_heads", shared):
        check_tensor("k", k)
        if k.dim() < 3:
            raise ValueError(f"k must have tokens, heads and channels, got the shape {tuple(k.shape)}")
        heads, kind = k.shape[-2], "KV heads"
    if len(values) != heads:
        raise ValueError(f"{name} must be a number or hold one for each of the {heads} {kind}, got {len(values)}")
    return [check(name, value) for value in values]


def _as_tensor(values: list[Any], q: Tensor, dtype: torch.dtype) -> Tensor:
    """Filled in on the device: a copy from the host would wait for it, and could not be captured in a graph."""
    filled = [q.new_full((), value, dtype=dtype) for value in values]
    return torch.stack(filled) if filled else q.new_ones((), dtype=dtype)
