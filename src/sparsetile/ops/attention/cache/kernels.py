"""Attention over the cache, and the pass that combines its splits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention.cache.slots import Cache, find_slot, key_span
from sparsetile.ops.attention.portable.block_lists import Lists
from sparsetile.ops.attention.portable.launch import View
from sparsetile.ops.attention.portable.problem import find_span, row_offset
from sparsetile.ops.attention.portable.rules import Rules, head_rules
from sparsetile.ops.attention.portable.scores import HIDDEN, Softmax, absorb, finish_softmax, score, start_softmax
from sparsetile.ops.attention.portable.tiles import load_rows, load_tile, operand, product, select_plane, store_rows
from sparsetile.ops.attention.portable.walk import Reach, Window, first_token, plan_walk, reach_of_queries
from sparsetile.runtime.triton_launch import reveal


class Layout(NamedTuple):
    """What the kernel is compiled for, beyond its `Spec`."""

    pack: int
    short: bool  # one masked loop takes every tile, so that the stream of loads is never interrupted
    page_size: int  # 0 for a contiguous cache
    scattered: bool  # a tile of keys may span several pages


class Work(NamedTuple):
    q: Any
    queries: Any
    rules: Any
    sink_logits: Any
    sizes: Any  # concealed: query heads, those to each key head, packs of heads, tiles of queries, splits


class Results(NamedTuple):
    """With several splits, each tensor has a leading dimension for them."""

    out: Any
    lse: Any
    rows: Any  # concealed: the size of one split's `lse`


@triton.jit
def _reach(window: Window, rules: Rules, first: tl.tensor, tokens: tl.constexpr, short: tl.constexpr) -> Reach:
    """Packed heads may differ in their windows: any of them makes a tile visited, and all of them make it clear."""
    widest = window.left if rules.lefts is None else tl.max(window.left)
    narrowest = window.left if rules.lefts is None else tl.min(window.left)
    sinks = window.sinks if rules.sinks is None else tl.max(window.sinks)
    reach = reach_of_queries(
        Window(window.queries, window.keys, window.shift, widest, window.right, sinks), first, tokens
    )
    clear_end = 0 if short else reach.clear_end
    return Reach(reach.sinks, reach.begin, reach.clear_begin + (widest - narrowest), clear_end, reach.end)


@triton.jit
def _load_cached(
    view: View,
    place: tl.tuple,
    head: tl.tensor,
    present: tl.tensor,
    dim: tl.constexpr,
    width: tl.constexpr,
    scattered: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    plane = select_plane(view, place[0], place[1], head, spec)
    if scattered:
        tile = load_rows(plane.data, plane.channel_stride, present, dim, width)
    else:
        tile = load_tile(plane, 0, present, spec.step, dim, width)
    return tile


@triton.jit
def _share(steps: tl.tensor, split: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """The first of a loop's steps that falls to this split."""
    return steps // splits * split + tl.minimum(steps % splits, split)


@triton.jit
def attend_cache(
    work: Work, cache: Cache, lists: Lists, results: Results, layout: tl.constexpr, spec: tl.constexpr
) -> None:
    """A tile's rows are `(token, head)` pairs. Neighbouring programs read neighbouring heads of the same keys."""
    tokens: tl.constexpr = spec.own // layout.pack
    heads, group, packs, tiles, splits = reveal(work.sizes)
    pack, rest = tl.program_id(0) % packs, tl.program_id(0) // packs
    tile, split, batch = tiles - 1 - rest % tiles, rest // tiles % splits, rest // tiles // splits
    queries, keys = find_span(work.queries, batch), key_span(cache, batch)
    first = tile * tokens
    if first >= queries.length:
        return

    packs_per_group = (group + layout.pack - 1) // layout.pack
    key_head, first_member = pack // packs_per_group, pack % packs_per_group * layout.pack
    i = first + tl.arange(0, spec.own) // layout.pack
    member = first_member + tl.arange(0, spec.own) % layout.pack
    valid = (i < queries.length) & (member < group)
    head = key_head * group + tl.minimum(member, group - 1)
    q_rows = select_plane(work.q, batch, queries.start + i, head, spec)
    q = operand(load_rows(q_rows.data, q_rows.channel_stride, valid, spec.dim, spec.width), spec)
    local = head_rules(work.rules, batch, head[:, None], queries.length, keys.length)
    reach = _reach(local.window, work.rules, first, tokens, layout.short)
    walk = plan_walk(reach, keys.length, lists, batch, key_head * group + first_member, tile, spec)

    state = start_softmax(work.sink_logits, head, spec)
    state = Softmax(state.total, tl.where(split == 0, state.peak, HIDDEN), state.weight)  # One split has the sink.
    for masked in tl.static_range(1 if layout.short else 0, 2):
        for step in range(_share(walk.steps[masked], split, splits), _share(walk.steps[masked], split + 1, splits)):
            first_key = first_token(walk, step, masked, spec)
            j = first_key + tl.arange(0, spec.step)
            present = j < keys.length if masked else None
            place = find_slot(cache, batch, keys.start + (j if layout.scattered else first_key), layout.page_size)
            k = _load_cached(cache.k, place, key_head, present, spec.dim, spec.width, layout.scattered, spec)
            products = product(q, tl.trans(operand(k, spec)), None, spec)
            scores = score(products, work.rules, local, i[:, None], j[None, :], masked, spec)[0]
            v = _load_cached(cache.v, place, key_head, present, spec.dim_v, spec.width_v, layout.scattered, spec)
            state = absorb(state, scores, v, None, spec)

    result, lse = finish_softmax(state, spec)
    earlier_rows = split.to(tl.int64) * reveal(results.rows)[0]
    out_rows = select_plane(results.out, batch, queries.start + i, head, spec)
    store_rows(out_rows.data + earlier_rows * spec.dim_v, out_rows.channel_stride, valid, result, spec.dim_v)
    tl.store(results.lse + earlier_rows + row_offset(work.queries, queries, batch, head, heads) + i, lse, valid)


@triton.jit
def combine(
    outs: tl.tensor, lses: tl.tensor, out: tl.tensor, lse: tl.tensor, sizes: tl.tuple, shape: tl.constexpr
) -> None:
    """Each program merges some channels of one row. `shape` holds `Dv`, and the splits and channels of its tile."""
    dim: tl.constexpr = shape[0]
    parts: tl.constexpr = (dim + shape[2] - 1) // shape[2]
    splits, rows, tokens, heads = reveal(sizes)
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
