"""`select_blocks` in PyTorch, a few sequences and rows of blocks at a time."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.attention.arguments import sum_dtype
from sparsetile.ops.attention.selection.call import SelectionCall

_CHUNK = 2**22
"""About how many values a temporary tensor holds, unless one sequence's keys or one row of blocks needs more."""


class _Sequences(NamedTuple):
    """The queries or the keys of a few sequences."""

    tokens: Tensor  # (n, length, heads, D), or all the packed tokens
    starts: Tensor | None  # (n,) when packed
    lengths: Tensor  # (n,)
    shortest: int  # bounds of `lengths` that the host knows
    longest: int


def select(call: SelectionCall, keep: Tensor) -> None:
    """Sets the chosen entries of `keep`, which holds zeros."""
    heads, dim = call.q.shape[-2:]
    count = max(1, _CHUNK // (heads * dim * max(call.longest_q, call.longest_k, call.block_q, call.block_k)))
    with torch.autocast(call.q.device.type, enabled=False):
        for first in range(0, call.batch, count):
            queries = _sequences(call.q, call.cu_seqlens_q, call.longest_q, first, count)
            keys = _sequences(call.k, call.cu_seqlens_k, call.longest_k, first, count)
            if queries.longest and keys.longest:
                _select_sequences(call, queries, keys, keep[first : first + count])


def _sequences(tokens: Tensor, cu_seqlens: Tensor | None, longest: int, first: int, count: int) -> _Sequences:
    if cu_seqlens is None:
        tokens = tokens[first : first + count]
        return _Sequences(tokens, None, torch.full(tokens.shape[:1], longest, device=tokens.device), longest, longest)
    bounds = cu_seqlens[first : first + count + 1].long().clamp(0, tokens.shape[0])
    lengths = bounds.diff().clamp(0, longest)
    known = (int(lengths.min()), int(lengths.max())) if tokens.is_cpu else (0, longest)
    return _Sequences(tokens, bounds[:-1], lengths, *known)


def _select_sequences(call: SelectionCall, queries: _Sequences, keys: _Sequences, keep: Tensor) -> None:
    (group_q, group_k), (count, heads) = call.groups, keep.shape[:2]
    rows, columns = math.ceil(queries.longest / call.block_q), math.ceil(keys.longest / call.block_k)
    key_groups = _summarise(call, keys, 0, columns * call.block_k, group_k).flatten(3).contiguous()
    row_size = max(call.block_q * call.q.shape[-1], call.block_q // group_q * key_groups.shape[2])
    step = max(1, _CHUNK // (count * heads * row_size))
    for row in range(0, rows, step):
        end_row = min(row + step, rows)
        begin, end, seen = row * call.block_q, end_row * call.block_q, columns
        if call.causal:
            seen = min(columns, math.ceil((end + keys.longest - queries.shortest) / call.block_k))
        if seen <= 0:
            continue
        query_groups = _summarise(call, queries, begin, end, group_q).flip(3).flatten(3)
        last_keys = _last_keys(call, queries, keys, begin, end, group_q)
        masses = _masses(call, query_groups, key_groups[:, :, : seen * call.block_k // group_k], last_keys)
        keep[:, :, row:end_row, :seen] = _choose(call, masses, *_standing(call, queries, keys, begin, end, seen))


def _summarise(call: SelectionCall, side: _Sequences, begin: int, end: int, group: int) -> Tensor:
    """Positions `begin` to `end` as `(n, heads, groups, group, D)`, zero past the length. Pooled, a group's mean."""
    dtype, device = sum_dtype(side.tokens), side.tokens.device
    if side.starts is None:
        tokens = side.tokens[:, begin:end]
        if tokens.shape[1] < end - begin:
            tokens = torch.nn.functional.pad(tokens, (0, 0, 0, 0, 0, end - begin - tokens.shape[1]))
    else:
        positions = torch.arange(begin, end, device=device)
        tokens = side.tokens[(side.starts[:, None] + positions).clamp(max=side.tokens.shape[0] - 1)]
        tokens.masked_fill_((positions >= side.lengths[:, None])[:, :, None, None], 0)
    groups = tokens.unflatten(1, (-1, group)).to(dtype)
    if call.method == "pooled":
        valid = (side.lengths[:, None] - torch.arange(begin, end, group, device=device)).clamp(1, group)
        groups = groups.sum(2, keepdim=True) / valid[:, :, None, None, None]
    return groups.permute(0, 3, 1, 2, 4)


def _last_keys(call: SelectionCall, queries: _Sequences, keys: _Sequences, begin: int, end: int, group: int) -> Tensor:
    """`(n, 1, groups, 1)`: the last key that any query of each group sees. It is negative if there is none."""
    firsts = torch.arange(begin, end, group, device=call.q.device)
    length_q, length_k = queries.lengths[:, None], keys.lengths[:, None]
    unseen = (length_q - firsts - group).clamp(min=0) if call.causal else 0
    return torch.where(firsts < length_q, length_k - 1 - unseen, -1)[:, None, :, None]


def _masses(call: SelectionCall, query_groups: Tensor, key_groups: Tensor, last_keys: Tensor) -> Tensor:
    """`(n, H, rows, cols)` from the groups `(n, H, groups, width)` and `(n, Hkv, groups, width)`."""
    (group_q, group_k), (count, heads, groups, width) = call.groups, query_groups.shape
    scores = query_groups.reshape(count, key_groups.shape[1], -1, width) @ key_groups.mT
    scores = scores.view(count, heads, groups, -1).mul_(call.scale / (width // call.q.shape[-1]))
    hidden = torch.arange(scores.shape[-1], device=scores.device) * group_k > last_keys
    weights = scores.masked_fill_(hidden, -math.inf).softmax(-1).masked_fill_(hidden, 0)
    rows = weights.unflatten(2, (-1, call.block_q // group_q)).sum(3)
    return rows.unflatten(3, (-1, call.block_k // group_k)).sum(4)


def _standing(
    call: SelectionCall, queries: _Sequences, keys: _Sequences, begin: int, end: int, columns: int
) -> tuple[Tensor, Tensor]:
    """The blocks that are visible, and those that are always kept: `(n, 1, rows, cols)`."""
    first_keys = torch.arange(columns, device=call.q.device) * call.block_k
    visible = first_keys <= _last_keys(call, queries, keys, begin, end, call.block_q)
    if not call.causal:
        return visible, torch.zeros_like(visible)
    first_queries = torch.arange(begin, end, call.block_q, device=call.q.device)
    diagonal = (first_queries + (keys.lengths - queries.lengths)[:, None])[:, None, :, None]
    return visible, visible & ((first_keys == 0) | (first_keys + call.block_k > diagonal))


def _choose(call: SelectionCall, masses: Tensor, visible: Tensor, forced: Tensor) -> Tensor:
    order = masses.masked_fill(forced, math.inf).argsort(dim=-1, descending=True, stable=True)
    sums = torch.nn.functional.pad(masses.gather(-1, order), (1, 0)).cumsum(-1)
    before, total = sums[..., :-1], sums[..., -1:]
    share = call.top_p if call.top_ps is None else call.top_ps[:, None, None]
    wanted = (before < share * total) | (share >= 1)
    wanted[..., call.top_k :] = False
    chosen = torch.zeros_like(wanted).scatter(-1, order, wanted)
    return visible & (chosen | forced | total.isnan())
