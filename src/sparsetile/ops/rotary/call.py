"""A call of rotary embedding: its description, its checks and its faults."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from sparsetile.runtime.faults import Fault
from sparsetile.runtime.scalars import check_int
from sparsetile.runtime.tensors import ALL_FLOATS, INDICES, check_tensor, check_writable

BAD_POSITION = Fault("rotary", "seqlen_offsets or cu_seqlens", "that put a token at a position outside cos and sin")
BAD_STARTS = Fault("rotary", "cu_seqlens", "that fall, or leave the tokens of x")


class Call(NamedTuple):
    """Token `t` of sequence `b` is rotated by row `t + offset + offsets[b]` of the tables.

    Packed tokens outside every sequence stay as they are. A token is NaN if its row does not exist, or if some sequence
    has bad bounds and the token does not lie in exactly one of the others. All tensors may have any strides.
    """

    x: Tensor  # (B, S, H, D), or (tokens, H, D) when packed
    cos: Tensor  # (positions, pairs); the channels from 2 * pairs on pass through
    sin: Tensor
    offsets: Tensor | None  # (B,)
    cu_seqlens: Tensor | None  # (B + 1,)
    offset: Annotated[int, check_int]
    interleaved: bool  # pairs are channels (0, 1), (2, 3) and so on, and otherwise `d` and `d + pairs`
    conjugate: bool  # rotate the other way, as the backward pass does
    backend: str


def _outside_tables(first: int, last: int, rows: int) -> ValueError:
    return ValueError(f"cos and sin hold positions 0 to {rows - 1}, but the tokens are at {first} to {last}")


def check(call: Call) -> Call:
    x, cos, sin, offsets, cu_seqlens = call[:5]
    check_tensor("x", x, ALL_FLOATS)
    check_tensor("cos", cos, ALL_FLOATS, x.device)
    check_tensor("sin", sin, ALL_FLOATS, x.device)
    if x.dim() != (4 if cu_seqlens is None else 3):
        layout = "(batch, length, heads, head_dim), or (tokens, heads, head_dim) with cu_seqlens"
        raise ValueError(f"x must have shape {layout}; got {tuple(x.shape)}")
    if cos.dim() != 2 or cos.shape != sin.shape or cos.shape[0] == 0 or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin must both have shape (positions, rotary_dim / 2), with rotary_dim up to the head dim of "
            f"{x.shape[-1]}; got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    batch = x.shape[0]
    if cu_seqlens is not None:
        check_tensor("cu_seqlens", cu_seqlens, INDICES, x.device)
        if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 2:
            raise ValueError(f"cu_seqlens must have shape (sequences + 1,), got {tuple(cu_seqlens.shape)}")
        batch = cu_seqlens.shape[0] - 1
    if offsets is not None:
        check_tensor("seqlen_offsets", offsets, INDICES, x.device)
        if tuple(offsets.shape) != (batch,):
            raise ValueError(
                f"seqlen_offsets must be an int or a tensor of shape ({batch},), got shape {tuple(offsets.shape)}"
            )
    else:  # The host knows where packed sequences start, but not where they end.
        length = x.shape[1] if cu_seqlens is None else min(x.shape[0], 1)
        if not 0 <= call.offset <= cos.shape[0] - length:
            raise _outside_tables(call.offset, call.offset + length - 1, cos.shape[0])
    return call


def check_in_place(call: Call) -> Call:
    check_writable("x", check(call).x)
    return call


def check_values(call: Call) -> None:
    if call.cu_seqlens is not None:
        starts, tokens = call.cu_seqlens.cpu().long(), call.x.shape[0]
        lengths = starts.diff()
        if starts.min() < 0 or starts.max() > tokens or lengths.min() < 0:
            raise ValueError(f"cu_seqlens must never fall, and stay from 0 to x's {tokens} tokens; got {starts}")
    elif call.offsets is not None:
        lengths = torch.full(call.offsets.shape, call.x.shape[1], device="cpu")
    else:
        return
    firsts = (torch.zeros_like(lengths) if call.offsets is None else call.offsets.cpu().long()) + call.offset
    firsts, lengths, rows = firsts[lengths > 0], lengths[lengths > 0], call.cos.shape[0]
    if ((firsts < 0) | (firsts > rows - lengths)).any():
        raise _outside_tables(int(firsts.min()), int((firsts + lengths).max()) - 1, rows)
