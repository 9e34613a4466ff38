"""The backward pass. Every gradient has one owner, which sums in a fixed order, so results repeat bit for bit.

The kernel for dQ runs first, because it also leaves `delta` for the other two kernels.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention.arguments import LARGEST_EXACT_LSE
from sparsetile.ops.attention.portable.cuts import Cuts, Owner, any_visible, hide, visible_pairs
from sparsetile.ops.attention.portable.lists import Lists, find_list, rank_tiles
from sparsetile.ops.attention.portable.philox import Stream, kept_tile, open_stream
from sparsetile.ops.attention.portable.problem import (
    HeadRules,
    Problem,
    Rules,
    find_span,
    head_rules,
    locate,
    row_offset,
)
from sparsetile.ops.attention.portable.scores import HIDDEN, probabilities, score
from sparsetile.ops.attention.portable.tiles import View, load_tile, mma, operand, select_plane, store_tile
from sparsetile.ops.attention.portable.walk import (
    Walk,
    count_legs,
    plan_leg,
    plan_walk,
    reach_of_keys,
    reach_of_queries,
    take_step,
)
from sparsetile.runtime.triton_launch import values_of

_LARGEST_EXACT_LSE = tl.constexpr(LARGEST_EXACT_LSE)


class Upstream(NamedTuple):
    """What the gradients need of each query, beyond the inputs."""

    grad_out: Any
    lse: Any
    delta: Any
    gains: Any  # what makes each row's probabilities add up to 1; None unless a float bias can round `lse` badly


class QueryTile(NamedTuple):
    first: Any
    q: Any
    grad_out: Any
    lse: Any
    delta: Any
    gain: Any


class KeyTile(NamedTuple):
    first: Any
    k: Any
    v: Any


class Place(NamedTuple):
    """One head of one sequence, on the side of the queries or of the keys."""

    batch: Any
    head: Any
    span: Any


@triton.jit
def _load_queries(
    problem: Problem,
    upstream: Upstream,
    at: Place,
    first: tl.tensor,
    count: tl.constexpr,
    bounded: tl.constexpr,
    config: tl.constexpr,
) -> QueryTile:
    i = first + tl.arange(0, count)
    valid = i < at.span.length if bounded else None
    q_plane = select_plane(problem.q, at.batch, at.span.start, at.head, config)
    grad_plane = select_plane(upstream.grad_out, at.batch, at.span.start, at.head, config)
    q = operand(load_tile(q_plane, first, valid, count, config.dim, config.width), config)
    grad_out = operand(load_tile(grad_plane, first, valid, count, config.dim_v, config.width_v), config)
    rows = row_offset(problem.queries, at.span, at.batch, at.head, values_of(problem.heads)[0]) + i
    lse = tl.load(upstream.lse + rows, i < at.span.length, HIDDEN)
    delta = 0.0 if upstream.delta is None else tl.load(upstream.delta + rows, i < at.span.length, 0.0)
    gain = 1.0 if upstream.gains is None else tl.load(upstream.gains + rows, i < at.span.length, 1.0)
    return QueryTile(first, q, grad_out, lse, delta, gain)


@triton.jit
def _load_keys(
    problem: Problem, at: Place, first: tl.tensor, count: tl.constexpr, bounded: tl.constexpr, config: tl.constexpr
) -> KeyTile:
    valid = first + tl.arange(0, count) < at.span.length if bounded else None
    k_plane = select_plane(problem.k, at.batch, at.span.start, at.head, config)
    v_plane = select_plane(problem.v, at.batch, at.span.start, at.head, config)
    k = operand(load_tile(k_plane, first, valid, count, config.dim, config.width), config)
    v = operand(load_tile(v_plane, first, valid, count, config.dim_v, config.width_v), config)
    return KeyTile(first, k, v)


@triton.jit
def _differentiate(
    rows: QueryTile,
    columns: KeyTile,
    rules: Rules,
    local: HeadRules,
    stream: Stream,
    pairs: tl.tensor,
    masked: tl.constexpr,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The probabilities that dropout kept, the gradient of the scores, and softcap's derivative.

    They are `(query, key)`, or `(key, query)` if transposed: the owned side comes first and stays in registers.
    """
    query_axis: tl.constexpr = 0 if config.transposed else 1
    i = tl.expand_dims(rows.first + tl.arange(0, rows.q.shape[0]), query_axis)
    j = tl.expand_dims(columns.first + tl.arange(0, columns.k.shape[0]), 1 - query_axis)
    if config.transposed:
        products = mma(columns.k, tl.trans(rows.q), None, config)
        grad_weights = mma(columns.v, tl.trans(rows.grad_out), None, config)
    else:
        products = mma(rows.q, tl.trans(columns.k), None, config)
        grad_weights = mma(rows.grad_out, tl.trans(columns.v), None, config)
    scores, derivative = score(products, rules, local, i, j, masked, config)
    weights = probabilities(hide(scores, pairs, HIDDEN, config), tl.expand_dims(rows.lse, query_axis), config)
    if rules.bias.data is not None and rules.bias.data.dtype.element_ty.is_floating():
        weights *= tl.expand_dims(rows.gain, query_axis)
    kept_weights = weights
    if stream is not None:
        drawn = kept_tile(stream, rows.first, columns.first, rows.q.shape[0], columns.k.shape[0])
        kept = tl.trans(drawn) if config.transposed else drawn
        kept_weights = tl.where(kept, weights, 0.0)
        grad_weights = tl.where(kept, grad_weights * stream.gain, 0.0)
    return kept_weights, weights * (grad_weights - tl.expand_dims(rows.delta, query_axis)), derivative


@triton.jit
def _start_queries(
    problem: Problem,
    upstream: Upstream,
    out: View,
    grad_lse: tl.tensor,
    at: Place,
    first: tl.tensor,
    config: tl.constexpr,
) -> QueryTile:
    """Load the owned queries, and compute and store their `delta`."""
    known = Upstream(upstream.grad_out, upstream.lse, None, None)
    rows = _load_queries(problem, known, at, first, config.own, True, config)
    i = first + tl.arange(0, config.own)
    valid = i < at.span.length
    offsets = row_offset(problem.queries, at.span, at.batch, at.head, values_of(problem.heads)[0]) + i
    out_plane = select_plane(out, at.batch, at.span.start, at.head, config)
    result = load_tile(out_plane, first, valid, config.own, config.dim_v, config.width_v)
    delta = tl.sum(result.to(tl.float32) * rows.grad_out.to(tl.float32), 1)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + offsets, valid, 0.0)
    delta = tl.where(rows.lse == HIDDEN, 0.0, delta)
    tl.store(upstream.delta + offsets, delta, valid)
    return QueryTile(first, rows.q, rows.grad_out, rows.lse, delta, 1.0)


@triton.jit
def _find_gains(
    problem: Problem,
    rows: QueryTile,
    keys: Place,
    local: HeadRules,
    walk: Walk,
    cuts: Cuts,
    sink: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """One over the sum of a row's probabilities, if its log-sum-exp is too large to be exact, and else 1."""
    rounded = (tl.abs(rows.lse) > _LARGEST_EXACT_LSE) & (rows.lse != HIDDEN)
    gains = tl.full((config.own,), 1.0, tl.float32)
    if tl.max(rounded.to(tl.int32)) > 0:
        i = rows.first + tl.arange(0, config.own)
        totals = probabilities(sink * config.unit, rows.lse, config)
        position = 0
        for _leg in range(count_legs(walk, cuts, None, config)):
            leg = plan_leg(walk, cuts, position, None, config)
            position = leg.next
            for masked in tl.static_range(2):
                remaining = leg.tiles[masked]
                for step in tl.range(leg.end[masked], num_stages=1):
                    first_key, remaining = take_step(walk, cuts, leg, step, remaining, masked, config)
                    columns = _load_keys(problem, keys, first_key, config.step, True, config)
                    j = first_key + tl.arange(0, config.step)
                    products = mma(rows.q, tl.trans(columns.k), None, config)
                    scores = score(products, problem.rules, local, i[:, None], j[None, :], True, config)[0]
                    if masked and cuts is not None:
                        pairs = visible_pairs(cuts, walk.owner, first_key, i, local.window.queries, config)
                        scores = hide(scores, pairs, HIDDEN, config)
                    totals += tl.sum(probabilities(scores, rows.lse[:, None], config), 1)
        gains = 1 / tl.where(rounded & (totals > 0), totals, 1.0)
    return gains


@triton.jit
def sparsetile_attention_query_gradients(
    problem: Problem,
    lists: Lists,
    cuts: Cuts,
    upstream: Upstream,
    out: View,
    grad_lse: tl.tensor,
    sink_logits: tl.tensor,
    grad_q: View,
    config: tl.constexpr,
) -> None:
    heads, group = values_of(problem.heads)
    batch, head, tile, tiles = locate(problem.queries, heads, config.own)
    tile = tiles - 1 - tile
    queries, keys = find_span(problem.queries, batch), find_span(problem.keys, batch)
    first = tile * config.own
    if first >= queries.length:
        return

    rows = _start_queries(problem, upstream, out, grad_lse, Place(batch, head, queries), first, config)
    local = head_rules(problem.rules, batch, head, queries.length, keys.length)
    owner = Owner(batch, head, first, first + config.own - 1)
    walk = plan_walk(reach_of_queries(local.window, first, config.own), keys.length, lists, owner, tile, config)
    stream = None if problem.dropout is None else open_stream(problem.dropout, batch, head)
    i, source = first + tl.arange(0, config.own), Place(batch, head // group, keys)
    valid = i < queries.length
    if upstream.gains is not None:
        sink = HIDDEN if sink_logits is None else tl.load(sink_logits + head)
        gains = _find_gains(problem, rows, source, local, walk, cuts, sink, config)
        tl.store(upstream.gains + row_offset(problem.queries, queries, batch, head, heads) + i, gains, valid)
        rows = QueryTile(first, rows.q, rows.grad_out, rows.lse, rows.delta, gains)
    total = tl.full((config.own, config.width), 0.0, tl.float32)
    position = 0
    for _leg in range(count_legs(walk, cuts, None, config)):
        leg = plan_leg(walk, cuts, position, None, config)
        position = leg.next
        for masked in tl.static_range(2):
            remaining = leg.tiles[masked]
            for step in range(leg.end[masked]):
                first_key, remaining = take_step(walk, cuts, leg, step, remaining, masked, config)
                pairs = (
                    visible_pairs(cuts, owner, first_key, i, queries.length, config)
                    if masked and cuts is not None
                    else None
                )
                if pairs is None or any_visible(pairs):
                    columns = _load_keys(problem, source, first_key, config.step, masked, config)
                    parts = _differentiate(rows, columns, problem.rules, local, stream, pairs, masked, config)
                    total = mma(operand(parts[1] * parts[2], config), columns.k, total, config)

    plane = select_plane(grad_q, batch, queries.start, head, config)
    store_tile(plane, first, valid, total * problem.rules.scale, config.dim)


@triton.jit
def sparsetile_attention_key_gradients(
    problem: Problem, lists: Lists, cuts: Cuts, upstream: Upstream, grad_k: View, grad_v: View, config: tl.constexpr
) -> None:
    heads, group = values_of(problem.heads)
    batch, key_head, tile, _ = locate(problem.keys, heads // group, config.own)
    queries, keys = find_span(problem.queries, batch), find_span(problem.keys, batch)
    first = tile * config.own
    if first >= keys.length:
        return

    columns = _load_keys(problem, Place(batch, key_head, keys), first, config.own, True, config)
    total_k = tl.full((config.own, config.width), 0.0, tl.float32)
    total_v = tl.full((config.own, config.width_v), 0.0, tl.float32)
    for member in range(group):
        head = key_head * group + member
        local = head_rules(problem.rules, batch, head, queries.length, keys.length)
        reach = reach_of_keys(local.window, first, config.own)
        owner, at = Owner(batch, head, first, first + config.own - 1), Place(batch, head, queries)
        walk = plan_walk(reach, queries.length, lists, owner, tile, config)
        stream = None if problem.dropout is None else open_stream(problem.dropout, batch, head)
        position = 0
        for _leg in range(count_legs(walk, cuts, None, config)):
            leg = plan_leg(walk, cuts, position, None, config)
            position = leg.next
            for masked in tl.static_range(2):
                remaining = leg.tiles[masked]
                for step in range(leg.end[masked]):
                    first_query, remaining = take_step(walk, cuts, leg, step, remaining, masked, config)
                    i = first_query + tl.arange(0, config.step)
                    pairs = (
                        visible_pairs(cuts, owner, first_query, i, queries.length, config)
                        if masked and cuts is not None
                        else None
                    )
                    if pairs is None or any_visible(pairs):
                        rows = _load_queries(problem, upstream, at, first_query, config.step, masked, config)
                        weights, grad_scores, derivative = _differentiate(
                            rows, columns, problem.rules, local, stream, pairs, masked, config
                        )
                        total_v = mma(operand(weights, config), rows.grad_out, total_v, config)
                        total_k = mma(operand(grad_scores * derivative, config), rows.q, total_k, config)

    if problem.dropout is not None:
        total_v *= problem.dropout.gain
    total_k *= problem.rules.scale
    valid = first + tl.arange(0, config.own) < keys.length
    store_tile(select_plane(grad_k, batch, keys.start, key_head, config), first, valid, total_k, config.dim)
    store_tile(select_plane(grad_v, batch, keys.start, key_head, config), first, valid, total_v, config.dim_v)


@triton.jit
def _unravel(index: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """Four indices, and what is left of `index` above them."""
    third = index // sizes[3]
    second = third // sizes[2]
    first = second // sizes[1]
    return first % sizes[0], second % sizes[1], third % sizes[2], index % sizes[3], first // sizes[0]


@triton.jit
def _is_visited(
    local: HeadRules,
    lists: Lists,
    batch: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """Whether a pair of tiles may hold a visible entry."""
    first, first_key = row * config.own, column * config.step
    reach = reach_of_queries(local.window, first, config.own)
    visited = (first < local.window.queries) & (first_key < tl.minimum(reach.end, local.window.keys))
    visited &= (first_key < reach.sinks) | (first_key + config.step > reach.begin)
    if lists is not None:
        ranks = rank_tiles(find_list(lists, batch, head, row, config), (column, column + 1), config)
        visited &= ranks[0] < ranks[1]
    return visited


@triton.jit
def sparsetile_attention_bias_gradient(
    problem: Problem,
    lists: Lists,
    cuts: Cuts,
    upstream: Upstream,
    partial: tl.tensor,
    sizes: tl.tuple,
    config: tl.constexpr,
) -> None:
    """Sum the scores' gradient over the tiles that share one tile of the bias.

    `sizes` holds two shapes over (batch, head, query tile, key tile), that of the bias and that of its repeats, and the
    number of shards. Each shard takes a share of the repeats. `partial` is `(shard, batch, head, query, key)` in whole
    tiles.
    """
    owned, repeats, shards = values_of(sizes[0]), values_of(sizes[1]), values_of(sizes[2])[0]
    own_batch, own_head, own_row, own_column, shard = _unravel(tl.program_id(0), owned)
    group = values_of(problem.heads)[1]
    total = tl.full((config.own, config.step), 0.0, tl.float32)
    for repeat in range(shard.to(tl.int64), repeats[0].to(tl.int64) * repeats[1] * repeats[2] * repeats[3], shards):
        at = _unravel(tl.cast(repeat, tl.int64), repeats)
        batch, head = own_batch + at[0].to(tl.int32), own_head + at[1].to(tl.int32)
        row, column = own_row + at[2].to(tl.int32), own_column + at[3].to(tl.int32)
        queries, keys = find_span(problem.queries, batch), find_span(problem.keys, batch)
        local = head_rules(problem.rules, batch, head, queries.length, keys.length)
        if _is_visited(local, lists, batch, head, row, column, config):
            first, first_key = row * config.own, column * config.step
            owner, members = Owner(batch, head, first, first + config.own - 1), first + tl.arange(0, config.own)
            pairs = None if cuts is None else visible_pairs(cuts, owner, first_key, members, queries.length, config)
            if pairs is None or any_visible(pairs):
                rows = _load_queries(problem, upstream, Place(batch, head, queries), first, config.own, True, config)
                columns = _load_keys(problem, Place(batch, head // group, keys), first_key, config.step, True, config)
                stream = None if problem.dropout is None else open_stream(problem.dropout, batch, head)
                total += _differentiate(rows, columns, problem.rules, local, stream, pairs, True, config)[1]

    i = (tl.program_id(0) // owned[3]).to(tl.int64) * config.own + tl.arange(0, config.own)
    j = own_column * config.step + tl.arange(0, config.step)
    tl.store(partial + i[:, None] * (owned[3] * config.step) + j[None, :], total)
