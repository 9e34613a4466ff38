"""Bad values in attention's lengths, offsets and pages: the faults that kernels note, and the same rules on the host.

An entry of `cu_seqlens` is suspect if it lies outside its tensor, or belongs to a pair of neighbours that decreases.
The sequences before the first suspect entry of either side, and those after the last, are sound. All tokens between
them are spoiled, and every token is if the two runs overlap. A sequence above its `max_seqlen`, or longer
than its mask, is spoiled too.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.attention.arguments import check_sequence_starts
from sparsetile.ops.attention.cache_format import check_scale_values, scale_faults, scales_of
from sparsetile.ops.attention.call import SINKS_ONLY, Call
from sparsetile.runtime.faults import Fault

CU_SEQLENS = tuple(
    Fault("attention", f"cu_seqlens_{side}", f"that decrease, or that lie outside {side}'s tokens") for side in "qk"
)
MAX_SEQLEN = tuple(
    Fault("attention", f"a max_seqlen_{side}", "below the length of a sequence, or a block_mask too short for it")
    for side in "qk"
)
SINK_TOKENS = Fault("attention", "sink_tokens", "below 0")

CACHE_SEQLENS = Fault("attention_with_cache", "cache_seqlens", "below 0, or with no room for the new tokens")
CACHE_STARTS = Fault("attention_with_cache", "cache_starts", "below 0 or above cache_seqlens")
BLOCK_TABLE = Fault("attention_with_cache", "a block_table", "with a page in use that the cache does not have")
CACHE_ROWS = Fault("attention_with_cache", "cache_rows", "that the cache does not have")
SHARED_PAGE = Fault("attention_with_cache", "a block_table", "that sends two new tokens to one slot")
SHARED_ROW = Fault("attention_with_cache", "cache_rows", "that send two new tokens to one slot")
CACHE_SCALES = scale_faults("attention_with_cache")


class Soundness(NamedTuple):
    sequences: Tensor  # bool (B,): those that can be computed
    spoiled: list[Tensor]  # bool (tokens,) for the queries, and for the keys if they are packed
    faults: list[Fault]


def survey_packing(call: Call) -> Soundness:
    """Of a packed call. It reads the values, and so waits for the GPU. Its results are on the CPU."""
    given = (call.cu_seqlens_q, call.q, call.longest_q), (call.cu_seqlens_k, call.k, call.longest_k)
    sides = [(starts.cpu().long(), len(x), longest) for starts, x, longest in given if starts is not None]
    batch, faults, suspects = call.batch, [], []
    for (starts, tokens, _), fault in zip(sides, CU_SEQLENS, strict=False):
        falls = (starts.diff() < 0).nonzero()[:, 0]
        found = torch.cat((((starts < 0) | (starts > tokens)).nonzero()[:, 0], falls, falls + 1)).tolist()
        suspects += found
        faults += [fault] if found else []

    sound, spoiled = torch.ones(batch, dtype=torch.bool, device="cpu"), []
    gaps = [(0, 0)] * len(sides)
    if suspects:
        first, last = min(suspects), max(suspects)
        gaps = [(int(s[first - 1]) if first else 0, int(s[last + 1]) if last < batch else n) for s, n, _ in sides]
        if any(begin > end for begin, end in gaps):
            first, last, gaps = 0, batch, [(0, tokens) for _, tokens, _ in sides]
        sound[max(first - 1, 0) : last + 1] = False
    too_long = [sound & (starts.diff() > longest) for starts, _, longest in sides]
    faults += [fault for fault, found in zip(MAX_SEQLEN, too_long, strict=False) if found.any()]
    refused = torch.stack(too_long).any(0)
    for (starts, tokens, _), (begin, end) in zip(sides, gaps, strict=True):
        spoiled.append(torch.zeros(tokens, dtype=torch.bool, device="cpu"))
        spoiled[-1][begin:end] = True
        for b in refused.nonzero()[:, 0].tolist():
            spoiled[-1][starts[b] : starts[b + 1]] = True
    return Soundness(sound & ~refused, spoiled, faults)


class CacheUse(NamedTuple):
    """What each sequence does with a KV cache, as int64 `(B,)` on the CPU."""

    queries: Tensor
    starts: Tensor
    lengths: Tensor  # before the new tokens
    new: Tensor
    bad_length: Tensor  # bool; a sequence with no queries and no new tokens is padding, and has no faults
    bad_start: Tensor


def survey_cache(call: Call, queries: Tensor | None) -> CacheUse:
    """`queries` holds each sequence's number of them, if they are packed."""
    assert call.cache_seqlens is not None
    lengths = call.cache_seqlens.cpu().long()
    queries = torch.full_like(lengths, call.max_seqlen_q) if queries is None else queries
    new = torch.zeros_like(lengths)
    if call.new_k is not None:
        new = queries if call.new_k.dim() == 3 else new + call.new_k.shape[1]
    starts = torch.zeros_like(lengths) if call.cache_starts is None else call.cache_starts.cpu().long()
    no_keys = lengths == -new  # Engines pad a batch with such sequences, whose new tokens go nowhere.
    starts, lengths, new = (x.masked_fill(no_keys, 0) for x in (starts, lengths, new))
    active = (queries > 0) | (new > 0)
    bad_length = active & ((lengths < 0) | (lengths > call.longest_k - new))
    return CacheUse(
        queries, starts, lengths, new, bad_length, active & ~bad_length & ((starts < 0) | (starts > lengths))
    )


def find_slots(call: Call, sequences: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The page or row that is named for each position of these sequences, and the slot in it. All are on the CPU."""
    if call.block_table is not None:
        page_size = call.k.shape[1]
        return call.block_table.cpu().long()[sequences, positions // page_size], positions % page_size
    rows = sequences if call.cache_rows is None else call.cache_rows.cpu().long()[sequences]
    return rows.expand_as(positions), positions


class Writes(NamedTuple):
    """Each new token of the sequences whose lengths are valid."""

    sequences: Tensor
    tokens: Tensor  # counted within the sequence's new ones
    pages: Tensor
    slots: Tensor
    missing: Tensor  # bool: the page does not exist
    clashing: Tensor  # bool: another token goes to the same slot


def survey_writes(call: Call, use: CacheUse) -> Writes:
    counts = use.new.masked_fill(use.bad_length | use.bad_start, 0)
    sequences = torch.repeat_interleave(counts)
    tokens = torch.arange(len(sequences), device="cpu") - (counts.cumsum(0) - counts)[sequences]
    pages, slots = find_slots(call, sequences, use.lengths[sequences] + tokens)
    missing = (pages < 0) | (pages >= len(call.k))
    places = (pages * call.k.shape[1] + slots).masked_fill(missing, -1)
    _, group, sharers = places.unique(return_inverse=True, return_counts=True)
    return Writes(sequences, tokens, pages, slots, missing, ~missing & (sharers[group] > 1))


def check_values(call: Call) -> None:
    """Raises for the first bad value. It reads the values, and so waits for the GPU."""
    for side, starts, x, bound, longest in (
        ("q", call.cu_seqlens_q, call.q, call.max_seqlen_q, call.longest_q),
        ("k", call.cu_seqlens_k, call.k, call.max_seqlen_k, call.longest_k),
    ):
        if starts is not None:
            check_sequence_starts(side, starts, x.shape[0], bound)
            if call.masked and call.batch and (length := int(starts.diff().max())) > longest:
                raise ValueError(f"block_mask covers {longest} tokens of {side}, but a sequence has {length}")
    if call.sinks is not None and (call.sinks < 0).any():
        raise ValueError(f"sink_tokens must be at least 0, got {call.sinks.tolist()}")
    if call.cached:
        check_scale_values(scales_of(call))
        _check_cache(call)


def _first(faults: Tensor) -> Any:
    return int(faults.nonzero()[0, 0]) if faults.any() else None


def _check_cache(call: Call) -> None:
    use = survey_cache(call, None if call.cu_seqlens_q is None else call.cu_seqlens_q.cpu().long().diff())
    if (b := _first(use.bad_length)) is not None:
        raise ValueError(
            f"cache_seqlens[{b}] must be at least 0 and leave room for {use.new[b]} new tokens in the cache's capacity "
            f"of {call.longest_k}, got {use.lengths[b]}"
        )
    if (b := _first(use.bad_start)) is not None:
        raise ValueError(
            f"cache_starts[{b}] must be from 0 to cache_seqlens[{b}] = {use.lengths[b]}, got {use.starts[b]}"
        )
    pages = call.cache_rows if call.block_table is None else call.block_table
    if pages is None:
        return
    table, count = (
        pages.cpu().long().reshape(call.batch, 1 if call.block_table is None else pages.shape[1]),
        len(call.k),
    )
    missing = (_entries_in_use(call, use, table.shape[1]) & ((table < 0) | (table >= count))).nonzero()
    if len(missing):
        b, entry = missing[0].tolist()
        place, kind = (
            (f"cache_rows[{b}]", "rows") if call.block_table is None else (f"block_table[{b}, {entry}]", "pages")
        )
        raise ValueError(f"{place} must be one of the cache's {count} {kind}, got {table[b, entry]}")
    writes = survey_writes(call, use)
    if (at := _first(writes.clashing)) is not None:
        name, kind = ("cache_rows", "row") if call.block_table is None else ("block_table", "page")
        raise ValueError(
            f"{name} must not send two new tokens to one slot, but sequence {writes.sequences[at]} shares slot "
            f"{writes.slots[at]} of {kind} {writes.pages[at]}; copy a shared {kind} before appending to it"
        )


def widest_window(call: Call) -> tuple[int, int]:
    """The greatest left bound of any head, and the most sink tokens. It may wait for the GPU."""
    lefts = [call.left] if call.lefts is None else call.lefts.tolist()
    left = max([-1 if left == SINKS_ONLY else call.max_seqlen_k if left < 0 else left for left in lefts], default=0)
    return left, call.sink_tokens if call.sinks is None else max(call.sinks.tolist(), default=0)


def _entries_in_use(call: Call, use: CacheUse, entries: int) -> Tensor:
    """Bool `(B, entries)`. An engine may free the pages that a sliding window has left behind."""
    size = call.k.shape[1]
    low = torch.arange(entries, device="cpu") * size
    ends = use.lengths + use.new

    def holding(begin: Tensor, end: Tensor) -> Tensor:
        return torch.maximum(low, begin[:, None]) < torch.minimum(low + size, end[:, None])

    left, sinks = widest_window(call)
    read = holding(torch.maximum(use.starts, ends - use.queries - left), ends)
    read |= holding(use.starts, torch.minimum(use.starts + sinks, ends))
    return (read & (use.queries > 0)[:, None]) | holding(use.lengths, ends)
