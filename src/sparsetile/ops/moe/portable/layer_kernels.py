"""The layer's kernels. Slot `t * topk + k` is token t on its kth expert. Only slot numbers are sorted, never rows."""

import triton
import triton.language as tl

_BAND = tl.constexpr(8)  # Tiles of rows that run together, so that they share the weight in L2.


@triton.jit(do_not_specialize=["slots"])
def sparsetile_sort_slots(
    ids: tl.tensor, order: tl.tensor, counts: tl.tensor, slots: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A program lists one expert's slots, after those of all earlier experts. Invalid ids appear in no list."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    first = 0
    while first < slots:
        found = tl.load(ids + first + lanes, first + lanes < slots, -1)
        earlier += ((found >= 0) & (found < expert)).to(tl.int32)
        first += BLOCK
    order += tl.sum(earlier)
    count = 0
    first = 0
    while first < slots:
        own = tl.load(ids + first + lanes, first + lanes < slots, -1) == expert
        tl.store(order + count + tl.cumsum(own.to(tl.int32)) - 1, first + lanes, own)
        count += tl.sum(own.to(tl.int32))
        first += BLOCK
    tl.store(counts + expert, count)


@triton.jit
def _find_expert(counts: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr, TILES_N: tl.constexpr) -> tl.tuple:
    """This program's expert, its number among that expert's, and where that expert's list starts and its length."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    lengths = tl.load(counts + experts, experts < EXPERTS, 0)
    programs = tl.cdiv(lengths, ROWS) * TILES_N
    earlier = tl.cumsum(programs) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32))
    number = tl.program_id(0) - tl.sum(tl.where(earlier, programs, 0))
    return expert, number, tl.sum(tl.where(earlier, lengths, 0)), tl.sum(tl.where(experts == expert, lengths, 0))


@triton.jit
def _find_tile(number: tl.tensor, tiles_m: tl.tensor, TILES_N: tl.constexpr) -> tl.tuple:
    """The row and column of a tile among `tiles_m` x `TILES_N`."""
    top, within = number // (_BAND * TILES_N) * _BAND, number % (_BAND * TILES_N)
    height = tl.minimum(tiles_m - top, _BAND)
    return top + within % height, within // height


@triton.jit
def _multiply(
    left: tl.tensor, right: tl.tensor, live: tl.tensor, INPUTS: tl.constexpr, DEPTH: tl.constexpr, FOLD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The GEMM of the rows that `left` and `right` point to, in fp32.

    The tensor cores' fp8 accumulator drops low bits, so it is folded into totals after every FOLD terms.
    """
    terms = tl.arange(0, DEPTH)
    left, right = left[:, None] + terms[None, :], right[None, :] + terms[:, None]
    acc = tl.zeros((left.shape[0], right.shape[1]), tl.int32 if left.dtype.element_ty == tl.int8 else tl.float32)
    totals = tl.zeros(acc.shape, tl.float32)
    for first in range(0, INPUTS, DEPTH):
        if INPUTS % DEPTH == 0:
            a, b = tl.load(left + first, live[:, None], 0.0), tl.load(right + first)
        else:
            inside = first + terms < INPUTS
            a = tl.load(left + first, live[:, None] & inside[None, :], 0.0)
            b = tl.load(right + first, inside[:, None], 0.0)
        acc = tl.dot(a, b, acc, out_dtype=acc.dtype)
        if FOLD is not None and (first + DEPTH) % FOLD == 0:
            totals += acc
            acc = tl.zeros_like(acc)
    return acc.to(tl.float32) if FOLD is None else acc + totals


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        result = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        result = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        result = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(ACTIVATION == "relu")
        result = tl.where(x < 0, 0.0, x)
    return result


@triton.jit(do_not_specialize=["tokens", "topk"])
def sparsetile_grouped_gemm(
    q: tl.tensor, q_scales: tl.tensor, weight: tl.tensor, weight_scales: tl.tensor, out: tl.tensor, order: tl.tensor,
    counts: tl.tensor, tokens: tl.tensor, topk: tl.tensor, EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    FOLD: tl.constexpr,
) -> None:  # fmt: skip
    """`out[slot]` is that slot's row of q, in smooth-quant's order, times its expert's weight.

    With an `ACTIVATION` the weight has a gate and an up half. A tile takes their rows in turn, so that the two values
    of an output end in one thread. The grid suits any routing; programs past the last tile do nothing.
    """
    PARTS: tl.constexpr = 1 if ACTIVATION is None else 2
    WIDTH: tl.constexpr = COLUMNS // PARTS
    TILES_N: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    expert, number, start, length = _find_expert(counts, EXPERTS, ROWS, TILES_N)
    if expert >= EXPERTS:
        return
    tile_row, tile_column = _find_tile(number, tl.cdiv(length, ROWS), TILES_N)
    places = tile_row * ROWS + tl.arange(0, ROWS)
    live = places < length
    slots = tl.load(order + start + places, live, 0)
    rows = (slots % topk * tokens + slots // topk).to(tl.int64)
    lanes = tl.arange(0, COLUMNS)
    channels = tl.minimum(tile_column * WIDTH + lanes // PARTS, OUTPUTS - 1)
    channels = (expert.to(tl.int64) * PARTS + lanes % PARTS) * OUTPUTS + channels
    result = _multiply(q + rows * INPUTS, weight + channels * INPUTS, live, INPUTS, DEPTH, FOLD)
    result = result * tl.load(q_scales + rows)[:, None] * tl.load(weight_scales + channels)[None, :]
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(result, (ROWS, WIDTH, 2)))
        result = _activate(gate, ACTIVATION) * up
    columns = tile_column * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(out + slots.to(tl.int64)[:, None] * OUTPUTS + columns, result, live[:, None] & (columns < OUTPUTS))


@triton.jit
def sparsetile_weighted_sum(
    parts: tl.tensor, ids: tl.tensor, weights: tl.tensor, out: tl.tensor, EXPERTS: tl.constexpr, TOPK: tl.constexpr,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Adds each token's slots in order. Those with invalid ids were never written, and are not read."""
    TILES_N: tl.constexpr = (HIDDEN + WIDTH - 1) // WIDTH
    token = (tl.program_id(0) // TILES_N).to(tl.int64)
    columns = tl.program_id(0) % TILES_N * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for k in tl.range(TOPK, loop_unroll_factor=min(TOPK, 8)):
        slot = token * TOPK + k
        expert = tl.load(ids + slot)
        valid = (expert >= 0) & (expert < EXPERTS)
        part = tl.load(parts + slot * HIDDEN + columns, valid & (columns < HIDDEN), 0.0)
        total += part.to(tl.float32) * tl.load(weights + slot, valid, 0.0).to(tl.float32)
    tl.store(out + token * HIDDEN + columns, total, columns < HIDDEN)
