"""The Triton kernels. A row that fits in registers is read once; a wider one is streamed through them twice."""

import triton
import triton.language as tl

from sparsetile.ops.softmax.portable.rows import Operand, Span, Tile, body_span, edge_span, own_tile, read, write


@triton.jit
def _scores(
    x: Operand, mask: Operand, scale: tl.tensor, tile: Tile, span: Span, vector: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    scores = read(x, tile, span, vector).to(tl.float32) * scale
    visible = span.wanted
    if spec.causal:
        visible &= span.steps < tile.end - span.first
    if mask.data is not None:
        entries = read(mask, tile, span, spec.mask_vector if vector > 1 else 1)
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
def softmax_forward(
    out: Operand, x: Operand, mask: Operand, leading: tl.tuple, sizes: tl.tuple, scale: float, spec: tl.constexpr
) -> None:
    tile = own_tile(out, leading, sizes, spec)
    top, total = tl.full(tile.index.shape, -float("inf"), tl.float32), tl.zeros(tile.index.shape, tl.float32)
    body = body_span(tile, 0, spec)
    scores = _scores(x, mask, scale, tile, body, spec.vector, spec)
    if spec.edges:
        edges = edge_span(tile, spec)
        edge_scores = _scores(x, mask, scale, tile, edges, 1, spec)
        _, top, total = _absorb(edge_scores, top, total)
    if spec.streamed:
        start, end = tl.full((), spec.columns, tl.int32), tl.max(tile.end)
        while start < end:
            more = _scores(x, mask, scale, tile, body_span(tile, start, spec), spec.vector, spec)
            _more_weights, top, total = _absorb(more, top, total)
            start += spec.columns
    weights, top, total = _absorb(scores, top, total)
    factor = 1 / tl.where(total == 0, 1.0, total)
    write(out, tile, body, spec.vector, weights * factor)
    if spec.edges:
        _write_edges(out, tile, edges, _weights(edge_scores, top) * factor)
    if spec.streamed:
        start = _last_start(tile, spec)
        while start > 0:
            span = body_span(tile, start, spec)
            again = _scores(x, mask, scale, tile, span, spec.vector, spec)
            write(out, tile, span, spec.vector, _weights(again, top) * factor)
            start -= spec.columns


@triton.jit
def _write_edges(out: Operand, tile: Tile, edges: Span, result: tl.tensor) -> None:
    tl.debug_barrier()  # Several warps may read the same edge, and in place all must do so before one writes it.
    write(out, tile, edges, 1, result)


@triton.jit
def _last_start(tile: Tile, spec: tl.constexpr) -> tl.tensor:
    """The second pass runs backwards, so that it starts with what L2 is most likely still to hold."""
    return (tl.max(tile.body) - 1) // spec.columns * spec.columns


@triton.jit
def _pair(grad: Operand, probs: Operand, tile: Tile, span: Span, vector: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    g, p = read(grad, tile, span, vector).to(tl.float32), read(probs, tile, span, vector).to(tl.float32)
    return tl.where(p == 0, 0.0, g), p


@triton.jit
def softmax_backward(
    out: Operand, grad: Operand, probs: Operand, leading: tl.tuple, sizes: tl.tuple, scale: float, spec: tl.constexpr
) -> None:
    tile = own_tile(out, leading, sizes, spec)
    body = body_span(tile, 0, spec)
    g, p = _pair(grad, probs, tile, body, spec.vector)
    if spec.edges:
        edges = edge_span(tile, spec)
        edge_g, edge_p = _pair(grad, probs, tile, edges, 1)
    products = g * p
    if spec.streamed:
        start, end = tl.full((), spec.columns, tl.int32), tl.max(tile.body)
        while start < end:
            more_g, more_p = _pair(grad, probs, tile, body_span(tile, start, spec), spec.vector)
            products += more_g * more_p
            start += spec.columns
    dot = tl.sum(products, 1, keep_dims=True)
    if spec.edges:
        dot += tl.sum(edge_g * edge_p, 1, keep_dims=True)
        _write_edges(out, tile, edges, (edge_g - dot) * edge_p * scale)
    write(out, tile, body, spec.vector, (g - dot) * p * scale)
    if spec.streamed:
        start = _last_start(tile, spec)
        while start > 0:
            span = body_span(tile, start, spec)
            again_g, again_p = _pair(grad, probs, tile, span, spec.vector)
            write(out, tile, span, spec.vector, (again_g - dot) * again_p * scale)
            start -= spec.columns
