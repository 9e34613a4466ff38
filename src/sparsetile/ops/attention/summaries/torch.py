"""Summaries in PyTorch. Like attention over a cache on this back end, it reads lengths and pages on the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetile.ops.attention.arguments import sum_dtype
from sparsetile.ops.attention.cache_writing.call import bad_slots
from sparsetile.ops.attention.mask_parts import LIST_END
from sparsetile.ops.attention.selection.cache import find_slots, survey
from sparsetile.ops.attention.summaries.call import (
    BAD_SLOTS,
    CHOICE_FAULTS,
    CLASSES,
    SPAN,
    UPDATE_FAULTS,
    Choice,
    Update,
)

_CHUNK = 2**22
"""About how many values a temporary tensor holds."""


def update(call: Update) -> None:
    k, summaries = call.k, call.summaries
    if not k.numel():
        return
    for some in _written_spans(call).to(k.device).split(max(1, _CHUNK // (SPAN * k[0, 0].numel()))):
        pages, spans = some // summaries.shape[1], some % summaries.shape[1]
        slots = (spans[:, None] * SPAN + torch.arange(SPAN, device=k.device)).clamp(max=k.shape[1] - 1)
        summaries[pages, spans] = _summarize(k[pages[:, None], slots].to(sum_dtype(k))).to(k.dtype)


def _summarize(keys: Tensor) -> Tensor:
    """Of `(spans, slots, Hkv, D)`. Offsets are measured in units of the largest, so that no power of them overflows."""
    mean = keys.mean(1, keepdim=True)
    offsets = keys - mean
    unit = offsets.abs().amax((1, 3), keepdim=True)
    squares = (offsets / unit.where(unit > 0, 1)).square()
    weights = squares.sum(3, keepdim=True).square()
    centre = mean + (offsets * (weights / weights.sum(1, keepdim=True).clamp(min=1))).sum(1, keepdim=True)
    return torch.cat((centre, unit * _by_class(squares.mean(1, keepdim=True)).mean(-2).sqrt()), 3)[:, 0]


def _by_class(channels: Tensor) -> Tensor:
    """`(..., channels of a class, classes)`, padded with zeros."""
    return F.pad(channels, (0, -channels.shape[-1] % CLASSES)).unflatten(-1, (-1, CLASSES))


def _written_spans(call: Update) -> Tensor:
    """Each as `page * spans of a page + span`."""
    (count, size), per_page = call.k.shape[:2], call.summaries.shape[1]
    if call.slots is not None:
        bad = bad_slots(call.slots, call.k)
        BAD_SLOTS.note_if(bad)
        slots = call.slots[~bad & (call.slots >= 0)].long()
        return (slots // size * per_page + slots % size // SPAN).unique()
    if call.cache_seqlens is None:
        return torch.arange(count * per_page, device="cpu")
    reader, found = call.reader, [torch.empty(0, dtype=torch.int64, device="cpu")]
    for b, keys in enumerate(survey(reader, UPDATE_FAULTS)):
        if keys:
            firsts = torch.arange(keys[-call.new_tokens :].start // SPAN * SPAN, keys.stop, SPAN, device="cpu")
            pages, slots, missing = find_slots(reader, b, firsts, UPDATE_FAULTS)
            found.append((pages * per_page + slots // SPAN)[~missing])
    return torch.cat(found).unique()


def choose(call: Choice) -> Tensor:
    lists = call.q.new_full(call.lists_shape, LIST_END, dtype=torch.int32)
    with torch.autocast(call.q.device.type, enabled=False):
        for b, keys in enumerate(survey(call.reader, CHOICE_FAULTS)):
            if keys is None:
                lists[b] = -1
            elif keys and call.q.numel():
                _choose_one(call, b, keys, lists[b, :, 0])
    return lists


def _choose_one(call: Choice, b: int, keys: range, lists: Tensor) -> None:
    blocks, end = -(-len(keys) // call.block_size), max((len(keys) - call.latest) // call.block_size, 1)
    numbers, wanted = torch.arange(blocks, device=lists.device), max(call.budget(blocks) - (1 + blocks - end), 0)
    if wanted >= end - 1:
        lists[:, :blocks] = numbers
        return
    estimates = _estimates(call, b, keys.start + torch.arange(1, end, device="cpu") * call.block_size)
    if estimates is None:
        lists.fill_(-1)
        return
    gaps = (estimates.amax(2, keepdim=True) - estimates).amin(1)
    lists[:, 0] = 0
    lists[:, 1 : 1 + wanted] = 1 + gaps.argsort(dim=1, stable=True)[:, :wanted].sort().values
    lists[:, 1 + wanted : 1 + wanted + blocks - end] = numbers[end:]
    lists.masked_fill_(~estimates.isfinite().flatten(1).all(1, keepdim=True), -1)


def _estimates(call: Choice, b: int, firsts: Tensor) -> Tensor | None:
    """`(Hkv, queries of its heads, blocks)` for the blocks that start at `firsts`, or None if a page is missing."""
    size, dtype = call.block_size, sum_dtype(call.q)
    offsets = torch.arange(0, size + (0 if call.cache_starts is None else 1), SPAN, device="cpu").clamp(max=size - 1)
    pages, slots, missing = find_slots(call.reader, b, (firsts[:, None] + offsets).flatten(), CHOICE_FAULTS)
    if missing.any():
        return None
    summaries = call.summaries[pages.to(call.q.device), slots.to(call.q.device) // SPAN].to(dtype)
    q = call.q[b].to(dtype).unflatten(1, (call.k.shape[2], -1)).transpose(0, 1).flatten(1, 2)
    estimates = torch.cat((q, _by_class(q).norm(dim=-2)), -1) @ summaries.permute(1, 2, 0)
    return estimates.unflatten(2, (len(firsts), -1)).amax(3)
