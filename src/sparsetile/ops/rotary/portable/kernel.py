"""The kernel. A program rotates a tile of tokens and heads, and reads each element before it writes it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.runtime.triton_launch import values_of

_SEQUENCES_PER_STEP = tl.constexpr(128)
_NAN = tl.constexpr(0x7FC00000)  # As bits, since Triton checks that a global still equals itself.


class Config(NamedTuple):
    """What the kernel is compiled for, beyond the types of its arguments and which of them are None."""

    tokens: int  # of a tile
    heads: int
    pairs: int
    padded_pairs: int  # to a power of two
    rest: int  # the channels that pass through
    padded_rest: int
    unit: int  # of the strides of x and out; 8 shows the compiler that it may use vectors
    table_unit: int
    interleaved: bool
    in_place: bool


class Operand(NamedTuple):
    data: Any
    strides: Any  # unspecialized, in units: of batch, token and head, or of a table's row
    channel_stride: Any  # None for 1


class Tokens(NamedTuple):
    offsets: Any
    cu_seqlens: Any
    sizes: Any  # unspecialized: all tokens, the tokens of a batch entry, sequences, the shared offset, the tables' rows


@triton.jit
def _locate_packed(
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, token: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each token's sequence, whether it has exactly one, and whether any sequence has bad bounds.

    A binary search would miss bounds that fall, and so put a token at its position in another sequence.
    """
    count = tl.zeros((token.shape[0], _SEQUENCES_PER_STEP), tl.int32)
    last = tl.zeros_like(count)
    faults = tl.zeros((_SEQUENCES_PER_STEP,), tl.int32)
    for first in range(0, sequences, _SEQUENCES_PER_STEP):
        b = first + tl.arange(0, _SEQUENCES_PER_STEP)
        start, end = tl.load(cu_seqlens + b, b < sequences, 0), tl.load(cu_seqlens + b + 1, b < sequences, 0)
        valid = (start >= 0) & (start <= end) & (end <= total)
        inside = valid[None, :] & (start[None, :] <= token[:, None]) & (token[:, None] < end[None, :])
        count += inside.to(tl.int32)
        last = tl.where(inside, b[None, :], last)
        faults |= (~valid).to(tl.int32)
    return tl.max(last, 1), tl.sum(count, 1) == 1, tl.max(faults, 0) > 0


@triton.jit
def _channels(operand: Operand, rows: tl.tensor, channel: tl.tensor) -> tl.tensor:
    if operand.channel_stride is not None:
        channel = channel.to(tl.int64) * operand.channel_stride
    return operand.data + rows + channel


@triton.jit
def _rows(operand: Operand, batch: tl.tensor, token: tl.tensor, head: tl.tensor, unit: tl.constexpr) -> tl.tensor:
    batch_stride, token_stride, head_stride = values_of(operand.strides)
    tokens = batch.to(tl.int64) * batch_stride + token.to(tl.int64) * token_stride
    return (tokens[:, None, None] + head.to(tl.int64)[None, :, None] * head_stride) * unit


@triton.jit
def _table(table: Operand, position: tl.tensor, mask: tl.tensor, config: tl.constexpr) -> tl.tensor:
    pair = tl.arange(0, config.padded_pairs)[None, None, :]
    rows = position[:, None, None] * values_of(table.strides)[0] * config.table_unit
    return tl.load(_channels(table, rows, pair), mask[:, None, None] & (pair < config.pairs), 0).to(tl.float32)


@triton.jit
def sparsetile_rotary(
    x: Operand,
    out: Operand,
    cos: Operand,
    sin: Operand,
    tokens: Tokens,
    head_count: tl.tuple,
    sign: float,
    bad_position: tl.tensor,
    bad_starts: tl.tensor,
    config: tl.constexpr,
) -> None:
    total, length, sequences, offset, positions = values_of(tokens.sizes)
    heads = values_of(head_count)[0]
    head_tiles = tl.cdiv(heads, config.heads)
    head = tl.program_id(0) % head_tiles * config.heads + tl.arange(0, config.heads)
    index = tl.program_id(0) // head_tiles * config.tokens + tl.arange(0, config.tokens)
    batch, token, exists = index // length, index % length, index < total

    if tokens.cu_seqlens is None:
        sequence, found, spoiled = batch, exists, index < 0
        position = token.to(tl.int64) + offset
    else:
        sequence, found, faulty = _locate_packed(tokens.cu_seqlens, sequences, total, index)
        spoiled = faulty & ~found
        tl.store(bad_starts, 1, faulty)
        position = token.to(tl.int64) + offset - tl.load(tokens.cu_seqlens + sequence)
    if tokens.offsets is not None:
        position += tl.load(tokens.offsets + sequence, found, 0)
    outside = found & ((position < 0) | (position >= positions))
    tl.store(bad_position + tl.zeros_like(index), 1, outside)

    c, s = _table(cos, position, found & ~outside, config), sign * _table(sin, position, found & ~outside, config)
    source, target = _rows(x, batch, token, head, config.unit), _rows(out, batch, token, head, config.unit)
    mask = exists[:, None, None] & (head < heads)[None, :, None]
    rotates, spoiled = found[:, None, None], (spoiled | outside)[:, None, None]
    nan = tl.full((1, 1, 1), _NAN, tl.int32).to(tl.float32, bitcast=True)

    channel = tl.arange(0, config.padded_pairs * (2 if config.interleaved else 1))[None, None, :]
    paired = mask & (channel < config.pairs * (2 if config.interleaved else 1))
    if config.interleaved:
        both = tl.load(_channels(x, source, channel), paired).to(tl.float32)
        a, b = tl.split(tl.reshape(both, (config.tokens, config.heads, config.padded_pairs, 2)))
    else:
        a = tl.load(_channels(x, source, channel), paired).to(tl.float32)
        b = tl.load(_channels(x, source, channel + config.pairs), paired).to(tl.float32)
    if config.in_place:  # Several warps may load one element of a small tile.
        tl.debug_barrier()
    first = tl.where(spoiled, nan, tl.where(rotates, a * c - b * s, a))
    second = tl.where(spoiled, nan, tl.where(rotates, b * c + a * s, b))
    if config.interleaved:
        both = tl.reshape(tl.join(first, second), (config.tokens, config.heads, 2 * config.padded_pairs))
        tl.store(_channels(out, target, channel), both, paired)
    else:
        tl.store(_channels(out, target, channel), first, paired)
        tl.store(_channels(out, target, channel + config.pairs), second, paired)

    if config.rest > 0:
        extra = tl.arange(0, config.padded_rest)[None, None, :]
        passed = mask & (extra < config.rest)
        if config.in_place:
            tl.store(_channels(out, target, extra + 2 * config.pairs), nan, passed & spoiled)
        else:
            rest = tl.load(_channels(x, source, extra + 2 * config.pairs), passed).to(tl.float32)
            tl.store(_channels(out, target, extra + 2 * config.pairs), tl.where(spoiled, nan, rest), passed)
