"""A block mask as lists of kept blocks, built on the device."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetile.ops.attention.portable.launch import broadcast_strides
from sparsetile.runtime.triton_launch import conceal, launch, reveal

_CHUNK = tl.constexpr(256)


class Lists(NamedTuple):
    """For each row of a mask with `n` columns, `2 n + 1` integers.

    Entry `c <= n` counts the kept blocks before column `c`, so any range of columns maps to a range of the list.
    The kept columns follow, in rising order.
    """

    data: Any
    sizes: Any  # concealed: rows from one batch to the next, the same for heads, and `n`


@triton.jit
def _list_blocks(keep: tl.tensor, lists: tl.tensor, sizes: tl.tuple) -> None:
    heads, rows, columns, batch_stride, head_stride, row_stride, column_stride = reveal(sizes)
    program = tl.program_id(0).to(tl.int64)
    plane = program // rows
    keep += plane // heads * batch_stride + plane % heads * head_stride + program % rows * row_stride
    lists += program * (2 * columns + 1)
    count = 0
    for first in range(0, columns, _CHUNK):
        column = first + tl.arange(0, _CHUNK)
        kept = (tl.load(keep + column.to(tl.int64) * column_stride, column < columns, 0) != 0).to(tl.int32)
        rank = count + tl.cumsum(kept, 0) - kept
        tl.store(lists + column, rank, column < columns)
        tl.store(lists + columns + 1 + rank, column, kept != 0)
        count += tl.sum(kept, 0)
    tl.store(lists + columns, count)


def list_blocks(keep: Tensor | None, transposed: bool = False) -> Lists | None:
    """The key blocks of each query block, or the reverse. Planes that share their memory share their lists."""
    if keep is None:
        return None
    if transposed:
        keep = keep.mT
    strides = broadcast_strides(keep)
    batch, heads = (keep.shape[axis] if strides[axis] else 1 for axis in (0, 1))
    rows, columns = keep.shape[2:]
    lists = keep.new_empty((batch * heads * rows, 2 * columns + 1), dtype=torch.int32)
    launch(_list_blocks, keep.device, len(lists), keep, lists, conceal(heads, rows, columns, *strides), warps=1)
    return Lists(lists, conceal(heads * rows if batch > 1 else 0, rows if heads > 1 else 0, columns))
