"""Dropout's mask for a tile, as `attention.dropout` defines it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention import dropout
from sparsetile.runtime.triton_launch import values_of

_ROUNDS = tl.constexpr(dropout.ROUNDS)


class Dropout(NamedTuple):
    seed_offset: Any
    threshold: Any  # unspecialized
    gain: Any  # 1 / (1 - p)


class Stream(NamedTuple):
    """The random numbers of one sequence and head."""

    key: Any
    batch: Any
    head: Any
    threshold: Any
    gain: Any


@triton.jit
def _words(pointer: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    value = tl.load(pointer)
    return value.to(tl.uint32), (value >> 32).to(tl.uint32)


@triton.jit
def open_stream(dropout: Dropout, batch: tl.tensor, head: tl.tensor) -> Stream:
    seed_low, seed_high = _words(dropout.seed_offset)
    offset_low, offset_high = _words(dropout.seed_offset + 1)
    zero = tl.full((), 0, tl.uint32)
    key_low, key_high, _, _ = tl.philox_impl(offset_low, offset_high, zero, zero, seed_low, seed_high, _ROUNDS)
    threshold = values_of(dropout.threshold)[0].to(tl.uint32)
    return Stream((key_low, key_high), batch.to(tl.uint32), head.to(tl.uint32), threshold, dropout.gain)


@triton.jit
def _halves(word: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return tl.join((word & 0xFFFF) >= threshold, (word >> 16) >= threshold)


@triton.jit
def kept_tile(
    stream: Stream, first_query: tl.tensor, first_key: tl.tensor, queries: tl.constexpr, keys: tl.constexpr
) -> tl.tensor:
    """Bool `(queries, keys)`. Starts and sizes are multiples of 16."""
    zero = tl.full((queries // 2, keys // 4), 0, tl.uint32)
    pair = zero + (first_key // 4 + tl.arange(0, keys // 4)).to(tl.uint32)[None, :]
    row = zero + (first_query // 2 + tl.arange(0, queries // 2)).to(tl.uint32)[:, None]
    a, b, c, d = tl.philox_impl(
        pair, row, zero + stream.batch, zero + stream.head, stream.key[0], stream.key[1], _ROUNDS
    )
    least = stream.threshold
    kept = tl.join(tl.join(_halves(a, least), _halves(b, least)), tl.join(_halves(c, least), _halves(d, least)))
    # Dimensions: 16 queries, query in 8, 16 keys, pair of keys, key in the pair, half of the queries, half of the keys.
    kept = tl.reshape(kept, (queries // 16, 8, keys // 16, 4, 2, 2, 2))
    return tl.reshape(tl.permute(kept, (0, 5, 1, 2, 6, 3, 4)), (queries, keys))
