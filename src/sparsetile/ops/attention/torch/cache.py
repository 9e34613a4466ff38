"""Attention over a KV cache, one sequence at a time."""

import math

import torch
from torch import Tensor

from sparsetile.ops.attention import mask_parts, values
from sparsetile.ops.attention.arguments import sum_dtype
from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.torch import passes
from sparsetile.ops.attention.values import CacheUse


def attend(call: Call) -> tuple[Tensor, Tensor]:
    out = call.q.new_zeros(call.out_shape)
    lse = call.q.new_full(call.lse_shape, -math.inf, dtype=sum_dtype(call.q))
    firsts, counts = torch.zeros(call.batch, dtype=torch.int64, device="cpu"), None
    if call.cu_seqlens_q is not None:
        sound, (spoiled,), faults = values.survey_packing(call)
        bounds = call.cu_seqlens_q.cpu().long()
        firsts, counts = bounds[:-1], bounds.diff() * sound
        for fault in faults:
            fault.note()
            out[spoiled], lse[:, spoiled] = math.nan, math.nan
    use = values.survey_cache(call, counts)
    for fault, found in ((values.CACHE_SEQLENS, use.bad_length), (values.CACHE_STARTS, use.bad_start)):
        if found.any():
            fault.note()
    refused = use.bad_length | use.bad_start
    refused[_append(call, use, firsts)] = True

    for b in use.queries.nonzero()[:, 0].tolist():
        rows = slice(int(firsts[b]), int(firsts[b] + use.queries[b])) if call.packed else b
        if refused[b]:
            out[rows], lse.mT[rows] = math.nan, math.nan
        else:
            result, result_lse = _attend_one(
                call, b, call.q[rows], int(use.starts[b]), int(use.lengths[b] + use.new[b])
            )
            out[rows], lse.mT[rows] = result[0], result_lse[0].mT
    return out, lse


def _note_missing(call: Call) -> None:
    (values.CACHE_ROWS if call.block_table is None else values.BLOCK_TABLE).note()


def _append(call: Call, use: CacheUse, firsts: Tensor) -> Tensor:
    """Returns the sequences that share a slot with another. They write nothing."""
    writes = values.survey_writes(call, use)
    if writes.missing.any():
        _note_missing(call)
    if writes.clashing.any():
        (values.SHARED_ROW if call.block_table is None else values.SHARED_PAGE).note()
    refused = writes.sequences[writes.clashing]
    valid = ~writes.missing & ~torch.isin(writes.sequences, refused)
    sequences, tokens, pages, slots = (x[valid].to(call.q.device) for x in writes[:4])
    for cache, new in ((call.k, call.new_k), (call.v, call.new_v)):
        if new is not None:
            source = new[firsts.to(tokens.device)[sequences] + tokens] if new.dim() == 3 else new[sequences, tokens]
            cache[pages, slots] = source
    return refused


def _attend_one(call: Call, b: int, q: Tensor, start: int, end: int) -> tuple[Tensor, Tensor]:
    """The keys and values of a contiguous cache are views. A key whose page is missing gets a bias of NaN."""
    pages, slots = values.find_slots(call, torch.tensor(b, device="cpu"), torch.arange(start, end, device="cpu"))
    missing, bias = (pages < 0) | (pages >= len(call.k)), None
    if call.block_table is None and start < end and not missing.any():
        k, v = (cache[int(pages[0]), start:end] for cache in (call.k, call.v))
    else:
        k, v = (cache[pages.masked_fill(missing, 0).to(q.device), slots.to(q.device)] for cache in (call.k, call.v))
        if missing.any():
            missing = missing.to(q.device)
            k[missing], v[missing] = 0, 0
            bias = torch.where(missing, math.nan, 0.0)[None, None, None]
    slopes = None if call.alibi_slopes is None else call.alibi_slopes[None, b % len(call.alibi_slopes)]
    mask = dict(zip(mask_parts.TENSORS, mask_parts.of_sequence(call.mask, b), strict=False))
    alone = call._replace(
        q=q[None], k=k[None], v=v[None], bias=bias, alibi_slopes=slopes, cu_seqlens_q=None, cache_seqlens=None,
        max_seqlen_q=len(q), max_seqlen_k=len(k), **mask,  # type: ignore[arg-type]
    )  # fmt: skip
    out, lse = passes.forward(alone)
    if bias is not None and lse.isnan().any():
        _note_missing(call)
    return out, lse
