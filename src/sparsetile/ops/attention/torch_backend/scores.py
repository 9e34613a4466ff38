"""What the options do to one step's scores, which are shaped `(tiles, queries, keys)`."""

import math

import torch
from torch import Tensor

from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.dropout import kept_entries
from sparsetile.ops.attention.torch_backend.arithmetic import accumulate
from sparsetile.ops.attention.torch_backend.schedule import Batch, Span, right_bound


def scale_and_cap(call: Call, products: Tensor) -> Tensor:
    """Works in place."""
    if call.softcap:
        return products.mul_(call.scale / call.softcap).tanh_().mul_(call.softcap)
    return products.mul_(call.scale)


def cap_derivative(call: Call, capped: Tensor) -> Tensor:
    return 1 - (capped / call.softcap).square_()


def bias_and_mask(call: Call, batch: Batch, span: Span, scores: Tensor) -> Tensor:
    """Add the bias and ALiBi, and set what is hidden to -inf. Works in place."""
    tiles = batch.tiles
    diagonal = (batch.positions + tiles.diagonal)[:, :, None]
    if call.alibi_slopes is not None:
        slopes = call.alibi_slopes.expand(call.batch, -1)[tiles.batch, tiles.head]
        scores.addcmul_(slopes[..., None], (diagonal - span.positions[:, None]).abs_().to(scores.dtype), value=-1)
    if call.bias is not None:
        bias = call.bias[_bias_index(call.bias, batch, span)]
        if bias.dtype == torch.bool:
            scores.masked_fill_(~bias, -math.inf)
        else:
            scores.add_(bias)
    if span.unmasked < scores.shape[-1]:
        j = span.positions[:, None, span.unmasked :]
        hidden = j > torch.minimum(diagonal + right_bound(call), tiles.keys[..., None] - 1)
        if call.lefts is not None or call.left >= 0:
            hidden |= (j < diagonal - tiles.left[..., None]) & (j >= tiles.sinks[..., None])
        scores[..., span.unmasked :].masked_fill_(hidden, -math.inf)
    return scores


def add_bias_gradient(total: Tensor, batch: Batch, span: Span, grad_scores: Tensor) -> None:
    """`total` is contiguous and has the bias's own shape, so the dimensions that it broadcasts over are summed."""
    b, h, i, j = _bias_index(total, batch, span)
    _, heads, queries, keys = total.shape
    flat = ((b * heads + h) * queries + i) * keys + j
    accumulate(total.view(-1), flat, grad_scores.sum_to_size(flat.shape))


def dropped(call: Call, batch: Batch, span: Span) -> Tensor | None:
    """The entries that dropout removes, or None without it."""
    if call.seed_offset is None:
        return None
    b, h = batch.tiles.batch[:, 0], batch.tiles.head[:, 0]
    row_groups, key_groups = batch.positions[:, ::16] // 16, span.positions[:, ::16] // 16
    kept = kept_entries(call.seed_offset, b, h, row_groups, key_groups, call.dropout)
    return ~kept[:, : batch.positions.shape[1], : span.positions.shape[1]]


def _bias_index(bias: Tensor, batch: Batch, span: Span) -> tuple[Tensor, ...]:
    """Indices that broadcast to the scores' shape, and stay of size 1 where the bias is."""
    tiles = batch.tiles
    full = (tiles.batch[..., None], tiles.head[..., None], batch.positions[..., None], span.sources[:, None])
    zero = tiles.batch.new_zeros(1, 1, 1)
    return tuple(index if size > 1 else zero for index, size in zip(full, bias.shape, strict=True))
