"""Scores groups of queries against groups of keys, and keeps one value for each query group and cell.

It is a matrix product whose inner dimension runs over a group's tokens and their channels, with the queries' tokens in
reverse. The operands are read where they lie. For the pooled estimator they are the means, one to a group.
"""

import triton
import triton.language as tl

from sparsetile.ops.attention.portable.launch import View
from sparsetile.ops.attention.portable.problem import find_span
from sparsetile.ops.attention.portable.tiles import Plane, operand, product, select_plane
from sparsetile.ops.attention.selection.portable.work import Work, finite_peak, group_row, keys_seen
from sparsetile.runtime.triton_launch import reveal

_STRIP = tl.constexpr(16)


@triton.jit
def _locate(query_tiles: tl.tensor, key_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Programs sweep strips of query tiles column by column, so that those that run together share operands in L2."""
    first = tl.program_id(0) // (_STRIP * key_tiles) * _STRIP
    within, height = tl.program_id(0) % (_STRIP * key_tiles), tl.minimum(query_tiles - first, _STRIP)
    return first + within % height, within // height


@triton.jit
def _first_tokens(plane: Plane, tokens: tl.tensor, geometry: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, geometry.channels).to(tl.int64) * plane.channel_stride
    return plane.data + tokens[:, None] * plane.token_stride + channels[None, :]


@triton.jit
def _load_step(
    plane: Plane, pointers: tl.tensor, counts: tl.tensor, token: tl.tensor, channel: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Some channels of one token of each group, or zeros where the group has only `counts` tokens."""
    valid = (token < counts)[:, None]
    if spec.dim // pointers.shape[1] * pointers.shape[1] != spec.dim:
        valid = valid & (channel + tl.arange(0, pointers.shape[1]) < spec.dim)[None, :]
    offset = token * plane.token_stride + tl.cast(channel, tl.int64) * plane.channel_stride
    return operand(tl.load(pointers + offset, valid, 0.0), spec)


@triton.jit
def _products(
    q: Plane,
    k: Plane,
    query_groups: tl.tensor,
    key_groups: tl.tensor,
    length_q: tl.tensor,
    length_k: tl.tensor,
    geometry: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    """The sum along the antidiagonal of each pair of groups. The lengths count rows of `q` and `k`."""
    depth: tl.constexpr = 1 if geometry.pooled else geometry.group_q
    pieces: tl.constexpr = (spec.dim + geometry.channels - 1) // geometry.channels
    q_pointers, q_counts = _first_tokens(q, query_groups * depth, geometry), length_q - query_groups * depth
    k_pointers, k_counts = _first_tokens(k, key_groups * depth, geometry), length_k - key_groups * depth
    total = tl.full((spec.own, spec.step), 0.0, tl.float32)
    for step in range(depth * pieces):
        token, channel = step // pieces, (step - step // pieces * pieces) * geometry.channels
        queries = _load_step(q, q_pointers, q_counts, depth - 1 - token, channel, spec)
        keys = _load_step(k, k_pointers, k_counts, token, channel, spec)
        total = product(queries, tl.trans(keys), total, spec)
    return total


@triton.jit
def score_groups(q: View, k: View, work: Work, scale: tl.tensor, geometry: tl.constexpr, spec: tl.constexpr) -> None:
    """One tile of one plane. `scale` turns a product into a score in base 2. Tiles that nothing sees are left unset."""
    first_plane, planes, first_row, rows, key_tiles = reveal(work.band)
    heads, sharing = reveal(work.heads)
    per_block: tl.constexpr = geometry.block_q // geometry.group_q
    cells: tl.constexpr = spec.step // geometry.cell
    tiles = tl.cdiv(rows * per_block, spec.own)
    query_tile, key_tile = _locate(planes * tiles, key_tiles)
    plane, first = query_tile // tiles, query_tile % tiles * spec.own
    batch, head = (first_plane + plane) // heads, (first_plane + plane) % heads
    queries, keys = find_span(work.queries, batch), find_span(work.keys, batch)
    first_query = (first_row * per_block + first) * geometry.group_q
    reach = keys_seen(queries, keys, first_query, spec.own * geometry.group_q, geometry.causal)
    if key_tile * spec.step >= tl.cdiv(reach, geometry.group_k):
        return

    in_band, columns = first + tl.arange(0, spec.own), tl.arange(0, spec.step)
    query_groups = first_row * per_block + in_band
    # A cell's groups lie `cells` columns apart. One thread then holds them all, and sums them without an exchange.
    key_groups = key_tile * spec.step + columns % cells * geometry.cell + columns // cells
    if geometry.pooled:
        start_q, length_q = 0, tl.cdiv(queries.length, geometry.block_q)
        start_k, length_k = 0, tl.cdiv(keys.length, geometry.block_k)
    else:
        start_q, length_q, start_k, length_k = queries.start, queries.length, keys.start, keys.length
    q_plane = select_plane(q, batch, start_q, head, spec)
    k_plane = select_plane(k, batch, start_k, head // sharing, spec)
    products = _products(q_plane, k_plane, query_groups, key_groups, length_q, length_k, geometry, spec)

    seen = keys_seen(queries, keys, query_groups * geometry.group_q, geometry.group_q, geometry.causal)
    visible = key_groups[None, :] < tl.cdiv(seen, geometry.group_k)[:, None]
    scores = tl.where(visible, products * scale, float("-inf"))
    if geometry.cell > 1:
        peak = finite_peak(tl.max(scores, 1))[:, None]
        weights = tl.reshape(tl.exp2(scores - peak), (spec.own, geometry.cell, cells))
        scores = peak + tl.log2(tl.sum(weights, 1))
    starts = group_row(work, plane, in_band, geometry, spec) + key_tile * cells
    tl.store(starts[:, None] + tl.arange(0, cells)[None, :], scores, (in_band < rows * per_block)[:, None])
