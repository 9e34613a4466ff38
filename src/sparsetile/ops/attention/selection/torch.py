"""`select_blocks` in PyTorch, a few sequences and rows of blocks at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.attention.arguments import sum_dtype
from sparsetile.ops.attention.cache_format import head_scales, scales_of
from sparsetile.ops.attention.mask_parts import BAD_ROW, LIST_END
from sparsetile.ops.attention.selection.cache import find_slots, survey
from sparsetile.ops.attention.selection.call import (
    BAD_CU_SEQLENS,
    BAD_MAX_SEQLEN,
    BAD_SCALES,
    BAD_TOP_K,
    BAD_TOP_P,
    CACHE_FAULTS,
    FILLER_KEYS,
    Call,
)
from sparsetile.ops.attention.selection.rows import row_starts
from sparsetile.runtime.faults import Fault

_CHUNK = 2**22
"""About how many values a temporary tensor holds, unless one sequence's keys or one row of blocks needs more."""


class _Sequences(NamedTuple):
    """The queries or the keys of a few sequences."""

    tokens: Tensor  # (n, length, heads, D), or all the packed tokens
    starts: Tensor | None  # (n,) when packed
    lengths: Tensor  # (n,)
    shortest: int  # bounds of `lengths` that the host knows
    longest: int


class _Target(NamedTuple):
    """Where the rows of a few sequences go."""

    keep: Tensor  # (n, H, rows, width), or all of a packed batch's rows and a spare one
    starts: Tensor | None  # (n + 1,) when packed
    scores: Tensor  # (n, H, rows, cols), or empty

    def part(self, first: int, count: int) -> "_Target":
        own = slice(first, first + count)
        if self.starts is None:
            return _Target(self.keep[own], None, self.scores[own])
        return _Target(self.keep, self.starts[first:][: count + 1], self.scores[own])


def select(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    ((batch, heads, rows, width), dtype), packed = call.results[0], call.cu_seqlens_q is not None
    nothing, mark = (LIST_END, -1) if call.listed else (0, BAD_ROW)
    keep = call.q.new_full((batch, heads, rows + packed, width), nothing, dtype=dtype)
    starts, scores = call.q.new_empty(0, dtype=torch.int32), call.q.new_zeros(call.results[2][0], dtype=torch.float32)
    if call.top_ps is not None:
        call = call._replace(top_ps=call.top_ps.to(sum_dtype(call.q)).expand(heads))
    if call.top_ks is not None:
        call = call._replace(top_ks=call.top_ks.expand(heads))
    bad = None
    if call.cu_seqlens_q is not None:
        starts_k = torch.zeros_like(call.cu_seqlens_q) if call.cu_seqlens_k is None else call.cu_seqlens_k
        bad = _bad_sequences(call, torch.stack((call.cu_seqlens_q, starts_k)).long())
        starts = row_starts(call.cu_seqlens_q, ~bad, call.block_q, call.mask_shape[2], rows)
    target = _Target(keep, starts if packed else None, scores)
    with torch.autocast(call.q.device.type, enabled=False):
        if call.cache_seqlens is not None:
            bad = _select_from_cache(call, target, bad)
        elif call.has_pairs:
            _select_batch(call, target)
    if bad is not None and not packed:
        keep.masked_fill_(bad[:, None, None, None], mark)
    elif bad is not None:
        owners = torch.searchsorted(starts[1:], torch.arange(rows, device=keep.device), right=True)
        keep = keep[:, :, :rows].masked_fill(torch.nn.functional.pad(bad, (0, 1))[owners, None], mark).contiguous()
    if bad is not None and call.return_scores:
        scores.masked_fill_(bad[:, None, None, None], math.nan)
    for fault, bad in _bad_heads(call):
        fault.note_if(bad)
        keep.masked_fill_(bad[:, None, None], mark)
        if call.return_scores:
            scores.masked_fill_(bad[:, None, None], math.nan)
    return keep, starts, scores


def _bad_heads(call: Call) -> Iterator[tuple[Fault, Tensor]]:
    if call.top_ps is not None:
        yield BAD_TOP_P, ~((call.top_ps > 0) & (call.top_ps <= 1))
    if call.top_ks is not None:
        yield BAD_TOP_K, call.top_ks < 1


def _bad_sequences(call: Call, starts: Tensor) -> Tensor:
    """Bool `(B,)` from both sides' `starts (2, B + 1)`, by the rule of ../values.py but without waiting for a GPU."""
    tokens, longest = (
        torch.stack([starts.new_full((1,), size) for size in sizes])
        for sizes in ((len(call.q), len(call.k)), (call.longest_q, call.longest_k))
    )
    falls = torch.nn.functional.pad(starts.diff() < 0, (1, 1))
    suspect = (starts < 0) | (starts > tokens) | falls[:, 1:] | falls[:, :-1]
    suspects = suspect.any(0)
    before, after = suspects.cumsum(0) == 0, suspects.flip(0).cumsum(0).flip(0) == 0
    overlap = torch.where(before, starts, 0).amax(1) > torch.where(after, starts, tokens).amin(1)
    sound = (before[1:] | after[:-1]) & ~(suspects.any() & overlap.any())
    too_long = sound & (starts.diff() > longest)
    for side in range(2):
        BAD_CU_SEQLENS[side].note_if(suspect[side])
        BAD_MAX_SEQLEN[side].note_if(too_long[side])
    return ~sound | too_long.any(0)


def _select_batch(call: Call, target: _Target) -> None:
    """Sets the chosen entries of a mask that keeps nothing."""
    heads, dim = call.q.shape[-2:]
    count = max(1, _CHUNK // (heads * dim * max(call.longest_q, call.longest_k, call.block_q, call.block_k)))
    for first in range(0, call.batch, count):
        queries = _sequences(call.q, call.cu_seqlens_q, call.longest_q, first, count)
        keys = _sequences(call.k, call.cu_seqlens_k, call.longest_k, first, count)
        if queries.longest and keys.longest:
            _select_sequences(call, queries, keys, target.part(first, count))


def _select_from_cache(call: Call, target: _Target, bad: Tensor | None) -> Tensor:
    """The same for one sequence after another. Returns those that are `bad`, or have a bad length or page."""
    reader, q, counts = call.reader, call.q, None
    if bad is None:
        bad = q.new_zeros(call.batch, dtype=torch.bool)
    elif call.cu_seqlens_q is not None:
        counts = (call.cu_seqlens_q.diff() * ~bad).cpu().long()
    if reader.fp8 and q.numel():  # The scale goes into q, so that the keys stay as they are stored.
        scales = head_scales(scales_of(reader)[0], call.k, BAD_SCALES[0])
        q = q.float() * scales.repeat_interleave(q.shape[-2] // len(scales), 0)
    for b, positions in enumerate(survey(reader, CACHE_FAULTS, counts)):
        pages, slots, missing = find_slots(reader, b, torch.arange(len(positions or ()), device="cpu"), CACHE_FAULTS)
        if positions is None or missing.any():
            bad[b] = True
        elif positions and q.numel():
            k = call.k[pages.to(q.device), slots.to(q.device)].to(q.dtype)
            queries = _sequences(q, call.cu_seqlens_q, call.longest_q, b, 1)
            _select_sequences(call, queries, _sequences(k[None], None, len(k), 0, 1), target.part(b, 1))
    return bad


def _sequences(tokens: Tensor, cu_seqlens: Tensor | None, longest: int, first: int, count: int) -> _Sequences:
    if cu_seqlens is None:
        tokens = tokens[first : first + count]
        return _Sequences(tokens, None, torch.full(tokens.shape[:1], longest, device=tokens.device), longest, longest)
    bounds = cu_seqlens[first : first + count + 1].long().clamp(0, tokens.shape[0])
    lengths = bounds.diff().clamp(0, longest)
    known = (int(lengths.min()), int(lengths.max())) if tokens.is_cpu else (0, longest)
    return _Sequences(tokens, bounds[:-1], lengths, *known)


def _select_sequences(call: Call, queries: _Sequences, keys: _Sequences, target: _Target) -> None:
    (group_q, group_k), count, heads = call.groups, len(queries.lengths), call.q.shape[-2]
    rows = math.ceil(queries.longest / call.block_q)
    columns = math.ceil((keys.longest + (call.lag if call.causal else 0)) / call.block_k)  # See `_standing`.
    key_groups = _key_groups(call, keys, columns * call.block_k)
    row_size = max(call.block_q * call.q.shape[-1], call.block_q // group_q * key_groups.shape[2])
    step = max(1, _CHUNK // (count * heads * row_size))
    for row in range(0, rows, step):
        end_row = min(row + step, rows)
        begin, end, seen = row * call.block_q, end_row * call.block_q, columns
        if call.causal:
            seen = min(columns, math.ceil((end + keys.longest - queries.shortest) / call.block_k))
        if seen <= 0:
            continue
        firsts, counts = _group_spans(queries, begin - call.lag, end - call.lag, group_q)
        scores = _scores(call, _query_groups(call, queries, firsts, counts), key_groups, seen * call.block_k // group_k)
        masses = _masses(call, scores, keys, _key_groups_seen(call, queries, keys, firsts, counts))
        if call.share_heads:
            masses = masses.unflatten(1, (-1, call.sharing)).sum(2)
        visible, forced = _standing(call, queries, keys, begin, end, seen)
        chosen = _choose(call, masses, visible, forced)
        if call.return_scores:
            totals = masses.sum(3, keepdim=True)
            shares = (masses / totals.masked_fill_(totals == 0, 1)).masked_fill_(~visible, 0)
            target.scores[:, :, row:end_row, :seen] = shares[..., : call.mask_shape[3]]
        _store(target, row, _as_lists(chosen, call.width) if call.listed else chosen[..., : call.mask_shape[3]])


def _as_lists(chosen: Tensor, width: int) -> Tensor:
    """A row that does not fit has a NaN estimate. It is marked, so that attention still shows the NaN."""
    blocks = torch.where(chosen, torch.arange(chosen.shape[3], dtype=torch.int32, device=chosen.device), LIST_END)
    lists = blocks.topk(min(width, chosen.shape[3]), largest=False).values
    return lists.masked_fill_(chosen.sum(3, keepdim=True) > width, -1)


def _store(target: _Target, first_row: int, values: Tensor) -> None:
    """`values` are `(n, H, rows, entries)`."""
    (keep, starts, _), (rows, entries) = target, values.shape[2:]
    if starts is None:
        keep[:, :, first_row : first_row + rows, :entries] = values
        return
    places = starts[:-1, None] + torch.arange(first_row, first_row + rows, device=keep.device)
    places.masked_fill_(places >= starts[1:, None], keep.shape[2] - 1)
    keep[0][:, places, :entries] = values.transpose(0, 1).to(keep.dtype)


def _group_spans(side: _Sequences, begin: int, end: int, group: int) -> tuple[Tensor, Tensor]:
    """The first token and the number of tokens of each group from position `begin` to `end`, as `(n, groups)`."""
    edges = torch.arange(begin, end + 1, group, device=side.lengths.device).clamp(min=0)
    edges = edges.minimum(side.lengths[:, None])
    return edges[:, :-1], edges.diff()


def _gather(side: _Sequences, positions: Tensor) -> Tensor:
    """A copy of the tokens at `positions (n, ...)`. Those past a sequence's end are arbitrary."""
    sequences = torch.arange(len(positions), device=positions.device).view(-1, *[1] * (positions.dim() - 1))
    if side.starts is None:
        return side.tokens[sequences, positions.clamp(max=side.longest - 1)]
    return side.tokens[(side.starts[sequences] + positions).clamp(max=len(side.tokens) - 1)]


def _means(side: _Sequences, firsts: Tensor, counts: Tensor, group: int) -> Tensor:
    """`(n, groups, heads, D)`, for groups of at most `group` tokens."""
    slots = torch.arange(group, device=firsts.device)
    tokens = _gather(side, firsts[..., None] + slots)
    tokens.masked_fill_((slots >= counts[..., None])[..., None, None], 0)
    return tokens.sum(2, dtype=sum_dtype(tokens)) / counts.clamp(min=1)[..., None, None]


def _query_groups(call: Call, queries: _Sequences, firsts: Tensor, counts: Tensor) -> Tensor:
    """`(n, H, groups, width)`: each group's mean, or its queries in reverse, which a short group repeats evenly."""
    if call.method == "pooled":
        return _means(queries, firsts, counts, call.block_q).transpose(1, 2)
    slots = torch.arange(call.stride - 1, -1, -1, device=firsts.device)
    groups = _gather(queries, firsts[..., None] + slots * counts[..., None] // call.stride)
    return groups.to(sum_dtype(groups)).permute(0, 3, 1, 2, 4).flatten(3)


def _key_groups(call: Call, keys: _Sequences, end: int) -> Tensor:
    """`(n, Hkv, groups, width)`: each group's mean, or its keys, which a short group fills up with the filler."""
    if call.method == "pooled":
        return _means(keys, *_group_spans(keys, 0, end, call.block_k), call.block_k).transpose(1, 2).contiguous()
    lengths = keys.lengths[:, None]
    counts, positions = lengths.clamp(max=FILLER_KEYS), torch.arange(end, device=lengths.device)
    filler = (
        _means(keys, lengths - counts, counts, min(FILLER_KEYS, keys.longest)).to(call.k.dtype).to(keys.tokens.dtype)
    )
    tokens = _gather(keys, positions.expand(len(lengths), -1))
    torch.where((positions < lengths)[..., None, None], tokens, filler, out=tokens)
    return tokens.to(sum_dtype(tokens)).unflatten(1, (-1, call.stride)).permute(0, 3, 1, 2, 4).flatten(3).contiguous()


def _key_groups_seen(call: Call, queries: _Sequences, keys: _Sequences, firsts: Tensor, counts: Tensor) -> Tensor:
    """`(n, groups)`. Without lookahead, a causal query group sees only key groups that end by its last query."""
    group_k, seen = call.groups[1], keys.lengths[:, None]
    if call.causal:
        seen = seen - (queries.lengths[:, None] - firsts - counts)
    if call.lookahead or not call.causal:
        seen = seen + group_k - 1
    return torch.where(counts > 0, seen // group_k, 0)


def _scores(call: Call, query_groups: Tensor, key_groups: Tensor, columns: int) -> Tensor:
    """`(n, H, query groups, columns)`, for the first `columns` key groups."""
    count, heads, groups, width = query_groups.shape
    products = query_groups.reshape(count, key_groups.shape[1], -1, width) @ key_groups[:, :, :columns].mT
    return products.view(count, heads, groups, -1).mul_(call.scale / (width // call.q.shape[-1]))


def _masses(call: Call, scores: Tensor, keys: _Sequences, seen: Tensor) -> Tensor:
    """`(n, H, rows, cols)`. Overwrites `scores`."""
    (group_q, group_k), columns = call.groups, scores.shape[-1]
    if call.method == "pooled":  # A short block counts for the keys that it has.
        scores += (_group_spans(keys, 0, columns * group_k, group_k)[1].to(scores.dtype) / group_k).log()[:, None, None]
    hidden = torch.arange(columns, device=scores.device) >= seen[:, None, :, None]
    weights = scores.masked_fill_(hidden, -math.inf).softmax(-1).masked_fill_(hidden, 0)
    rows = weights.unflatten(2, (-1, call.block_q // group_q)).sum(3)
    return rows.unflatten(3, (-1, call.block_k // group_k)).sum(4)


def _standing(
    call: Call, queries: _Sequences, keys: _Sequences, begin: int, end: int, columns: int
) -> tuple[Tensor, Tensor]:
    """The blocks that are visible, and those that count first and are kept if visible: `(n, 1, rows, cols)`."""
    first_keys = torch.arange(columns, device=call.q.device) * call.block_k
    firsts, counts = (x[:, None, :, None] for x in _group_spans(queries, begin, end, call.block_q))
    length_q, length_k = queries.lengths[:, None, None, None], keys.lengths[:, None, None, None]
    diagonal = firsts + length_k - length_q
    visible = (counts > 0) & (first_keys < (diagonal + counts if call.causal else length_k))
    if not call.causal:
        return visible, torch.zeros_like(visible)
    # Without lookahead a short last row counts as a whole one, or its choice would depend on the tokens that follow.
    reached = visible if call.lookahead else first_keys < diagonal + call.block_q
    return visible, reached & ((first_keys == 0) | (first_keys + call.block_k > diagonal))


def _choose(call: Call, masses: Tensor, visible: Tensor, forced: Tensor) -> Tensor:
    order = masses.masked_fill(forced, math.inf).argsort(dim=-1, descending=True, stable=True)
    sums = torch.nn.functional.pad(masses.gather(-1, order), (1, 0)).cumsum(-1)
    before, total = sums[..., :-1], sums[..., -1:]
    share = call.top_p if call.top_ps is None else call.top_ps[:, None, None]
    wanted = (before < share * total) | (share >= 1)
    wanted[..., call.top_k :] = False
    if call.top_ks is not None:
        wanted &= torch.arange(wanted.shape[3], device=wanted.device) < call.top_ks[:, None, None]
    chosen = torch.zeros_like(wanted).scatter(-1, order, wanted)
    return visible & (chosen | forced | total.isnan())
