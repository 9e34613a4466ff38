"""How a program finds, reads and writes its rows.

Rows of an odd width start anywhere in a 16-byte vector. Each is therefore cut into a body of whole aligned vectors and
its edges: the few elements before and after the body, which are read one by one.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.runtime.triton_launch import reveal


class Spec(NamedTuple):
    """What a kernel is compiled for, beyond the types of its arguments and which of them are None."""

    rows: int
    columns: int
    streamed: bool  # the body may be wider than `columns`
    vector: int  # elements that are read and written at once
    mask_vector: int
    edges: bool
    causal: bool


class Operand(NamedTuple):
    data: Any
    strides: Any  # concealed: of the merged leading dimensions, innermost first
    column_stride: Any  # None for 1


class Tile(NamedTuple):
    """A program's rows. Each field but `sizes` is a column of values, one for each row."""

    index: Any
    sizes: Any  # of the merged leading dimensions
    width: Any  # 0 for rows past the last
    head: Any  # the columns before the body
    body: Any  # the columns in it
    end: Any  # the first column that causality hides, or the width


class Span(NamedTuple):
    """Some columns of a tile: `first + steps`, with one `first` for each row."""

    first: Any
    steps: Any
    inside: Any  # which of them exist
    wanted: Any  # which of them are in a vector that causality does not hide entirely


@triton.jit
def _row_offsets(index: tl.tensor, sizes: tl.tuple, concealed_strides: tl.tuple) -> tl.tensor:
    strides = reveal(concealed_strides)
    offsets = tl.zeros(index.shape, tl.int64)
    for dim in tl.static_range(len(sizes) - 1):
        offsets += (index % sizes[dim]).to(tl.int64) * strides[dim]
        index //= sizes[dim]
    return offsets + index.to(tl.int64) * strides[len(sizes) - 1]


@triton.jit
def own_tile(out: Operand, leading: tl.tuple, concealed_sizes: tl.tuple, spec: tl.constexpr) -> Tile:
    count, full_width, queries, diagonal = reveal(concealed_sizes)
    sizes = reveal(leading)
    index = tl.program_id(0) * spec.rows + tl.arange(0, spec.rows)[:, None]
    width = tl.where(index < count, full_width.to(tl.int32), 0)
    head = tl.zeros_like(index)
    if spec.edges:
        head = tl.minimum((-_row_offsets(index, sizes, out.strides)).to(tl.int32) & (spec.vector - 1), width)
    end = width
    if spec.causal:
        end = tl.minimum(tl.maximum(index % queries + (diagonal - queries) + 1, 0), width).to(tl.int32)
    return Tile(index, sizes, width, head, (width - head) // spec.vector * spec.vector, end)


@triton.jit
def body_span(tile: Tile, start: tl.tensor, spec: tl.constexpr) -> Span:
    steps = start + tl.arange(0, spec.columns)[None, :]
    reach = tl.minimum((tile.end - tile.head + (spec.vector - 1)) // spec.vector * spec.vector, tile.body)
    return Span(tile.head, steps, steps < tile.body, steps < reach)


@triton.jit
def edge_span(tile: Tile, spec: tl.constexpr) -> Span:
    slots = tl.arange(0, 2 * spec.vector)[None, :]
    columns = tl.where(slots < tile.head, slots, slots + tile.body)
    return Span(tl.zeros_like(tile.head), columns, columns < tile.width, columns < tile.end)


@triton.jit
def pointers(operand: Operand, tile: Tile, span: Span, vector: tl.constexpr) -> tl.tensor:
    """The span starts on a multiple of `vector` elements. Rounding changes nothing, but shows that to the compiler."""
    offsets = _row_offsets(tile.index, tile.sizes, operand.strides)
    if operand.column_stride is None:
        found = operand.data + (offsets + span.first) // vector * vector + span.steps
    else:
        found = operand.data + offsets + (span.first + span.steps).to(tl.int64) * operand.column_stride
    return found


@triton.jit
def read(operand: Operand, tile: Tile, span: Span, vector: tl.constexpr) -> tl.tensor:
    return tl.load(pointers(operand, tile, span, vector), span.wanted, 0)


@triton.jit
def write(operand: Operand, tile: Tile, span: Span, vector: tl.constexpr, result: tl.tensor) -> None:
    tl.store(pointers(operand, tile, span, vector), result.to(operand.data.dtype.element_ty), span.inside)
