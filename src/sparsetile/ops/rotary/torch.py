"""Rotary embedding in PyTorch's operators."""

import torch
from torch import Tensor

from sparsetile.ops.rotary.call import BAD_POSITION, BAD_STARTS, Call
from sparsetile.runtime.plan import Plan, eagerly


def plan(spec: Call) -> Plan:
    return eagerly(_rotated, spec)


def plan_in_place(spec: Call) -> Plan:
    def overwrite(call: Call) -> None:
        call.x.copy_(_rotated(call))

    return eagerly(overwrite, spec)


def _locate_packed(tokens: int, cu_seqlens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's sequence, whether it has exactly one, and whether bad bounds spoil it."""
    starts, ends = cu_seqlens[:-1].long(), cu_seqlens[1:].long()
    valid = (starts >= 0) & (starts <= ends) & (ends <= tokens)
    BAD_STARTS.note_if(~valid)
    # A running sum of what enters and leaves gives the count of a token's sequences, and the sum of their numbers.
    weights = torch.stack((torch.ones_like(starts), torch.arange(len(starts), device=starts.device))) * valid
    steps = (
        weights.new_zeros(2, tokens + 1).index_add_(1, starts * valid, weights).index_add_(1, ends * valid, -weights)
    )
    count, sequence = steps.cumsum(1)[:, :tokens]
    found = count == 1
    return sequence * found, found, ~found & ~valid.all()


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, call: Call) -> Tensor:
    """cos and sin have a row for each token."""
    pairs, axis = cos.shape[-1], -1 if call.interleaved else -2
    cos, sin = (table.unsqueeze(-2).to(torch.promote_types(x.dtype, torch.float32)) for table in (cos, sin))
    sin = -sin if call.conjugate else sin
    first, second = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if call.interleaved else (2, pairs)).unbind(axis)
    halves = torch.addcmul(first * cos, second, sin, value=-1), torch.addcmul(second * cos, first, sin)
    out = x.new_empty(x.shape)
    out[..., : 2 * pairs], out[..., 2 * pairs :] = torch.stack(halves, axis).flatten(-2), x[..., 2 * pairs :]
    return out


def _rotated(call: Call) -> Tensor:
    x, cos, sin, offsets, cu_seqlens = call[:5]
    if offsets is None and cu_seqlens is None:
        rows = slice(call.offset, call.offset + x.shape[1])
        return _rotate(x, cos[rows], sin[rows], call)
    positions = torch.arange(x.shape[-3], device=x.device) + call.offset
    if cu_seqlens is None:
        assert offsets is not None
        positions = positions + offsets[:, None]
        found = torch.ones_like(positions, dtype=torch.bool)
        spoiled = ~found
    else:
        sequence, found, spoiled = _locate_packed(x.shape[0], cu_seqlens)
        positions = positions - cu_seqlens[sequence] + (0 if offsets is None else offsets[sequence])
    existing = positions.clamp(0, len(cos) - 1)
    outside = found & (existing != positions)
    BAD_POSITION.note_if(outside)
    out = _rotate(x, cos[existing], sin[existing], call)
    if cu_seqlens is not None:
        torch.where(found[:, None, None], out, x, out=out)
    return out.masked_fill_((spoiled | outside)[..., None, None], torch.nan)
