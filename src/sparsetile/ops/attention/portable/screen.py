"""The pass before the kernels of a packed call. `attention.values` defines which sequences are sound.

It tells those kernels which sequences to compute, and fills the rows that none of them will write: NaN for the tokens
that bad values spoil, and a given value for the tokens outside every sequence.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention.portable.problem import Side
from sparsetile.runtime.triton_launch import values_of

CHUNK = 2048

_CHUNK = tl.constexpr(CHUNK)


class Target(NamedTuple):
    """A contiguous tensor `(planes, tokens, width)`."""

    data: Any
    sizes: Any  # unspecialized: planes and width


@triton.jit
def _survey(side: Side, batch: tl.tensor) -> tl.tuple:
    """The first and the last suspect entry, `batch + 1` and -1 without any; and the greatest difference of two."""
    total = values_of(side.sizes)[1]
    first, last, longest = batch + 1, batch * 0 - 1, batch * 0
    for base in range(0, batch + 1, _CHUNK):
        index = base + tl.arange(0, _CHUNK)
        entry = tl.load(side.cu_seqlens + index, index <= batch, 0)
        before = tl.load(side.cu_seqlens + index - 1, (index > 0) & (index <= batch), 0)
        after = tl.load(side.cu_seqlens + index + 1, index < batch, total)
        suspect = (index <= batch) & ((entry < 0) | (entry > total) | (before > entry) | (entry > after))
        first = tl.minimum(first, tl.min(tl.where(suspect, index, batch + 1)))
        last = tl.maximum(last, tl.max(tl.where(suspect, index, -1)))
        longest = tl.maximum(longest, tl.max(tl.where(index < batch, after - entry, 0)))
    return first, last, longest


@triton.jit
def _gap(side: Side, batch: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tuple:
    """The tokens between the sound sequences on either side of the suspect entries."""
    begin = tl.load(side.cu_seqlens + first - 1, (first > 0) & (last >= 0), 0)
    end = tl.load(side.cu_seqlens + last + 1, last < batch, values_of(side.sizes)[1])
    return begin, tl.where(last >= 0, end, 0)


@triton.jit
def _is_too_long(side: Side, sequence: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    length = tl.load(side.cu_seqlens + sequence + 1, wanted, 0) - tl.load(side.cu_seqlens + sequence, wanted, 0)
    return length > values_of(side.sizes)[0]


@triton.jit
def _fill(target: Target, side: Side, begin: tl.tensor, end: tl.tensor, value: tl.constexpr) -> None:
    """All programs share the work."""
    planes, width = values_of(target.sizes)
    size = (end - begin).to(tl.int64) * width
    chunks = tl.maximum((size + _CHUNK - 1) // _CHUNK, 0)
    for item in range(tl.program_id(0).to(tl.int64), chunks * planes, tl.num_programs(0)):
        offsets = item % chunks * _CHUNK + tl.arange(0, _CHUNK)
        start = (item // chunks * values_of(side.sizes)[1] + begin) * width
        tl.store(target.data + start + offsets, tl.full((_CHUNK,), value, tl.float32), offsets < size)


@triton.jit
def sparsetile_attention_screen(
    sides: tl.tuple,
    sizes: tl.tuple,
    sound: tl.tensor,
    flags: tl.tuple,
    targets: tl.tuple,
    count: tl.constexpr,
    fills: tl.constexpr,
) -> None:
    """`sides` are the `count` packed ones. `flags` has the two faults of each, or is None. `fills` has a pair for each
    target: its side, and the value of the tokens outside every sequence. Every program reads all of `cu_seqlens`."""
    batch = values_of(sizes)[0]
    first, last, exceeded = batch + 1, batch * 0 - 1, batch < 0
    for s in tl.static_range(count):
        found = _survey(sides[s], batch)
        first, last = tl.minimum(first, found[0]), tl.maximum(last, found[1])
        exceeded |= found[2] > values_of(sides[s].sizes)[0]
        if flags is not None:
            tl.store(flags[s][0], 1, found[1] >= 0)
    crossed = batch < 0
    for s in tl.static_range(count):
        begin, end = _gap(sides[s], batch, first, last)
        crossed |= begin > end
    first, last = tl.where(crossed, 0, first), tl.where(crossed, batch, last)

    for base in range(tl.program_id(0) * _CHUNK, batch, tl.num_programs(0) * _CHUNK):
        sequences = base + tl.arange(0, _CHUNK)
        apart = (sequences < batch) & ((sequences + 1 < first) | (sequences > last))
        fits = apart
        for s in tl.static_range(count):
            too_long = _is_too_long(sides[s], sequences, apart)
            fits &= ~too_long
            if flags is not None:
                tl.store(flags[s][1], 1, tl.max(too_long.to(tl.int32)) > 0)
        tl.store(sound + sequences, fits.to(tl.int8), sequences < batch)

    for t in tl.static_range(len(fills)):
        side = sides[fills[t][0]]
        total = values_of(side.sizes)[1]
        begin, end = _gap(side, batch, first, last)
        _fill(targets[t], side, begin, end, float("nan"))
        _fill(targets[t], side, total * 0, tl.load(side.cu_seqlens, first > 0, 0), fills[t][1])
        _fill(targets[t], side, tl.load(side.cu_seqlens + batch, last < batch, total), total, fills[t][1])

    for index in range(tl.where(exceeded, batch, 0)):
        sequence = index + batch * 0
        refused = batch < 0
        for s in tl.static_range(count):
            refused |= _is_too_long(sides[s], sequence, (sequence + 1 < first) | (sequence > last))
        if refused:
            for t in tl.static_range(len(fills)):
                bounds = sides[fills[t][0]].cu_seqlens + sequence
                _fill(targets[t], sides[fills[t][0]], tl.load(bounds), tl.load(bounds + 1), float("nan"))
