"""The forward pass: each program owns a tile of queries and walks over their keys."""

import triton
import triton.language as tl

from sparsetile.ops.attention.portable.block_lists import Lists
from sparsetile.ops.attention.portable.launch import View
from sparsetile.ops.attention.portable.philox import kept_tile, open_stream
from sparsetile.ops.attention.portable.problem import Problem, find_span, locate, row_offset
from sparsetile.ops.attention.portable.rules import head_rules
from sparsetile.ops.attention.portable.scores import absorb, finish_softmax, score, start_softmax
from sparsetile.ops.attention.portable.tiles import load_tile, operand, product, select_plane, store_tile
from sparsetile.ops.attention.portable.walk import first_token, plan_walk, reach_of_queries
from sparsetile.runtime.triton_launch import reveal


@triton.jit
def attend(
    problem: Problem, lists: Lists, sink_logits: tl.tensor, out: View, lse: tl.tensor, spec: tl.constexpr
) -> None:
    heads, group = reveal(problem.heads)
    batch, head, tile, tiles = locate(problem.queries, heads, spec.own)
    tile = tiles - 1 - tile  # Under a causal mask the last tiles take longest, so they start first.
    queries, keys = find_span(problem.queries, batch), find_span(problem.keys, batch)
    first = tile * spec.own
    if first >= queries.length:
        return

    i = first + tl.arange(0, spec.own)
    valid = i < queries.length
    q_plane = select_plane(problem.q, batch, queries.start, head, spec)
    k_plane = select_plane(problem.k, batch, keys.start, head // group, spec)
    v_plane = select_plane(problem.v, batch, keys.start, head // group, spec)
    q = operand(load_tile(q_plane, first, valid, spec.own, spec.dim, spec.width), spec)
    local = head_rules(problem.rules, batch, head, queries.length, keys.length)
    walk = plan_walk(reach_of_queries(local.window, first, spec.own), keys.length, lists, batch, head, tile, spec)
    stream = None if problem.dropout is None else open_stream(problem.dropout, batch, head)

    state = start_softmax(sink_logits, head, spec)
    for masked in tl.static_range(2):
        for step in range(walk.steps[masked]):
            first_key = first_token(walk, step, masked, spec)
            j = first_key + tl.arange(0, spec.step)
            present = j < keys.length if masked else None
            k = operand(load_tile(k_plane, first_key, present, spec.step, spec.dim, spec.width), spec)
            products = product(q, tl.trans(k), None, spec)
            scores = score(products, problem.rules, local, i[:, None], j[None, :], masked, spec)[0]
            kept = None if stream is None else kept_tile(stream, first, first_key, spec.own, spec.step)
            v = load_tile(v_plane, first_key, present, spec.step, spec.dim_v, spec.width_v)
            state = absorb(state, scores, v, kept, spec)

    result, row_lse = finish_softmax(state, spec)
    if stream is not None:
        result *= stream.gain
    store_tile(select_plane(out, batch, queries.start, head, spec), first, valid, result, spec.dim_v)
    tl.store(lse + row_offset(problem.queries, queries, batch, head, heads) + i, row_lse, valid)
