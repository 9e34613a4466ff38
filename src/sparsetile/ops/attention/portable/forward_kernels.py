"""The forward pass: each program owns a tile of queries, and walks over their keys or over one split of them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention.portable.cache import (
    Cache,
    find_slot,
    is_refused,
    key_span,
    may_miss_pages,
    rows_that_miss_pages,
)
from sparsetile.ops.attention.portable.cuts import Cuts, Owner, any_visible, hide, visible_pairs
from sparsetile.ops.attention.portable.fp8 import load_scale, widen
from sparsetile.ops.attention.portable.int8 import Quantized, load_key_bias, quantize_queries, score_quantized
from sparsetile.ops.attention.portable.lists import Lists
from sparsetile.ops.attention.portable.philox import kept_tile, open_stream
from sparsetile.ops.attention.portable.problem import Problem, Rules, find_span, head_rules, locate, row_offset
from sparsetile.ops.attention.portable.scores import HIDDEN, Softmax, absorb, finish_softmax, score, start_softmax
from sparsetile.ops.attention.portable.tiles import View, load_rows, load_tile, mma, operand, select_plane, store_rows
from sparsetile.ops.attention.portable.walk import (
    Reach,
    Window,
    count_legs,
    plan_leg,
    plan_walk,
    reach_of_queries,
    take_step,
)
from sparsetile.runtime.triton_launch import values_of


class Layout(NamedTuple):
    """What the kernel is compiled for, beyond its `Configuration`."""

    decoding: bool  # a tile's rows are (token, head) pairs, and several programs may split its keys
    pack: int  # the heads in a tile
    short: bool  # one masked loop takes every tile, so that the stream of loads is never interrupted
    page_size: int  # 0 unless the keys are in a paged cache
    scattered: bool  # a tile of keys may span several pages


class Results(NamedTuple):
    """With several splits, each tensor has a leading dimension for them."""

    out: Any
    lse: Any
    sizes: Any  # unspecialized: packs of heads, tiles of queries, splits, and the size of one split's `lse`


@triton.jit
def _reach(window: Window, rules: Rules, first: tl.tensor, tokens: tl.constexpr, layout: tl.constexpr) -> Reach:
    """Packed heads may differ in their windows: any of them makes a tile visited, and all of them make it clear."""
    widest = tl.max(window.left) if layout.decoding and rules.lefts is not None else window.left
    narrowest = tl.min(window.left) if layout.decoding and rules.lefts is not None else window.left
    sinks = tl.max(window.sinks) if layout.decoding and rules.sinks is not None else window.sinks
    reach = reach_of_queries(
        Window(window.queries, window.keys, window.shift, widest, window.right, sinks), first, tokens
    )
    clear_end = 0 if layout.short else reach.clear_end
    return Reach(reach.sinks, reach.begin, reach.clear_begin + (widest - narrowest), clear_end, reach.end)


@triton.jit
def _load_step(
    view: View,
    place: tl.tuple,
    head: tl.tensor,
    present: tl.tensor,
    dim: tl.constexpr,
    width: tl.constexpr,
    layout: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    plane = select_plane(view, place[0], place[1], head, config)
    if layout.scattered:
        tile = load_rows(plane.data, plane.channel_stride, present, dim, width)
    else:
        tile = load_tile(plane, 0, present, config.step, dim, width)
    return widen(tile)


@triton.jit
def sparsetile_attention_forward(
    problem: Problem,
    cache: Cache,
    lists: Lists,
    cuts: Cuts,
    sink_logits: tl.tensor,
    sink_flag: tl.tensor,
    results: Results,
    quantized: Quantized,
    grouping: tl.constexpr,
    layout: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """`quantized` and `grouping` are None unless Q K^T is in int8."""
    tokens: tl.constexpr = config.own // layout.pack
    heads, group = values_of(problem.heads)
    packs, tiles, splits, split_rows = values_of(results.sizes)
    if layout.decoding:  # Neighbouring programs read neighbouring heads of the same keys.
        pack, rest = tl.program_id(0) % packs, tl.program_id(0) // packs
        tile, split, batch = rest % tiles, rest // tiles % splits, rest // tiles // splits
        packs_per_group = (group + layout.pack - 1) // layout.pack
        key_head, first_member = pack // packs_per_group, pack % packs_per_group * layout.pack
        member = first_member + tl.arange(0, config.own) % layout.pack
        first_head, head = key_head * group + first_member, key_head * group + tl.minimum(member, group - 1)
    else:
        batch, head, tile, _ = locate(problem.queries, heads, config.own)
        first_head, key_head, member = head, head // group, head % group
    tile = tiles - 1 - tile  # Under a causal mask the last tiles take longest, so they start first.
    queries = find_span(problem.queries, batch)
    keys = find_span(problem.keys, batch) if cache.lengths is None else key_span(cache, batch)
    first = tile * tokens
    if first >= queries.length:
        return

    i = first + tl.arange(0, config.own) // layout.pack
    valid = (i < queries.length) & (member < group)
    q_rows = select_plane(problem.q, batch, queries.start + i, head, config)
    q = operand(load_rows(q_rows.data, q_rows.channel_stride, valid, config.dim, config.width), config)
    if grouping is not None:
        q8 = quantize_queries(q, q_rows, valid, problem, quantized, keys, batch, key_head, grouping, config)
    local = head_rules(problem.rules, batch, head[:, None] if layout.decoding else head, queries.length, keys.length)
    reach = _reach(local.window, problem.rules, first, tokens, layout)
    owner = Owner(batch, first_head, first, first + tokens - 1)
    walk = plan_walk(reach, keys.length, lists, owner, tile, config)
    stream = None if problem.dropout is None else open_stream(problem.dropout, batch, first_head)
    if cache.k_scale.number is not None:
        k_scale, v_scale = load_scale(cache.k_scale, key_head), load_scale(cache.v_scale, key_head)

    state = start_softmax(sink_logits, head, config)
    if layout.decoding:  # One split has the sink.
        state = Softmax(state.total, tl.where(split == 0, state.peak, HIDDEN), state.weight)
    position = 0
    for _leg in range(count_legs(walk, cuts, (split, splits) if layout.decoding else None, config)):
        leg = plan_leg(walk, cuts, position, (split, splits) if layout.decoding else None, config)
        position = leg.next
        for masked in tl.static_range(1 if layout.short else 0, 2):
            remaining = leg.tiles[masked]
            for step in range(leg.begin[masked], leg.end[masked]):
                first_key, remaining = take_step(walk, cuts, leg, step, remaining, masked, config)
                pairs = (
                    visible_pairs(cuts, owner, first_key, i, queries.length, config)
                    if masked and cuts is not None
                    else None
                )
                if pairs is None or any_visible(pairs):
                    j = first_key + tl.arange(0, config.step)
                    if cache.pages is None:
                        place, present = (batch, keys.start + first_key), j < keys.length if masked else None
                    else:
                        place = find_slot(
                            cache, batch, keys.start + (j if layout.scattered else first_key), layout.page_size
                        )
                        present = (j < keys.length) & place[2]
                        if masked:  # A page that a window has left behind may have been freed, and hold NaN.
                            present &= (j >= reach.begin) | (j < reach.sinks)
                    if grouping is None:
                        k = _load_step(problem.k, place, key_head, present, config.dim, config.width, layout, config)
                        products = mma(q, tl.trans(operand(k, config)), None, config)
                        if cache.k_scale.number is not None:
                            products *= k_scale
                        scores = score(products, problem.rules, local, i[:, None], j[None, :], masked, config)[0]
                    else:
                        bias = None if quantized.bias is None else load_key_bias(q8, quantized, j, grouping)
                        scores = score_quantized(
                            q8, quantized, problem.rules, local, i, first_key, bias, masked, grouping, config
                        )
                        if bias is not None:
                            present = bias != HIDDEN
                    kept = None if stream is None else kept_tile(stream, first, first_key, config.own, config.step)
                    v = _load_step(problem.v, place, key_head, present, config.dim_v, config.width_v, layout, config)
                    state = absorb(state, hide(scores, pairs, HIDDEN, config), v, kept, config)

    spoiled = i < 0
    if lists is not None:
        spoiled |= walk.bad
    if problem.rules.sinks is not None:
        spoiled_head = valid & (tl.load(problem.rules.sinks + head) < 0)
        tl.store(sink_flag, 1, tl.max(spoiled_head.to(tl.int32)) > 0)
        spoiled |= spoiled_head
    if cache.lengths is not None:
        spoiled |= is_refused(cache, batch)
    if cache.k_scale.number is not None:
        spoiled = tl.where(k_scale + v_scale > 0, spoiled, True)  # A bad scale is NaN.
    if cache.pages is not None:  # noqa: SIM102 (The first condition is decided at compile time.)
        if may_miss_pages(cache, batch, keys, reach, split, splits, layout.page_size):
            spoiled |= (
                rows_that_miss_pages(cache, batch, keys, walk, cuts, local.window, i, layout.page_size, config) > 0
            )

    state = Softmax(state.total, state.peak, tl.where(spoiled, float("nan"), state.weight))
    result, lse = finish_softmax(state, config)
    if cache.v_scale.number is not None:
        result *= v_scale
    if stream is not None:
        result *= stream.gain
    if grouping is not None:  # An infinity in v gives NaN, as it does where V has a scale.
        result = tl.where(tl.abs(result) == -HIDDEN, float("nan"), result)
    earlier_rows = split.to(tl.int64) * split_rows if layout.decoding else 0
    out_rows = select_plane(results.out, batch, queries.start + i, head, config)
    store_rows(out_rows.data + earlier_rows * config.dim_v, out_rows.channel_stride, valid, result, config.dim_v)
    tl.store(results.lse + earlier_rows + row_offset(problem.queries, queries, batch, head, heads) + i, lse, valid)


@triton.jit
def sparsetile_attention_combine(
    outs: tl.tensor, lses: tl.tensor, out: tl.tensor, lse: tl.tensor, sizes: tl.tuple, shape: tl.constexpr
) -> None:
    """Each program merges some channels of one row. `shape` holds `Dv`, and the splits and channels of its tile."""
    dim: tl.constexpr = shape[0]
    parts: tl.constexpr = (dim + shape[2] - 1) // shape[2]
    splits, rows, tokens, heads = values_of(sizes)
    row, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    lse_row = (row // heads // tokens * heads + row % heads) * tokens + row // heads % tokens
    split = tl.arange(0, shape[1]).to(tl.int64)
    channel = part * shape[2] + tl.arange(0, shape[2])

    split_lse = tl.load(lses + split * rows + lse_row, split < splits, HIDDEN)
    pointers = outs + (split[:, None] * rows + row) * dim + channel[None, :]
    values = tl.load(pointers, (split < splits)[:, None] & (channel < dim)[None, :], 0.0)
    peak = tl.max(split_lse, 0)
    weights = tl.exp(split_lse - tl.where(peak == HIDDEN, 0.0, peak))
    weight = tl.sum(weights, 0)
    weight = tl.where(weight == 0, 1.0, weight)
    # No program wrote the values of packed tokens that are outside every sequence.
    total = tl.sum(tl.where(weights[:, None] == 0, 0.0, values * weights[:, None]), 0)
    tl.store(out + row * dim + channel, (total / weight).to(out.dtype.element_ty), channel < dim)
    tl.store(lse + lse_row, peak + tl.log(weight), part == 0)
