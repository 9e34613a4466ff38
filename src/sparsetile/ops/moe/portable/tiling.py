"""The tiles of the grouped products, as a pure function of shape and card."""

from typing import NamedTuple


class Tiling(NamedTuple):
    rows: int
    columns: int  # rows of the weight; a gated product writes half as many columns
    depth: int
    warps: int
    stages: int


_RAGGED = Tiling(64, 64, 32, 4, 1)  # Rows that are not aligned are read byte by byte, through registers.
_FEW_ROWS = Tiling(64, 128, 128, 4, 4)
_SHARING = Tiling(128, 128, 128, 8, 3)  # Two fit on a multiprocessor, so one's start and end hide behind the other.
_LARGEST = Tiling(128, 256, 128, 8, 4)


def choose_tiling(rows_an_expert: float, inputs: int, fp8: bool, capability: int) -> Tiling:
    """With few rows the time is that of reading the weights once, so one tile should take all of an expert's rows."""
    if inputs % 16:
        return _RAGGED
    if rows_an_expert <= 40:
        return _FEW_ROWS if capability == 90 else _FEW_ROWS._replace(rows=32)
    # Triton waits for each int8 product before it fetches more, so those need a second program to fill the gaps.
    return _LARGEST if fp8 and capability == 90 and rows_an_expert > 192 and inputs >= 2048 else _SHARING
