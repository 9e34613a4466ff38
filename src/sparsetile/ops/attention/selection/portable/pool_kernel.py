"""The mean of each block's valid tokens."""

import triton
import triton.language as tl

from sparsetile.ops.attention.portable.launch import View
from sparsetile.ops.attention.portable.problem import Side, find_span
from sparsetile.ops.attention.portable.tiles import load_tile, select_plane
from sparsetile.runtime.triton_launch import reveal


@triton.jit
def pool_blocks(
    tokens: View, side: Side, means: tl.tensor, sizes: tl.tuple, lag: tl.constexpr, spec: tl.constexpr
) -> None:
    """Fills `means (B, blocks, heads, D)`. Neighbouring programs take neighbouring heads, which lie side by side."""
    blocks, heads = reveal(sizes)
    program = tl.program_id(0)
    batch, first = program // heads // blocks, program // heads % blocks * spec.own - lag
    span = find_span(side, batch)
    plane = select_plane(tokens, batch, span.start, program % heads, spec)
    first, end = tl.maximum(first, 0), tl.minimum(first + spec.own, span.length)
    sums = tl.full((spec.step, spec.width), 0.0, tl.float32)
    for token in range(first, end, spec.step):
        valid = token + tl.arange(0, spec.step) < end
        sums += load_tile(plane, token, valid, spec.step, spec.dim, spec.width).to(tl.float32)
    channels = tl.arange(0, spec.width)
    mean = tl.sum(sums, 0) / tl.maximum(end - first, 1).to(tl.float32)
    tl.store(means + program.to(tl.int64) * spec.dim + channels, mean, channels < spec.dim)
