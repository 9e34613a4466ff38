"""A matrix as groups of four columns, and as the two values and two positions that each group keeps.

Positions `i < j` are the nibble `i | j << 2`. Two nibbles share a byte, the earlier group in the low half.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

DTYPES = (torch.float16, torch.bfloat16, torch.int8, torch.float8_e4m3fn)
DTYPE_NAMES = "float16, bfloat16, int8 or float8_e4m3fn"
FIRST_TWO = 0x44
"""The byte of two groups that keep their first two columns. It is the padding, because equal positions are invalid."""

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SLAB_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 23}


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers, for which PyTorch has every operation that moves values."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def padded(matrix: Tensor, rows: int, columns: int, value: int = 0) -> Tensor:
    """A contiguous matrix of this size, with `value` as the bits of what was added."""
    grown = pad(bits(matrix), (0, columns - matrix.shape[1], 0, rows - matrix.shape[0]), value=value)
    return grown.contiguous().view(matrix.dtype)


def slabs(rows: int, columns: int, device: torch.device, multiple: int = 1, cost: int = 1) -> Iterator[slice]:
    """Cuts rows into runs, so that temporaries stay small. `cost` shortens them for work that needs more room."""
    if columns:
        height = max(1, _SLAB_ELEMENTS.get(device.type, 1 << 19) // (cost * columns * multiple)) * multiple
        yield from (slice(start, min(start + height, rows)) for start in range(0, rows, height))


def as_groups(matrix: Tensor) -> Tensor:
    """`(rows, groups, 4)`, with zeros after the last column."""
    rows, groups = matrix.shape[0], ceil_div(matrix.shape[1], 4)
    return padded(matrix, rows, 4 * groups).view(rows, groups, 4)


def non_zero(groups: Tensor) -> Tensor:
    if not groups.is_floating_point():
        return groups != 0
    return bits(groups) << 1 != 0  # Without the sign, so that -0.0 is zero.


def select(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The values and positions of a 2:4 matrix. A group with fewer than two non-zeros keeps its first zeros too."""
    groups = as_groups(matrix)
    a, b, c, d = non_zero(groups).unbind(-1)
    high = torch.where(d, 3, torch.where(c, 2, 1))
    low = torch.where(a, 0, torch.where(c & d, 2, torch.where(b & (c | d), 1, 0)))
    values = bits(groups).gather(2, torch.stack((low, high), -1)).flatten(1).view(matrix.dtype)
    nibbles = pad((low | high << 2).to(torch.uint8), (0, groups.shape[1] % 2), value=FIRST_TWO & 15)
    return values, nibbles[:, ::2] | nibbles[:, 1::2] << 4


def offsets(positions: Tensor) -> Tensor:
    """`(rows, groups, 2)`: the columns within each group. Includes the spare half of a row's last byte."""
    fields = [positions >> shift & 3 for shift in (0, 2, 4, 6)]
    return torch.stack(fields, -1).view(positions.shape[0], 2 * positions.shape[1], 2)


def expand(values: Tensor, positions: Tensor) -> Tensor:
    """The inverse of `select`, with whole groups."""
    rows, groups = values.shape[0], values.shape[1] // 2
    kept = bits(values).reshape(rows, groups, 2)
    dense = kept.new_zeros(rows, groups, 4).scatter_(2, offsets(positions)[:, :groups].long(), kept)
    return dense.flatten(1).view(values.dtype)
