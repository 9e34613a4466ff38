"""`attention_with_cache` in PyTorch operations, one sequence at a time. It reads the lengths on the host."""

import math

import torch
from torch import Tensor

from sparsetile.ops.attention import operators
from sparsetile.ops.attention.arguments import sum_dtype
from sparsetile.ops.attention.cache.call import CacheCall
from sparsetile.ops.attention.call import Call


def _clamp(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


def _query_spans(call: CacheCall) -> list[slice]:
    if call.cu_seqlens_q is None:
        return [slice(0, call.q.shape[1])] * call.batch
    bounds = call.cu_seqlens_q.clamp(0, call.q.shape[0]).tolist()
    return [
        slice(start, _clamp(bounds[b + 1], start, start + call.max_seqlen_q)) for b, start in enumerate(bounds[:-1])
    ]


def _of_sequence(tensor: Tensor, b: int, span: slice) -> Tensor:
    return tensor[span] if tensor.dim() == 3 else tensor[b, span]


def _slots(call: CacheCall, b: int, start: int, end: int) -> tuple[Tensor, Tensor]:
    """The page or row, and the slot in it, of each position."""
    positions = torch.arange(start, end, device=call.q.device)
    if call.block_table is not None:
        page_size = call.k_cache.shape[1]
        return call.block_table[b, positions // page_size], positions % page_size
    return torch.full_like(positions, b if call.cache_rows is None else int(call.cache_rows[b])), positions


def _append(call: CacheCall, b: int, length: int, queries: slice) -> int:
    """Returns the new length."""
    if call.k is None or call.v is None:
        return length
    k, v = (_of_sequence(x, b, queries if x.dim() == 3 else slice(None)) for x in (call.k, call.v))
    end = min(length + len(k), call.capacity)
    pages, slots = _slots(call, b, length, end)
    valid = (pages >= 0) & (pages < len(call.k_cache))
    for cache, new in ((call.k_cache, k), (call.v_cache, v)):
        cache[pages[valid], slots[valid]] = new[: end - length][valid]
    return end


def _cached(call: CacheCall, b: int, start: int, end: int) -> list[Tensor]:
    """The keys and values, as a batch of one. Those of a contiguous cache are views."""
    last = max(len(call.k_cache) - 1, 0)
    if call.block_table is None and call.capacity:
        row = _clamp(b if call.cache_rows is None else int(call.cache_rows[b]), 0, last)
        return [cache[None, row, start:end] for cache in (call.k_cache, call.v_cache)]
    pages, slots = _slots(call, b, start, end)
    return [cache[pages.clamp(0, last), slots][None] for cache in (call.k_cache, call.v_cache)]


def _attend(call: CacheCall, b: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    queries, keys = q.shape[1], k.shape[1]
    keep, slopes = (None if x is None else x[None, b % len(x)] for x in (call.keep, call.alibi_slopes))
    if keep is not None:
        keep = keep[..., : math.ceil(queries / call.block_q), : math.ceil(keys / call.block_k)]
    sequence = Call(
        q, k, v, None, call.sink_logits, slopes, None, None, keep, call.lefts, call.sinks, None, queries, keys,
        call.block_q, call.block_k, call.left, call.right, call.sink_tokens, call.scale, call.softcap, 0.0,
        call.precision, False, "torch",
    )  # fmt: skip
    return operators.attend(sequence)


@torch.no_grad()
def run(call: CacheCall) -> tuple[Tensor, Tensor]:
    out = call.q.new_zeros(call.out_shape)
    lse = call.q.new_full(call.lse_shape, -math.inf, dtype=sum_dtype(call.q))
    spans = _query_spans(call)
    lengths = [_clamp(length, 0, call.capacity) for length in call.cache_seqlens.tolist()]
    starts = [0] * call.batch if call.cache_starts is None else call.cache_starts.tolist()
    ends = [_append(call, b, lengths[b], span) for b, span in enumerate(spans)]
    for b, span in enumerate(spans):
        k, v = _cached(call, b, _clamp(starts[b], 0, lengths[b]), ends[b])
        result, result_lse = _attend(call, b, _of_sequence(call.q, b, span)[None], k, v)
        _of_sequence(out, b, span).copy_(result[0])
        _of_sequence(lse.mT[..., None], b, span).copy_(result_lse[0].mT[..., None])
    return out, lse
