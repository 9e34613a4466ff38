"""Q K^T in int8: the kernel that quantises the keys, and the parts of the forward kernel that read its results.

`attention.int8` states the recipe. This back end keeps P and V in 16 bits, and departs from it in two more ways:

- A group's mean stays unrotated and in 16 bits, and meets the caller's own q. The rounding of Q thus loses nothing on
  the mean, and neither the log-sum-exp nor softcap needs a correction.
- The rotation is as wide as q's padded head dim. A wider one would only repeat the same channels.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention.portable.problem import HeadRules, Problem, Rules, Span, find_span, row_offset
from sparsetile.ops.attention.portable.scores import HIDDEN, restrict, rounded_product, tanh
from sparsetile.ops.attention.portable.tiles import Plane, load_rows, mma, operand, select_plane, store_rows
from sparsetile.runtime.triton_launch import values_of

_CHUNK = tl.constexpr(64)  # channels that are rotated at a time, so that shared memory never holds the whole matrix
_LEAST_AMAX = tl.constexpr(1e-30)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it leaves the nearest integer in the last bits of an fp32 number.


class Quantized(NamedTuple):
    """The keys in 8 bits. Each group of keys has a slot, and a sequence's slots are consecutive."""

    k: Any  # int8, shaped like a log-sum-exp of the keys with `width` channels added
    means: Any  # (Hkv, slots, width), in k's dtype
    scales: Any  # (Hkv, slots)
    bias: Any  # (slots, group) in fp32, -inf for every invalid key; None without a bias
    sizes: Any  # unspecialized: the slots, and the groups of the longest sequence


class Grouping(NamedTuple):
    """What the forward kernel is compiled for, beyond its `Configuration`."""

    group: int  # keys that share a mean and a scale; a multiple of the step
    depth: int  # `width`, padded with zeros to the terms of the int8 product
    copies: int  # of the mean, to make up the columns of a tensor-core product


class Queries(NamedTuple):
    """A tile of queries, and where the keys of its sequence and head start."""

    exact: Any
    rounded: Any
    scales: Any
    key_row: Any
    slot: Any  # among those of one head
    head_slot: Any  # among those of all heads


@triton.jit
def _rotate(x: tl.tensor, first: tl.constexpr, total: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """`total`, plus the share of the channels `x`, which start at `first`. Columns from `width` on stay zero."""
    c, n = first + tl.arange(0, _CHUNK)[:, None], tl.arange(0, total.shape[1])[None, :]
    bits = (c & n) ^ (c & (c >> 1) & 0b10101)
    bits ^= bits >> 4
    bits ^= bits >> 2
    signs = tl.where(((bits ^ (bits >> 1)) & 1) != 0, -1.0, 1.0)
    if total.shape[1] > config.width:
        signs = tl.where(n < config.width, signs, 0.0)
    return mma(operand(x, config), operand(signs, config), total, config)


@triton.jit
def _load_chunk(rows: Plane, valid: tl.tensor, first: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    starts = rows.data + tl.full((), first, tl.int64) * rows.channel_stride
    return load_rows(starts, rows.channel_stride, valid, min(config.dim - first, _CHUNK), _CHUNK)


@triton.jit
def _magnitudes(x: tl.tensor) -> tl.tensor:
    """As integers, whose maximum does not skip a NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale_of(magnitude: tl.tensor) -> tl.tensor:
    amax = magnitude.to(tl.float32, bitcast=True)
    return tl.where(amax < -HIDDEN, tl.maximum(amax, _LEAST_AMAX) * (1 / 127), float("nan"))


@triton.jit
def _to_int8(x: tl.tensor) -> tl.tensor:
    return (x + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _first_slot(problem: Problem, quantized: Quantized, keys: Span, batch: tl.tensor, group: tl.constexpr) -> tl.tensor:
    """A packed sequence needs at most one slot more than the multiples of `group` that it passes."""
    if problem.keys.cu_seqlens is None:
        slot = batch.to(tl.int64) * values_of(quantized.sizes)[1]
    else:
        slot = batch.to(tl.int64) + keys.start // group
    return slot


@triton.jit
def sparsetile_attention_quantize_keys(
    problem: Problem, quantized: Quantized, size: tl.constexpr, config: tl.constexpr
) -> None:
    """Each program takes one group of `size` keys of one head."""
    heads, members = values_of(problem.heads)
    slots, groups = values_of(quantized.sizes)
    key_heads = heads // members
    head, rest = tl.program_id(0) % key_heads, tl.program_id(0) // key_heads
    group, batch = rest % groups, rest // groups
    keys = find_span(problem.keys, batch)
    if group * size >= keys.length:
        return

    j = group * size + tl.arange(0, size)
    slot = _first_slot(problem, quantized, keys, batch, size)
    valid = j < keys.length
    if quantized.bias is not None:
        given = problem.rules.bias.data + batch.to(tl.int64) * values_of(problem.rules.bias.strides)[0]
        offsets = j if problem.rules.bias.key_stride is None else j.to(tl.int64) * problem.rules.bias.key_stride
        bias = tl.load(given + offsets, valid, 0)
        bias = bias.to(tl.float32) if bias.dtype.is_floating() else tl.where(bias != 0, 0.0, HIDDEN)
        # The reduction hides a load of bytes from the product's layout, as in `restrict`.
        valid &= tl.max((bias != HIDDEN).to(tl.int32)[:, None], 1) != 0
        tl.store(quantized.bias + slot * size + j, tl.where(valid, bias, HIDDEN), head == 0)
    slot += head.to(tl.int64) * slots + group

    rows = select_plane(problem.k, batch, keys.start + j, head, config)
    share = 1 / tl.maximum(tl.sum(valid.to(tl.float32), 0), 1.0)
    halves = tl.full((size, max(config.width, _CHUNK)), 0.0, tl.float32)
    for first in tl.static_range(0, tl.constexpr(config.dim), _CHUNK):
        k = _load_chunk(rows, valid, first, config).to(tl.float32)
        mean = tl.sum(k * share, 0).to(quantized.means.dtype.element_ty)
        channels = first + tl.arange(0, _CHUNK)
        tl.store(quantized.means + slot * config.width + channels, mean, channels < config.width)
        # The whole difference of two fp16 numbers could overflow.
        halves = _rotate(tl.where(valid[:, None], 0.5 * (k - mean.to(tl.float32)[None, :]), 0.0), first, halves, config)
    scale = _scale_of(tl.max(tl.max(_magnitudes(halves), 1), 0))
    tl.store(quantized.scales + slot, 2 * scale)
    starts = quantized.k + (row_offset(problem.keys, keys, batch, head, key_heads) + j) * config.width
    store_rows(starts, 1, j < keys.length, _to_int8(halves * (1 / scale)), config.width)


@triton.jit
def quantize_queries(
    q: tl.tensor,
    rows: Plane,
    valid: tl.tensor,
    problem: Problem,
    quantized: Quantized,
    keys: Span,
    batch: tl.tensor,
    key_head: tl.tensor,
    grouping: tl.constexpr,
    config: tl.constexpr,
) -> Queries:
    """`q` is the tile that `rows` point to."""
    rotated = tl.full((config.own, grouping.depth), 0.0, tl.float32)
    for first in tl.static_range(0, tl.constexpr(config.dim), _CHUNK):
        rotated = _rotate(_load_chunk(rows, valid, first, config), first, rotated, config)
    scales = _scale_of(tl.max(_magnitudes(rotated), 1))
    heads, members = values_of(problem.heads)
    slot = _first_slot(problem, quantized, keys, batch, grouping.group)
    return Queries(
        q,
        _to_int8(rotated * (1 / scales)[:, None]),
        scales * (1 / config.width),
        row_offset(problem.keys, keys, batch, key_head, heads // members),
        slot,
        slot + key_head.to(tl.int64) * values_of(quantized.sizes)[0],
    )


@triton.jit
def load_key_bias(queries: Queries, quantized: Quantized, j: tl.tensor, grouping: tl.constexpr) -> tl.tensor:
    return tl.load(quantized.bias + queries.slot * grouping.group + j)


@triton.jit
def score_quantized(
    queries: Queries,
    quantized: Quantized,
    rules: Rules,
    local: HeadRules,
    i: tl.tensor,
    first_key: tl.tensor,
    bias: tl.tensor,
    masked: tl.constexpr,
    grouping: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """The scores of one step, as `score` gives them. `bias` is that of its keys, or None; `rules` has none."""
    j = first_key + tl.arange(0, config.step)
    slot = queries.head_slot + first_key // grouping.group
    gain = rules.scale * config.unit if rules.softcap is None else rules.scale / rules.softcap
    factors = queries.scales * (tl.load(quantized.scales + slot) * gain)
    mean = quantized.means + slot * config.width + tl.full((grouping.copies,), 0, tl.int32)
    written: tl.constexpr = min((config.dim + _CHUNK - 1) // _CHUNK * _CHUNK, config.width)
    means = operand(load_rows(mean, 1, None, written, config.width), config)
    offsets = tl.max(mma(queries.exact, tl.trans(means), None, config), 1) * gain

    starts = quantized.k + (queries.key_row + first_key) * config.width + tl.arange(0, config.step) * config.width
    k = load_rows(starts, 1, j < local.window.keys if masked else None, config.width, grouping.depth)
    products = tl.dot(queries.rounded, tl.trans(k), out_dtype=tl.int32)
    scores = products.to(tl.float32) * factors[:, None] + offsets[:, None]
    if rules.softcap is not None:
        scores = rounded_product(tanh(scores), rules.softcap * config.unit, config)
    if bias is not None:
        scores = tl.where(bias[None, :] == HIDDEN, HIDDEN, scores + bias[None, :])
    return restrict(scores, rules, local, i[:, None], j[None, :], masked, config)
