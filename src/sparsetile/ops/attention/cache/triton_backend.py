"""`attention_with_cache` in Triton: append, attend in splits, and combine them."""

import math

import torch
from torch import Tensor

from sparsetile.ops.attention.cache.call import CacheCall
from sparsetile.ops.attention.cache.kernels import Layout, Results, Work, attend_cache, combine
from sparsetile.ops.attention.cache.plan import MAX_SPLITS, Plan, make_plan, programs_per_split
from sparsetile.ops.attention.cache.slots import Cache, append
from sparsetile.ops.attention.portable.block_lists import list_blocks
from sparsetile.ops.attention.portable.launch import alignment, make_spec, view
from sparsetile.ops.attention.portable.problem import Side
from sparsetile.ops.attention.portable.rules import make_rules
from sparsetile.ops.attention.portable.tiling import Tiling
from sparsetile.runtime.triton_launch import conceal, launch

_APPEND = Tiling(own=16, step=16, warps=4, stages=1)
_FEW_SPLITS = 16
_NO_NEW_TOKENS = Side(None, conceal(0, 0))


def run(call: CacheCall) -> tuple[Tensor, Tensor]:
    new = () if call.k is None or call.v is None else (call.k, call.v)
    align = alignment(call.q, call.k_cache, call.v_cache, *new)
    cache = _cache(call, align)
    if new and new[0].numel() and call.capacity:
        _append(call, cache, *new, align)
    if not (call.batch and call.longest_q and call.q.numel()):
        return call.q.new_zeros(call.out_shape), call.q.new_full(call.lse_shape, -math.inf, dtype=torch.float32)
    return _attend(call, cache, make_plan(call), align)


def _page_size(call: CacheCall) -> int:
    return 0 if call.block_table is None else call.k_cache.shape[1]


def _new_tokens(call: CacheCall, k: Tensor) -> int:
    return call.longest_q if k.dim() == 3 else k.shape[1]


def _cache(call: CacheCall, align: int) -> Cache:
    pages = call.cache_rows if call.block_table is None else call.block_table
    if call.block_table is not None and call.block_table.stride(1) != 1:
        pages = call.block_table.contiguous()
    new = _NO_NEW_TOKENS
    if call.k is not None:
        new = Side(
            call.cu_seqlens_q if call.k.dim() == 3 else None, conceal(_new_tokens(call, call.k), call.k.shape[-3])
        )
    return Cache(
        view(call.k_cache, align),
        view(call.v_cache, align),
        call.cache_seqlens.contiguous(),
        None if call.cache_starts is None else call.cache_starts.contiguous(),
        pages,
        conceal(call.capacity, call.k_cache.shape[0], 0 if pages is None else pages.stride(0)),
        new,
    )


def _append(call: CacheCall, cache: Cache, k: Tensor, v: Tensor, align: int) -> None:
    heads = k.shape[-2]
    programs = call.batch * heads * math.ceil(_new_tokens(call, k) / _APPEND.own)
    spec = make_spec((k.shape[-1], v.shape[-1]), _APPEND, (0, 0), align, "ieee")
    launch(append, k.device, programs, cache, view(k, align), view(v, align), conceal(heads), _page_size(call), spec)
    torch.autograd.graph.increment_version((call.k_cache, call.v_cache))


def _attend(call: CacheCall, cache: Cache, plan: Plan, align: int) -> tuple[Tensor, Tensor]:
    q, (tiling, pack, short, splits) = call.q, plan
    out, lse = _allocate(call, splits)
    (tokens, heads, dim), rows = q.shape[-3:], lse.numel() // splits
    packs, tiles = programs_per_split(call, plan)
    sizes = conceal(heads, heads // call.k_cache.shape[2], packs, tiles, splits)
    queries = Side(call.cu_seqlens_q, conceal(call.longest_q, tokens))
    work = Work(view(q, align), queries, make_rules(call), call.sink_logits, sizes)
    out_view = view(out, align) if splits == 1 else view(out[0], align)
    page_size = _page_size(call)
    scattered = bool(page_size) and (page_size % tiling.step != 0 or call.cache_starts is not None)
    # A tile holds `own // pack` tokens, so a block of the mask spans `pack` times as many tiles.
    spec = make_spec((dim, out.shape[-1]), tiling, (call.block_q * pack, call.block_k), align, call.precision)
    launch(
        attend_cache, q.device, call.batch * packs * tiles * splits, work, cache, list_blocks(call.keep),
        Results(out_view, lse, conceal(rows)), Layout(pack, short, page_size, scattered), spec,
        warps=tiling.warps, stages=tiling.stages,
    )  # fmt: skip
    return (out, lse) if splits == 1 else _combine(call, out, lse)


def _allocate(call: CacheCall, splits: int) -> tuple[Tensor, Tensor]:
    """What the attention kernel writes: the results themselves, or each split's in fp32."""
    q, packed = call.q, call.cu_seqlens_q is not None
    if splits == 1:
        out = q.new_zeros(call.out_shape) if packed else q.new_empty(call.out_shape)
        lse = q.new_empty(call.lse_shape, dtype=torch.float32)
    else:
        out, lse = (q.new_empty((splits, *shape), dtype=torch.float32) for shape in (call.out_shape, call.lse_shape))
    return out, lse.fill_(-math.inf) if packed else lse


def _combine(call: CacheCall, outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = call.q.new_empty(call.out_shape), lses.new_empty(call.lse_shape)
    splits, rows, (tokens, heads, dim) = outs.shape[0], lse.numel(), out.shape[-3:]
    shape = (dim, _FEW_SPLITS, 128) if splits <= _FEW_SPLITS else (dim, MAX_SPLITS, 16)
    programs = rows * math.ceil(dim / shape[2])
    launch(combine, out.device, programs, outs, lses, out, lse, conceal(splits, rows, tokens, heads), shape)
    return out, lse
