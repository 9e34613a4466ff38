"""A block mask as lists of kept blocks, built on the device."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparsetile.ops.attention.portable.launch import broadcast_strides
from sparsetile.runtime.plan import Steps
from sparsetile.runtime.triton_launch import TritonKernel, conceal, reveal

_CHUNK = tl.constexpr(256)


class Lists(NamedTuple):
    """For each row of a mask with `n` columns, `2 n + 2` integers.

    Entry `c <= n` counts the kept blocks before column `c`, so any range of columns maps to a range of the list.
    The kept columns follow, in rising order. The last entry is 1 for a row that was built from bad values.
    """

    data: Any
    sizes: Any  # concealed: rows from one batch to the next, the same for heads, and `n`


@triton.jit
def sparsetile_attention_list_blocks(keep: tl.tensor, lists: tl.tensor, sizes: tl.tuple) -> None:
    heads, rows, columns, batch_stride, head_stride, row_stride, column_stride = reveal(sizes)
    program = tl.program_id(0).to(tl.int64)
    plane = program // rows
    keep += plane // heads * batch_stride + plane % heads * head_stride + program % rows * row_stride
    lists += program * (2 * columns + 2)
    count = 0
    for first in range(0, columns, _CHUNK):
        column = first + tl.arange(0, _CHUNK)
        kept = (tl.load(keep + column.to(tl.int64) * column_stride, column < columns, 0) != 0).to(tl.int32)
        rank = count + tl.cumsum(kept, 0) - kept
        tl.store(lists + column, rank, column < columns)
        tl.store(lists + columns + 1 + rank, column, kept != 0)
        count += tl.sum(kept, 0)
    tl.store(lists + columns, count)
    tl.store(lists + 2 * columns + 1, (tl.load(keep, columns > 0, 0) > 1).to(tl.int32))


def list_blocks(steps: Steps, keep: Any, transposed: bool = False) -> Lists | None:
    """The key blocks of each query block, or the reverse. Planes that share their memory share their lists."""
    if keep is None:
        return None
    strides, (rows, columns) = broadcast_strides(keep), keep.shape[2:]
    if transposed:
        strides[2:], rows, columns = strides[:1:-1], columns, rows
    batch, heads = (keep.shape[axis] if strides[axis] else 1 for axis in (0, 1))
    lists = steps.empty((batch * heads * rows, 2 * columns + 2), torch.int32)
    arguments = keep.seen_as(dtype=torch.uint8), lists, conceal(heads, rows, columns, *strides)
    steps.launch(TritonKernel(sparsetile_attention_list_blocks, warps=1), lists.shape[0], arguments)
    return Lists(lists, conceal(heads * rows if batch > 1 else 0, rows if heads > 1 else 0, columns))
