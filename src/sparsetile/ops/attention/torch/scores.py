"""The arithmetic of one step: its GEMMs, and what the options do to its scores `(tiles, queries, keys)`."""

import math

import torch
from torch import Tensor

from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.dropout import kept_entries
from sparsetile.ops.attention.mask_parts import passes
from sparsetile.ops.attention.torch.schedule import Batch, Span, right_bound

_NARROW = {"fp16": torch.float16, "bf16": torch.bfloat16}
_TF32_DROPPED_BITS = 13


def _pytorch_rounds_operands(device: torch.device) -> bool:
    """Whether the user has let PyTorch's own fp32 products on this device use a narrower type."""
    library = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device.type)
    return library is not None and library.matmul.fp32_precision in ("tf32", "bf16")


class Arithmetic:
    """Values are held in fp32, or in float64 for float64 inputs. Operands are rounded, then widened again."""

    def __init__(self, call: Call) -> None:
        self.dtype = torch.promote_types(call.q.dtype, torch.float32)
        self._precision = call.precision
        exact = call.precision == "ieee" and _pytorch_rounds_operands(call.q.device)
        self._product_dtype = torch.float64 if exact else self.dtype

    def operand(self, x: Tensor) -> Tensor:
        if self._precision in _NARROW:
            x = x.to(_NARROW[self._precision])
        elif self._precision == "tf32":
            x, unit = x.float(), 1 << _TF32_DROPPED_BITS
            rounded = ((x.view(torch.int32) + unit // 2) & -unit).view(torch.float32)
            x = torch.where(x.isnan(), x, rounded)
        return x.to(self.dtype)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.bmm(a.to(self._product_dtype), b.to(self._product_dtype)).to(self.dtype)


def gather(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, by the faster route."""
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def accumulate(table: Tensor, rows: Tensor, values: Tensor) -> None:
    """`table[rows] += values` with repeated rows, by the operation that sums in a fixed order on this device."""
    rows, values = rows.flatten(), values.flatten(0, rows.dim() - 1)
    if table.is_cpu:
        table.index_add_(0, rows, values)
    else:
        table.index_put_((rows,), values, accumulate=True)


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
        if call.mask.cuts_blocks:
            planes, i = (tiles.batch[..., None], tiles.head[..., None]), batch.positions[..., None]
            hidden |= ~passes(call.mask, call.q.shape[-2], *planes, i, span.sources[:, None, span.unmasked :])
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
