"""The order in which the kernels read a weight. It is never saved, so it may change with them.

A packed weight is bytes `(bands, steps, fragment)`. A band is 64 rows. A step is the columns that meet 128 bytes of a
token, which is two sparse instructions. A fragment holds their left operands in the order of the registers of 128
threads, then their positions likewise, so a thread loads its share with no swizzle and no bank conflict.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.sparse24.groups import FIRST_TWO, bits, ceil_div, expand, padded, slabs

BAND_ROWS = 64
STEP_BYTES = 128
VALUE_BYTES = 4096


class _Shuffle(NamedTuple):
    """Moves `unit`s between rows and fragments. In rows they are (band, warp, row half, row, step, *`columns`)."""

    unit: torch.dtype
    columns: tuple[int, ...]
    order: tuple[int, ...]

    def to_fragments(self, rows: Tensor, steps: int) -> Tensor:
        bands = rows.shape[0] // BAND_ROWS
        units = rows.view(-1).view(self.unit).view(bands, 4, 2, 8, steps, *self.columns)
        return units.permute(self.order).reshape(bands, steps, -1).view(torch.uint8)

    def to_rows(self, fragments: Tensor) -> Tensor:
        bands, steps, _ = fragments.shape
        sizes = (bands, 4, 2, 8, steps, *self.columns)
        units = fragments.view(self.unit).view([sizes[axis] for axis in self.order])
        back = [self.order.index(axis) for axis in range(len(sizes))]
        return units.permute(back).reshape(bands * BAND_ROWS, -1).view(torch.uint8)


# Columns are (instruction, half, lane of the quad). A thread's four registers are (half, row half).
_VALUES = _Shuffle(torch.int32, (2, 2, 4), (0, 4, 5, 1, 3, 7, 6, 2))
_POSITIONS = {
    # Columns are the lane of the quad. A thread's one register serves both instructions, and holds both row halves.
    2: _Shuffle(torch.int16, (4,), (0, 4, 1, 3, 5, 2)),
    # Columns are (instruction, half). The lane of the quad is (half, row half).
    1: _Shuffle(torch.int32, (2, 2), (0, 4, 5, 1, 3, 6, 2)),
}


def fragment_bytes(item_bytes: int) -> int:
    return VALUE_BYTES + 1024 // item_bytes


def packed_shape(rows: int, columns: int, item_bytes: int) -> tuple[int, int, int]:
    """The kernels take steps in pairs."""
    return ceil_div(rows, BAND_ROWS), 2 * ceil_div(columns * item_bytes, 2 * STEP_BYTES), fragment_bytes(item_bytes)


def bands_of(rows: slice) -> slice:
    return slice(rows.start // BAND_ROWS, ceil_div(rows.stop, BAND_ROWS))


def pack(values: Tensor, positions: Tensor, steps: int) -> Tensor:
    size, rows = values.element_size(), ceil_div(values.shape[0], BAND_ROWS) * BAND_ROWS
    columns = steps * STEP_BYTES // size
    parts = (
        _VALUES.to_fragments(padded(values, rows, columns // 2), steps),
        _POSITIONS[size].to_fragments(padded(positions, rows, columns // 8, FIRST_TWO), steps),
    )
    return torch.cat(parts, -1)


def unpack(packed: Tensor, rows: slice, columns: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The values and positions of a run of rows that starts with a band."""
    fragments, count, groups = packed[bands_of(rows)], rows.stop - rows.start, ceil_div(columns, 4)
    values = _VALUES.to_rows(fragments[..., :VALUE_BYTES]).view(dtype)
    positions = _POSITIONS[dtype.itemsize].to_rows(fragments[..., VALUE_BYTES:])
    return values[:count, : 2 * groups], positions[:count, : ceil_div(groups, 2)]


def dense_rows(packed: Tensor, rows: slice, columns: int, dtype: torch.dtype) -> Tensor:
    return expand(*unpack(packed, rows, columns, dtype))[:, :columns]


def to_dense(packed: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    dense = packed.new_empty((rows, columns), dtype=dtype)
    for run in slabs(rows, columns, packed.device, BAND_ROWS):
        bits(dense)[run] = bits(dense_rows(packed, run, columns, dtype))
    return dense


def convert(packed: Tensor, source: torch.dtype, target: torch.dtype) -> Tensor:
    """Rounds the values to another type of the same size."""
    converted = packed.clone()
    converted.view(target)[..., : VALUE_BYTES // target.itemsize] = packed[..., :VALUE_BYTES].view(source)
    return converted
