"""The saved form of a 2:4 matrix, which docs/guides/sparse-gemm.md specifies. No kernel's order appears in it."""

from collections.abc import Mapping
from typing import NoReturn

import torch
from torch import Tensor

from sparsetile.ops.sparse24.groups import DTYPE_NAMES, DTYPES, FIRST_TWO, ceil_div, expand, non_zero, offsets, slabs
from sparsetile.runtime.saved import unreadable

VERSION = 1
KEYS = ("header", "values", "positions")
LAYER_KEYS = tuple(f"weight.{key}" for key in KEYS)
LARGEST_SIDE = 2**30


def shapes(rows: int, columns: int) -> dict[str, tuple[int, int]]:
    return {"values": (rows, 2 * ceil_div(columns, 4)), "positions": (rows, ceil_div(columns, 8))}


def header(rows: int, columns: int, device: torch.device) -> Tensor:
    return torch.tensor([VERSION, rows, columns], device=device)


def _damaged(name: str, problem: str) -> NoReturn:
    raise ValueError(f"the saved 2:4 matrix is damaged: {name} {problem}")


def _entry(state: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in state:
        _damaged(name, "is missing")
    if problem := unreadable(state[name]):
        _damaged(name, problem)
    return state[name].detach()


def _read_header(state: Mapping[str, Tensor], name: str) -> tuple[int, int]:
    found = _entry(state, name)
    if found.dtype != torch.int64 or found.dim() != 1 or not len(found):
        _damaged(name, f"must be int64 (version, rows, columns), got {found.dtype} of shape {tuple(found.shape)}")
    version, *size = found[:4].tolist()
    if version > VERSION:
        raise ValueError(f"{name} has format version {version}, and this release reads {VERSION}; upgrade sparsetile")
    if version < 1 or len(size) != 2 or not all(0 <= side <= LARGEST_SIDE for side in size):
        _damaged(name, f"must be (version, rows, columns), got {[version, *size]}")
    return size[0], size[1]


def _check_content(values: Tensor, positions: Tensor, columns: int, prefix: str) -> None:
    for rows in slabs(len(values), columns, values.device):
        low, high = offsets(positions[rows]).unbind(-1)
        if (low >= high).any():
            row, group = (low >= high).nonzero()[0].tolist()
            _damaged(prefix + "positions", f"do not ascend in row {rows.start + row}, group {group}")
        if ceil_div(columns, 4) % 2 and (positions[rows, -1] >> 4 != FIRST_TWO >> 4).any():
            _damaged(prefix + "positions", "has a row whose spare last nibble is not 4")
        if columns % 4 and non_zero(expand(values[rows], positions[rows])[:, columns:]).any():
            _damaged(prefix + "values", f"holds a non-zero beyond the {columns} columns")


def check_row_values(state: Mapping[str, Tensor], name: str, rows: int, finite: bool) -> None:
    """A layer's bias or scales, which PyTorch would refuse only after the matrix had been replaced."""
    found = _entry(state, name)
    if found.shape != (rows,) or not found.is_floating_point():
        raise ValueError(
            f"{name} is {found.dtype} of shape {tuple(found.shape)}, which does not fit this layer's {rows} floats"
        )
    if finite and not found.float().isfinite().all():
        _damaged(name, "holds values that are not finite")


def read(state: Mapping[str, Tensor], prefix: str) -> tuple[Tensor, Tensor, int]:
    """The values, positions and number of columns. Raises ValueError unless every kernel can safely read them."""
    rows, columns = _read_header(state, prefix + "header")
    values, positions = _entry(state, prefix + "values"), _entry(state, prefix + "positions")
    if values.dtype not in DTYPES:
        _damaged(prefix + "values", f"must be {DTYPE_NAMES}, got {values.dtype}")
    if positions.dtype != torch.uint8:
        _damaged(prefix + "positions", f"must be uint8, got {positions.dtype}")
    for (name, shape), tensor in zip(shapes(rows, columns).items(), (values, positions), strict=True):
        if tensor.shape != shape:
            _damaged(prefix + name, f"must have shape {shape} for {rows} x {columns}, got {tuple(tensor.shape)}")
    positions = positions.to(values.device)
    _check_content(values, positions, columns, prefix)
    return values, positions, columns
