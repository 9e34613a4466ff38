"""Checks of the arguments that only `attention_with_cache` has."""

from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.attention import arguments as common
from sparsetile.ops.attention.cache.call import CacheCall
from sparsetile.runtime.scalars import check_count
from sparsetile.runtime.tensors import ALL_FLOATS, FLOATS, INDICES, check_tensor

PAGE_MULTIPLE = 16


def autocast(k_cache: Tensor, *tensors: Any) -> tuple[Any, ...]:
    """A cache is updated in place and cannot be cast, so under autocast the other tensors take its dtype."""
    if not torch._C._is_any_autocast_enabled() or not isinstance(k_cache, Tensor) or k_cache.is_meta:
        return tensors
    if not torch.is_autocast_enabled(k_cache.device.type) or k_cache.dtype not in FLOATS:
        return tensors
    return tuple(t.to(k_cache.dtype) if isinstance(t, Tensor) and t.dtype in FLOATS else t for t in tensors)


def check_caches(q: Tensor, k_cache: Tensor, v_cache: Tensor, packed: bool) -> None:
    check_tensor("q", q, ALL_FLOATS)
    device = q.device
    if q.dim() != (3 if packed else 4):
        layout = "(tokens, heads, dim) with cu_seqlens_q" if packed else "(batch, tokens, heads, dim)"
        raise ValueError(f"q must be {layout}, got shape {tuple(q.shape)}")
    if q.shape[-3] > common.MAX_TOKENS:
        raise ValueError(f"q may have at most {common.MAX_TOKENS} tokens, got {q.shape[-3]}")
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_tensor(name, cache, (q.dtype,), device)
        if cache.dim() != 4:
            raise ValueError(f"{name} must be (rows or pages, tokens, heads, dim), got shape {tuple(cache.shape)}")
        if not 1 <= cache.shape[3] <= common.MAX_HEAD_DIM:
            raise ValueError(f"{name}'s head dim must be from 1 to {common.MAX_HEAD_DIM}, got {cache.shape[3]}")
    shape = k_cache.shape
    if shape[3] != q.shape[-1]:
        raise ValueError(f"k_cache must have q's head dim {q.shape[-1]}, got {shape[3]}")
    if shape[:3] != v_cache.shape[:3]:
        raise ValueError(f"v_cache must start with k_cache's sizes {tuple(shape[:3])}, got {tuple(v_cache.shape)}")
    common.check_heads(q.shape[-2], shape[2])


def query_lengths(q: Tensor, cu_seqlens_q: Tensor | None, max_seqlen_q: int | None) -> tuple[Tensor | None, int, int]:
    """`cu_seqlens_q`, the batch size and the longest count of queries."""
    if (cu_seqlens_q is None) != (max_seqlen_q is None):
        raise ValueError("cu_seqlens_q and max_seqlen_q must be given together")
    if cu_seqlens_q is None or max_seqlen_q is None:
        return None, q.shape[0], q.shape[1]
    starts = common.sequence_starts("cu_seqlens_q", cu_seqlens_q, q.device)
    return starts, starts.shape[0] - 1, check_count("max_seqlen_q", max_seqlen_q)


def _check_per_sequence(name: str, tensor: Tensor, device: torch.device, batch: int) -> None:
    check_tensor(name, tensor, INDICES, device)
    if tensor.shape != (batch,):
        raise ValueError(f"{name} must have shape ({batch},), one for each sequence, got {tuple(tensor.shape)}")


def check_addressing(
    k_cache: Tensor, batch: int, lengths: Tensor, table: Tensor | None, rows: Tensor | None, starts: Tensor | None
) -> int:
    """Returns the capacity of one sequence."""
    device, capacity = k_cache.device, k_cache.shape[1]
    _check_per_sequence("cache_seqlens", lengths, device, batch)
    if starts is not None:
        _check_per_sequence("cache_starts", starts, device, batch)
    if table is not None:
        if rows is not None:
            raise ValueError("cache_rows is for a contiguous cache; with a paged one, pick the rows of block_table")
        check_tensor("block_table", table, INDICES, device)
        if table.dim() != 2 or table.shape[0] != batch:
            raise ValueError(f"block_table must have shape ({batch}, pages of a sequence), got {tuple(table.shape)}")
        if capacity == 0 or capacity % PAGE_MULTIPLE:
            raise ValueError(f"k_cache's page size must be a positive multiple of {PAGE_MULTIPLE}, got {capacity}")
        capacity = capacity * table.shape[1]
    elif rows is not None:
        _check_per_sequence("cache_rows", rows, device, batch)
    elif k_cache.shape[0] != batch:
        raise ValueError(
            f"k_cache must have {batch} rows, one for each sequence, got {k_cache.shape[0]}; "
            "pick rows with cache_rows, or pages with block_table"
        )
    if capacity > common.MAX_TOKENS:
        raise ValueError(f"k_cache may hold at most {common.MAX_TOKENS} tokens of a sequence, got {capacity}")
    return capacity


def check_new_tokens(q: Tensor, k_cache: Tensor, v_cache: Tensor, batch: int, k: Any, v: Any) -> None:
    if k is None and v is None:
        return
    if k is None or v is None:
        raise ValueError("k and v must be given together")
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        check_tensor(name, new, (q.dtype,), q.device)
        shape, (heads, dim) = new.shape, cache.shape[2:]
        sequences_match = shape[0] == batch if len(shape) == 4 else len(shape) == q.dim() and shape[0] == q.shape[0]
        if not sequences_match or shape[-2] != heads or shape[-1] != dim:
            packed = f" or ({q.shape[0]}, {heads}, {dim})" if q.dim() == 3 else ""
            raise ValueError(
                f"{name} must have shape ({batch}, new tokens, {heads}, {dim}){packed}, got {tuple(shape)}"
            )
        strides = cache.stride()
        if 0 in strides and any(stride == 0 and size > 1 for size, stride in zip(cache.shape, strides, strict=True)):
            raise ValueError(f"{name}_cache is expanded, so its slots share memory; clone it to append to it")
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"v must have k's tokens and heads, {tuple(k.shape[:-1])}, got {tuple(v.shape[:-1])}")


def _first(faults: Tensor) -> int | None:
    return int(faults.nonzero()[0, 0]) if faults.any() else None


def check_values(call: CacheCall) -> None:
    """Reads the values, and so waits for the GPU."""
    if call.cu_seqlens_q is not None:
        common.check_sequence_starts("q", call.cu_seqlens_q, call.q.shape[0], call.max_seqlen_q)
    if call.sinks is not None and (call.sinks < 0).any():
        raise ValueError(f"sink_tokens must be at least 0, got {call.sinks.tolist()}")
    lengths = call.cache_seqlens.cpu().long()
    new = torch.full_like(lengths, 0 if call.k is None else call.k.shape[-3])
    if call.k is not None and call.k.dim() == 3 and call.cu_seqlens_q is not None:
        new = call.cu_seqlens_q.cpu().long().diff()
    if (b := _first((lengths < 0) | (lengths > call.capacity - new))) is not None:
        raise ValueError(
            f"cache_seqlens[{b}] must be at least 0 and leave room for {new[b]} new tokens in the cache's capacity "
            f"of {call.capacity}, got {lengths[b]}"
        )
    starts = torch.zeros_like(lengths) if call.cache_starts is None else call.cache_starts.cpu().long()
    if (b := _first((starts < 0) | (starts > lengths))) is not None:
        raise ValueError(f"cache_starts[{b}] must be from 0 to cache_seqlens[{b}] = {lengths[b]}, got {starts[b]}")
    if call.cache_rows is not None:
        _check_rows(call.cache_rows.cpu(), call.k_cache.shape[0], new > 0)
    if call.block_table is not None:
        _check_pages(call.block_table.cpu(), call.k_cache, starts, lengths + new)


def _check_rows(rows: Tensor, count: int, appends: Tensor) -> None:
    if (b := _first((rows < 0) | (rows >= count))) is not None:
        raise ValueError(f"cache_rows[{b}] must be one of the cache's {count} rows, got {rows[b]}")
    written, counts = rows[appends].unique(return_counts=True)
    if (at := _first(counts > 1)) is not None:
        raise ValueError(f"cache_rows must not repeat a row that is appended to, got {written[at]} {counts[at]} times")


def _check_pages(table: Tensor, cache: Tensor, starts: Tensor, ends: Tensor) -> None:
    """Entries that hold none of a sequence's tokens may be anything."""
    pages, page_size = cache.shape[:2]
    first = torch.arange(table.shape[1]) * page_size
    used = torch.maximum(first, starts[:, None]) < torch.minimum(first + page_size, ends[:, None])
    faults = (used & ((table < 0) | (table >= pages))).nonzero()
    if len(faults):
        b, entry = faults[0].tolist()
        raise ValueError(f"block_table[{b}, {entry}] must be one of the cache's {pages} pages, got {table[b, entry]}")
