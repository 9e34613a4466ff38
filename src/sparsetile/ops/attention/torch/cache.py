"""Attention over a KV cache, one sequence at a time."""

import math
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.attention import cache_format, mask_parts, values
from sparsetile.ops.attention.arguments import OWN_PRECISION, sum_dtype
from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.torch import int8, passes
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
    sides = zip(cache_format.scales_of(call), values.CACHE_SCALES, strict=True)
    scales = [cache_format.head_scales(scale, call.k, fault) for scale, fault in sides]
    refused[_append(call, use, firsts, scales)] = True

    for b in use.queries.nonzero()[:, 0].tolist():
        rows = slice(int(firsts[b]), int(firsts[b] + use.queries[b])) if call.packed else b
        if refused[b]:
            out[rows], lse.mT[rows] = math.nan, math.nan
        else:
            span = int(use.starts[b]), int(use.lengths[b] + use.new[b])
            out[rows], lse.mT[rows] = _attend_one(call, b, call.q[rows], *span, scales)
    return out if call.into is None else call.into.copy_(out), lse


def _note_missing(call: Call) -> None:
    (values.CACHE_ROWS if call.block_table is None else values.BLOCK_TABLE).note()


def _append(call: Call, use: CacheUse, firsts: Tensor, scales: list[Tensor]) -> Tensor:
    """Returns the sequences that share a slot with another. They write nothing."""
    writes = values.survey_writes(call, use)
    if writes.missing.any():
        _note_missing(call)
    if writes.clashing.any():
        (values.SHARED_ROW if call.block_table is None else values.SHARED_PAGE).note()
    refused = writes.sequences[writes.clashing]
    valid = ~writes.missing & ~torch.isin(writes.sequences, refused)
    sequences, tokens, pages, slots = (x[valid].to(call.q.device) for x in writes[:4])
    for cache, new, scale in zip((call.k, call.v), (call.new_k, call.new_v), scales, strict=True):
        if new is not None:
            source = new[firsts.to(tokens.device)[sequences] + tokens] if new.dim() == 3 else new[sequences, tokens]
            cache_format.write(cache, (pages, slots), source, scale)
    return refused


def _attend_one(call: Call, b: int, q: Tensor, start: int, end: int, scales: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Both results have tokens first. A key whose page is missing gets a bias of NaN."""
    positions, in_8_bits = torch.arange(end - start, device="cpu"), call.precision == "int8"
    if in_8_bits and call.left >= 0:  # Keys share their scales, so the window's first stands for those behind it.
        positions[call.sink_tokens :].clamp_(min=end - start - len(q) - call.left)
    pages, slots = values.find_slots(call, torch.tensor(b, device="cpu"), start + positions)
    missing, bias = (pages < 0) | (pages >= len(call.k)), None
    index: tuple[Any, ...]
    if in_8_bits and missing.any():
        _note_missing(call)
        return q.new_tensor(math.nan), q.new_tensor(math.nan)
    if call.block_table is None and start < end and not missing.any() and not in_8_bits:
        index = int(pages[0]), slice(start, end)  # This copies nothing.
    else:
        index = pages.masked_fill(missing, 0).to(q.device), slots.to(q.device)
    k, v = (cache_format.read(cache, index, scale) for cache, scale in zip((call.k, call.v), scales, strict=True))
    if call.block_table is not None and not in_8_bits:  # A page behind a window may have been freed, and hold NaN.
        left, sinks = values.widest_window(call)
        v[sinks : max(len(v) - len(q) - left, 0)] = 0
    if missing.any():
        missing = missing.to(q.device)
        k[missing], v[missing] = 0, 0
        bias = torch.where(missing, math.nan, 0.0)[None, None, None]
    if call.fp8 and call.precision == OWN_PRECISION.get(q.dtype):
        call = call._replace(precision="ieee")  # Kernels apply the scales to sums, so they round no scaled value.
    slopes = None if call.alibi_slopes is None else call.alibi_slopes[None, b % len(call.alibi_slopes)]
    mask = dict(zip(mask_parts.TENSORS, mask_parts.of_sequence(call.mask, b), strict=False))
    alone = call._replace(
        q=q[None].to(k.dtype), k=k[None], v=v[None], bias=bias, alibi_slopes=slopes, cu_seqlens_q=None,
        cache_seqlens=None, max_seqlen_q=len(q), max_seqlen_k=len(k), **mask,  # type: ignore[arg-type]
    )  # fmt: skip
    out, lse = passes.forward(alone, int8.Forward) if in_8_bits else passes.forward(alone)
    if bias is not None and lse.isnan().any():
        _note_missing(call)
    out, lse = out[0], lse[0].mT
    if call.fp8:
        spoiled = torch.cat(scales, 1).isnan().any(1).repeat_interleave(q.shape[1] // k.shape[1])
        out[:, spoiled], lse[:, spoiled] = math.nan, math.nan
    return out.to(q.dtype), lse
