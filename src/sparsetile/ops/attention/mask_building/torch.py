"""Masks in PyTorch operations, for every call that the kernels do not take."""

import torch
from torch import Tensor

from sparsetile.ops.attention.arguments import UNBOUNDED
from sparsetile.ops.attention.call import SINKS_ONLY
from sparsetile.ops.attention.mask_building.call import (
    BAD_BASE,
    BAD_COUNTS,
    BAD_INDICES,
    BAD_NUMBERS,
    BAD_PLANE,
    BAD_STREAMING,
    BLOCK,
    Indices,
    Numbers,
    Patterns,
    Ranges,
)
from sparsetile.ops.attention.mask_building.lists import in_order
from sparsetile.ops.attention.mask_parts import BAD_ROW, LIST_END, RANGE_GROUP
from sparsetile.runtime.faults import Fault

_MAX_BOUND = 2**30  # as in head_patterns.cu


def _as_bytes(numbers: Tensor, fault: Fault) -> Tensor:
    keep = (numbers != 0).to(torch.uint8, memory_format=torch.contiguous_format)
    bad = (numbers != keep.to(numbers.dtype)).any(-1, keepdim=True)
    fault.note_if(bad)
    return keep.masked_fill_(bad, BAD_ROW)


def from_numbers(call: Numbers) -> Tensor:
    return _as_bytes(call.keep, BAD_NUMBERS)


def from_indices(call: Indices) -> Tensor:
    columns, blocks = call.columns(), call.key_blocks
    outside = (columns < -1) | (columns >= blocks)
    bad = outside.any(-1)
    BAD_INDICES.note_if(bad)
    if call.counts is not None:
        bad_counts = (call.counts < 0) | (call.counts.long() > columns.shape[-1])
        BAD_COUNTS.note_if(bad_counts)
        bad |= bad_counts
    if call.listed:
        return in_order(columns.int().masked_fill(outside | (columns < 0), LIST_END), bad[..., None]).view(
            call.mask_shape
        )
    # Ignored entries land in one more column, which is then cut off.
    keep = columns.new_zeros((*columns.shape[:-1], blocks + 1), dtype=torch.uint8)
    keep.scatter_(-1, columns.masked_fill(outside, -1) + 1, 1)
    return keep[..., 1:].masked_fill(bad[..., None], BAD_ROW).contiguous().view(call.mask_shape)


def from_ranges(call: Ranges) -> tuple[Tensor, Tensor]:
    starts, ends = (x.long().clamp(0, call.keys).int() for x in (call.starts, call.ends))
    empty = starts >= ends
    starts, ends = starts.masked_fill(empty, 0), ends.masked_fill(empty, 0)

    def grouped(x: Tensor, filling: int) -> Tensor:
        return torch.nn.functional.pad(x, (0, -x.shape[3] % RANGE_GROUP), value=filling).unflatten(3, (-1, RANGE_GROUP))

    first, ranges = starts.masked_fill(empty, call.keys), torch.stack((grouped(starts, 0), grouped(ends, 0)), -1)
    latest = ranges.amax(4)
    bounds = grouped(first, call.keys).amin(4), latest[..., 1], latest[..., 0], grouped(ends, call.keys).amin(4)
    return ranges.flatten(3, 4).contiguous(), torch.stack(bounds, -1).contiguous()


def _streaming_blocks(call: Patterns, sizes: Tensor) -> Tensor:
    sink, local = sizes[:, :, None, None].unbind(1)
    starts = call.cu_seqlens_q, call.cu_seqlens_k
    queries, keys = (x.long().diff().clamp(0, _MAX_BOUND).view(-1, 1, 1, 1) for x in starts)
    rows, cols = (torch.arange(n, device=sizes.device) for n in (call.rows, call.cols))
    if call.causal:
        ahead, behind = (keys - queries).clamp(min=0), (queries - keys).clamp(min=0)
        end = (ahead + BLOCK - 1) // BLOCK + 1 + rows[:, None] - behind // BLOCK
    else:
        end = (keys + BLOCK - 1) // BLOCK
    return (cols < sink) | ((cols < end) & (cols >= end - local))


def from_patterns(call: Patterns) -> tuple[Tensor, Tensor, Tensor]:
    types, planes = call.types, call.plane_numbers()
    keep, lefts, sinks = (types.new_empty(shape, dtype=dtype) for shape, dtype in call.results)
    sizes = types.new_full((call.heads, 2), -1) if call.streaming is None else call.streaming.reshape(-1, 2)
    sizes = sizes.long().clamp(max=_MAX_BOUND)
    bad_plane, bad_streaming = (types > 0) & (planes >= call.planes), (types < 0) & (sizes < 0).any(1)
    BAD_PLANE.note_if(bad_plane)
    BAD_STREAMING.note_if(bad_streaming)
    bad = bad_plane | bad_streaming
    if call.has_blocks:
        keep.fill_(1)
        kinds = types[:, None, None]
        if call.base is not None and call.planes:
            base = call.base if call.base.dtype == torch.bool else _as_bytes(call.base, BAD_BASE)
            keep.copy_(base[:, planes.clamp(0, call.planes - 1)].masked_fill_(kinds <= 0, 1))
        if not call.has_windows:
            keep *= _streaming_blocks(call, sizes) | (kinds >= 0)
        keep.masked_fill_(bad[:, None, None], BAD_ROW)
    if call.has_windows:
        (sink, local), streams = sizes.unbind(1), (types < 0) & ~bad
        lefts.copy_(torch.where(streams, torch.where(local == 0, SINKS_ONLY, local - 1), UNBOUNDED))
        sinks.copy_(torch.where(streams, sink, 0))
        if not call.has_blocks:
            sinks.masked_fill_(bad, -1)
    return keep, lefts, sinks
