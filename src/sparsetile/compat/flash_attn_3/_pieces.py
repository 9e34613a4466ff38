"""`seqused_q`, `seqused_k` and `attention_chunk`, as a packed call over pieces of the sequences.

Each sequence becomes: the queries that sit before its first key, with no keys; each chunk of keys, with the queries
that sit on them; its unused queries, with no keys; and its unused keys, with no queries. A chunk's last query sits on
its last key, so causal masks and windows mean the same in it as in the whole sequence.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile import attention_varlen
from sparsetile.compat._attend import as_int
from sparsetile.ops.attention.arguments import check_packing
from sparsetile.runtime.checks import checks_values, is_plain
from sparsetile.runtime.tensors import INDICES, check_tensor


class Side(NamedTuple):
    """The sequences of the queries or of the keys. Without `cu_seqlens` they are the rows of a batch."""

    cu_seqlens: Tensor | None = None
    max_seqlen: int | None = None
    seqused: Tensor | None = None


def _bounds(name: str, x: Tensor, side: Side) -> tuple[Tensor, int]:
    """`cu_seqlens` and `max_seqlen`, for a batch too."""
    if side.cu_seqlens is None:
        return torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1], x.shape[1]
    return side.cu_seqlens, as_int(f"max_seqlen_{name}", side.max_seqlen)


def _used(name: str, starts: Tensor, longest: int, seqused: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each sequence's tokens in use, and where they end. A bad count ends at -1, which is a fault for the kernel."""
    slots = starts.long().diff()
    if seqused is None:
        return slots, starts[1:].long()
    check_tensor(f"seqused_{name}", seqused, INDICES, starts.device)
    if seqused.shape != slots.shape:
        raise ValueError(f"seqused_{name} must have shape {tuple(slots.shape)}, got {tuple(seqused.shape)}")
    bad = (seqused < 0) | (seqused > slots.clamp(max=longest))
    if is_plain(bad) and checks_values(bad) and bad.any():
        raise ValueError(
            f"seqused_{name} must be from 0 to each sequence's tokens, {slots.tolist()}, and at most "
            f"max_seqlen_{name}, {longest}; got {seqused.tolist()}"
        )
    return seqused.long(), torch.where(bad, -1, starts[:-1].long() + seqused)


def _cut(starts: Tensor, chunks: Tensor, *last: Tensor) -> Tensor:
    """`chunks` counts from each sequence's first token. `last` are the starts of its last two pieces."""
    firsts = starts[:-1, None].long()
    pieces = torch.cat((firsts, firsts + chunks, torch.stack(last, 1)), 1)
    return torch.cat((pieces.flatten(), starts[-1:].long()))


def attend_in_pieces(
    q: Tensor, k: Tensor, v: Tensor, queries: Side, keys: Side, chunk: int, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"v must have k's shape but for the head dim, {tuple(k.shape[:-1])}, got {tuple(v.shape)}")
    (starts_q, longest_q), (starts_k, longest_k) = _bounds("q", q, queries), _bounds("k", k, keys)
    if starts_q.shape != starts_k.shape:
        raise ValueError(f"k must have q's {starts_q.shape[0] - 1} sequences, got {starts_k.shape[0] - 1}")
    check_packing(q.device, starts_q, starts_k, longest_q, longest_k)
    used_q, ends_q = _used("q", starts_q, longest_q, queries.seqused)
    used_k, ends_k = _used("k", starts_k, longest_k, keys.seqused)
    flat_q, flat_k, flat_v = (x.flatten(0, -3) for x in (q, k, v))
    if chunk:
        count = max((min(longest_k, flat_k.shape[0]) + chunk - 1) // chunk, 1)
        sound = (ends_q >= 0) & (ends_k >= 0)  # Any other sequence stays in one piece, all of which becomes NaN.
        used_q, used_k = used_q * sound, used_k * sound
        chunks_k = torch.minimum(torch.arange(count, device=q.device) * chunk, used_k[:, None])
        chunks_q = (chunks_k + (used_q - used_k)[:, None]).clamp(min=0)
        # A sequence above its max_seqlen stays a fault, since its last piece is too long.
        longest_k = min(longest_k, chunk)
        if q.dim() == k.dim() == 4 and longest_q <= k.shape[1] and keys.seqused is None:
            longest_q = min(longest_q, chunk)
    else:
        chunks_q = chunks_k = torch.zeros_like(used_q)[:, None]
    # max_seqlen need not cover the unused tokens.
    if queries.seqused is not None:
        longest_q = q.shape[-3]
    if keys.seqused is not None:
        longest_k = k.shape[-3]
    cut_q, cut_k = _cut(starts_q, chunks_q, ends_q, starts_q[1:].long()), _cut(starts_k, chunks_k, ends_k, ends_k)
    out, lse = attention_varlen(flat_q, flat_k, flat_v, cut_q, cut_k, longest_q, longest_k, return_lse=True, **options)
    if q.dim() == 3:
        return out, lse
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()
