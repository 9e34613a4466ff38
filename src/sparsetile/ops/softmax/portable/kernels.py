"""The Triton kernels. A row that fits in registers is read once; a wider one is streamed through them twice.

Rows of an odd width start anywhere in a 16-byte vector. Each is therefore cut into a body of whole aligned vectors and
its edges: the few elements before and after the body, which are read one by one.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.runtime.triton_launch import values_of


class Configuration(NamedTuple):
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
    strides: Any  # unspecialized: of the merged leading dimensions, innermost first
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
    strides = values_of(concealed_strides)
    offsets = tl.zeros(index.shape, tl.int64)
    for dim in tl.static_range(len(sizes) - 1):
        offsets += (index % sizes[dim]).to(tl.int64) * strides[dim]
        index //= sizes[dim]
    return offsets + index.to(tl.int64) * strides[len(sizes) - 1]


@triton.jit
def own_tile(out: Operand, leading: tl.tuple, concealed_sizes: tl.tuple, config: tl.constexpr) -> Tile:
    count, full_width, queries, diagonal = values_of(concealed_sizes)
    sizes = values_of(leading)
    index = tl.program_id(0) * config.rows + tl.arange(0, config.rows)[:, None]
    width = tl.where(index < count, full_width.to(tl.int32), 0)
    head = tl.zeros_like(index)
    if config.edges:
        head = tl.minimum((-_row_offsets(index, sizes, out.strides)).to(tl.int32) & (config.vector - 1), width)
    end = width
    if config.causal:
        end = tl.minimum(tl.maximum(index % queries + (diagonal - queries) + 1, 0), width).to(tl.int32)
    return Tile(index, sizes, width, head, (width - head) // config.vector * config.vector, end)


@triton.jit
def body_span(tile: Tile, start: tl.tensor, config: tl.constexpr) -> Span:
    steps = start + tl.arange(0, config.columns)[None, :]
    reach = tl.minimum((tile.end - tile.head + (config.vector - 1)) // config.vector * config.vector, tile.body)
    return Span(tile.head, steps, steps < tile.body, steps < reach)


@triton.jit
def edge_span(tile: Tile, config: tl.constexpr) -> Span:
    slots = tl.arange(0, 2 * config.vector)[None, :]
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


@triton.jit
def _scores(
    x: Operand, mask: Operand, scale: tl.tensor, tile: Tile, span: Span, vector: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    scores = read(x, tile, span, vector).to(tl.float32) * scale
    visible = span.wanted
    if config.causal:
        visible &= span.steps < tile.end - span.first
    if mask.data is not None:
        entries = read(mask, tile, span, config.mask_vector if vector > 1 else 1)
        if mask.data.dtype.element_ty == tl.int1:
            visible &= entries
        else:
            scores += entries.to(tl.float32)
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def _weights(scores: tl.tensor, top: tl.tensor) -> tl.tensor:
    """Subtracts before it scales by log2(e), which would overflow a mask's most negative float."""
    return tl.exp2((scores - tl.where(top == -float("inf"), 0.0, top)) * 1.4426950408889634)


@triton.jit
def _absorb(scores: tl.tensor, top: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The scores' weights, and each row's running maximum and sum with these scores included."""
    new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
    weights = _weights(scores, new_top)
    return weights, new_top, total * _weights(top, new_top) + tl.sum(weights, 1, keep_dims=True)


@triton.jit
def sparsetile_softmax_forward(
    out: Operand, x: Operand, mask: Operand, leading: tl.tuple, sizes: tl.tuple, scale: float, config: tl.constexpr
) -> None:
    tile = own_tile(out, leading, sizes, config)
    top, total = tl.full(tile.index.shape, -float("inf"), tl.float32), tl.zeros(tile.index.shape, tl.float32)
    body = body_span(tile, 0, config)
    scores = _scores(x, mask, scale, tile, body, config.vector, config)
    if config.edges:
        edges = edge_span(tile, config)
        edge_scores = _scores(x, mask, scale, tile, edges, 1, config)
        _, top, total = _absorb(edge_scores, top, total)
    if config.streamed:
        start, end = tl.full((), config.columns, tl.int32), tl.max(tile.end)
        while start < end:
            more = _scores(x, mask, scale, tile, body_span(tile, start, config), config.vector, config)
            _more_weights, top, total = _absorb(more, top, total)
            start += config.columns
    weights, top, total = _absorb(scores, top, total)
    factor = 1 / tl.where(total == 0, 1.0, total)
    write(out, tile, body, config.vector, weights * factor)
    if config.edges:
        _write_edges(out, tile, edges, _weights(edge_scores, top) * factor)
    if config.streamed:
        start = _last_start(tile, config)
        while start > 0:
            span = body_span(tile, start, config)
            again = _scores(x, mask, scale, tile, span, config.vector, config)
            write(out, tile, span, config.vector, _weights(again, top) * factor)
            start -= config.columns


@triton.jit
def _write_edges(out: Operand, tile: Tile, edges: Span, result: tl.tensor) -> None:
    tl.debug_barrier()  # Several warps may read the same edge, and in place all must do so before one writes it.
    write(out, tile, edges, 1, result)


@triton.jit
def _last_start(tile: Tile, config: tl.constexpr) -> tl.tensor:
    """The second pass runs backwards, so that it starts with what L2 is most likely still to hold."""
    return (tl.max(tile.body) - 1) // config.columns * config.columns


@triton.jit
def _pair(grad: Operand, probs: Operand, tile: Tile, span: Span, vector: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    g, p = read(grad, tile, span, vector).to(tl.float32), read(probs, tile, span, vector).to(tl.float32)
    return tl.where(p == 0, 0.0, g), p


@triton.jit
def sparsetile_softmax_backward(
    out: Operand, grad: Operand, probs: Operand, leading: tl.tuple, sizes: tl.tuple, scale: float, config: tl.constexpr
) -> None:
    tile = own_tile(out, leading, sizes, config)
    body = body_span(tile, 0, config)
    g, p = _pair(grad, probs, tile, body, config.vector)
    if config.edges:
        edges = edge_span(tile, config)
        edge_g, edge_p = _pair(grad, probs, tile, edges, 1)
    products = g * p
    if config.streamed:
        start, end = tl.full((), config.columns, tl.int32), tl.max(tile.body)
        while start < end:
            more_g, more_p = _pair(grad, probs, tile, body_span(tile, start, config), config.vector)
            products += more_g * more_p
            start += config.columns
    dot = tl.sum(products, 1, keep_dims=True)
    if config.edges:
        dot += tl.sum(edge_g * edge_p, 1, keep_dims=True)
        _write_edges(out, tile, edges, (edge_g - dot) * edge_p * scale)
    write(out, tile, body, config.vector, (g - dot) * p * scale)
    if config.streamed:
        start = _last_start(tile, config)
        while start > 0:
            span = body_span(tile, start, config)
            again_g, again_p = _pair(grad, probs, tile, span, config.vector)
            write(out, tile, span, config.vector, (again_g - dot) * again_p * scale)
            start -= config.columns
