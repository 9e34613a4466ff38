"""Turns a long mask around for the kernels that keep tiles of keys, which would otherwise search all of its rows."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.attention.mask_building.algebra import distinct_planes
from sparsetile.ops.attention.mask_parts import RANGE_GROUP, MaskParts
from sparsetile.runtime.form import Form
from sparsetile.runtime.plan import Steps

STRIP = 128
"""The keys that share their spans. No tile is wider."""


def distinct_sizes(planes: Any) -> tuple[int, ...]:
    """The batch and the heads that `distinct_planes` leaves."""
    return tuple(size if planes.stride(dim) else min(size, 1) for dim, size in enumerate(planes.shape[:2]))


def lists_by_column(steps: Steps, lists: Any, columns: int) -> Form:
    """For each plane of `lists (B, H, rows, n)`, the rows that keep each block: int32 `(B, H, columns + 1 + rows n)`.

    Column `c` has its rows, in rising order, from the place that entry `c` gives to the one that entry `c + 1` gives.
    Places count from the end of those first `columns + 1` entries. A bad row is in no column.
    """
    shape = (*distinct_sizes(lists), columns + 1 + lists.shape[2] * lists.shape[3])
    return steps.make(shape, torch.int32, partial(_by_column, columns), lists)


def _by_column(columns: int, lists: Tensor) -> Tensor:
    blocks, places = distinct_planes(lists).flatten(2).sort(stable=True)
    wanted = torch.arange(columns + 1, dtype=torch.int32, device=lists.device).repeat(*blocks.shape[:2], 1)
    starts = torch.searchsorted(blocks.contiguous(), wanted, out_int32=True)
    return torch.cat((starts, places.div_(lists.shape[3], rounding_mode="floor").int()), 2).contiguous()


def spans_of_keys(steps: Steps, mask: MaskParts) -> Form:
    """int32 `(B, H, R, strips, 2)`: no query before the first, or from the second on, sees a key of the strip."""
    assert mask.range_bounds is not None
    strips = -(-mask.mask_k // STRIP)
    shape = (*mask.range_bounds.shape[:3], strips, 2)
    return steps.make(shape, torch.int32, partial(_spans, strips), mask.range_bounds)


def _spans(strips: int, bounds: Tensor) -> Tensor:
    first, end = bounds[..., 0], bounds[..., 1]
    empty = first >= end
    latest = end.masked_fill(empty, 0).cummax(3).values
    earliest = first.masked_fill(empty, strips * STRIP).flip(3).cummin(3).values.flip(3)
    low = torch.arange(0, strips * STRIP, STRIP, dtype=torch.int32, device=bounds.device).repeat(*bounds.shape[:3], 1)
    groups = (
        torch.searchsorted(latest.contiguous(), low, right=True, out_int32=True),
        torch.searchsorted(earliest.contiguous(), low + STRIP, out_int32=True),
    )
    return torch.stack(groups, 4).mul_(RANGE_GROUP).contiguous()
