"""Rotary position embedding."""

import torch
from torch import Tensor

from sparsetile.compat._attend import as_int
from sparsetile.runtime.checks import checks_values, is_plain


def _check_shapes(x: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> None:
    if x.dim() != (4 if cu_seqlens is None else 3):
        layout = "(batch, length, heads, head_dim), or (tokens, heads, head_dim) with cu_seqlens"
        raise ValueError(f"x must have shape {layout}; got {tuple(x.shape)}")
    if cos.dim() != 2 or cos.shape != sin.shape or cos.shape[0] == 0 or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin must both have shape (positions, rotary_dim / 2), with rotary_dim up to the head dim of "
            f"{x.shape[-1]}; got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    batch = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if isinstance(offsets, Tensor) and (offsets.shape != (batch,) or offsets.is_floating_point()):
        raise ValueError(
            f"seqlen_offsets must be an int or an integer tensor of shape ({batch},), "
            f"got {offsets.dtype} of shape {tuple(offsets.shape)}"
        )


def _packed_positions(tokens: int, offsets: int | Tensor, cu_seqlens: Tensor) -> Tensor:
    """Tokens past the last sequence get position 0."""
    index = torch.arange(tokens, device=cu_seqlens.device)
    sequence = torch.bucketize(index, cu_seqlens[1:-1].long(), right=True)
    return (index + (offsets - cu_seqlens[:-1])[sequence]) * (index < cu_seqlens[-1])


def _out_of_table(first: int, last: int, rows: int) -> ValueError:
    return ValueError(f"cos and sin hold positions 0 to {rows - 1}, but the tokens are at {first} to {last}")


def _table_rows(x: Tensor, rows: int, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor | slice:
    """What to index cos and sin with, to get one row for each token."""
    if cu_seqlens is not None:
        positions = _packed_positions(x.shape[0], offsets, cu_seqlens)
    elif isinstance(offsets, Tensor):
        positions = offsets[:, None] + torch.arange(x.shape[1], device=x.device)
    elif 0 <= offsets <= rows - x.shape[1]:
        return slice(offsets, offsets + x.shape[1])
    else:
        raise _out_of_table(offsets, offsets + x.shape[1] - 1, rows)
    if is_plain(positions) and checks_values(positions) and positions.numel():
        first, last = int(positions.min()), int(positions.max())
        if first < 0 or last >= rows:
            raise _out_of_table(first, last, rows)
    return positions.clamp(0, rows - 1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate every channel of x, computing in the type of cos and sin."""
    first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., : cos.shape[-1]], x[..., cos.shape[-1] :])
    halves = torch.addcmul(first * cos, second, sin, value=-1), torch.addcmul(second * cos, first, sin)
    return torch.stack(halves, -1 if interleaved else -2).flatten(-2).to(x.dtype)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate token `t` of each sequence at position `t + seqlen_offsets`, in fp32 arithmetic.

    x is `(B, S, H, D)`, or `(tokens, H, D)` with `cu_seqlens`; cos and sin are `(positions, rotary_dim / 2)`.
    Interleaved pairs are channels (0, 1), (2, 3) and so on; otherwise `d` pairs with `d + rotary_dim / 2`. Channels
    past `rotary_dim` pass through. `max_seqlen` is not needed.
    """
    offsets = seqlen_offsets if isinstance(seqlen_offsets, Tensor) else as_int("seqlen_offsets", seqlen_offsets)
    _check_shapes(x, cos, sin, offsets, cu_seqlens)
    rows, width = _table_rows(x, cos.shape[0], offsets, cu_seqlens), 2 * cos.shape[1]
    exact = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table.detach()[rows].unsqueeze(-2).to(exact) for table in (cos, sin))
    rotated = _rotate(x[..., :width], cos, sin, interleaved)
    if inplace and not (x.requires_grad and x.is_leaf):
        x[..., :width] = rotated
        return x
    if inplace:  # Autograd cannot record a change to a leaf, so the gradient flows through the returned copy.
        x.detach()[..., :width] = rotated.detach()
    return rotated if width == x.shape[-1] else torch.cat((rotated, x[..., width:]), -1)


apply_rotary_emb_func = apply_rotary_emb
