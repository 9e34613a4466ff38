"""How the Triton kernel divides a call, as a pure function of shape and card."""

import functools
import math
from typing import NamedTuple

import torch

from sparsetile.ops.attention.cache.call import CacheCall
from sparsetile.ops.attention.portable.tiling import Tiling, choose_tiling, family, padded
from sparsetile.runtime.triton_support import card_of

MAX_SPLITS = 256

_SHORT_ROWS = 32
"""Queries that fill no more rows of a tile are short: reading the cache is all that takes time."""

_SHORT_TILING = Tiling(own=16, step=64, warps=4, stages=3)  # For head dims up to 128; wider ones halve the step.
_LONG_STEP = 128  # 5% faster on many short sequences, where shared memory has room and no page ends inside a step
_PROGRAMS_PER_PROCESSOR = 2
_LEAST_KEYS_PER_SPLIT = 256


class Plan(NamedTuple):
    tiling: Tiling
    pack: int  # query heads of one group that share a tile; its rows are `own // pack` tokens of each
    short: bool
    splits: int  # programs that share the keys of one tile of queries


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


@functools.cache
def _tile(
    capability: int,
    dims: tuple[int, int],
    wide: bool,
    tf32: bool,
    paged: bool,
    group: int,
    queries: int,
    blocks: tuple[int, int],
) -> Plan:
    """`queries` is a power of two. Queries that need several tiles pack only as many heads as leave no row idle."""
    tiling = choose_tiling("forward", capability, dims, wide, tf32, False, (0, blocks[1]))
    pack = min(_power_of_two(group), _SHORT_ROWS)
    short = queries * pack <= _SHORT_ROWS
    if not short and queries * pack > tiling.own:
        pack = math.gcd(group, 16)
    if short and not wide:
        step = _LONG_STEP if family(capability) == "hopper" and not paged else _SHORT_TILING.step
        step //= max(padded(max(dims)) // 128, 1)
        tiling = _SHORT_TILING._replace(step=math.gcd(step, blocks[1]))
    tokens = math.gcd(queries if short else min(queries, tiling.own // pack), blocks[0])
    own = max(tokens * pack, 16)
    return Plan(tiling._replace(own=own, warps=tiling.warps if own >= tiling.own else 4), pack, short, 1)


def programs_per_split(call: CacheCall, plan: Plan) -> tuple[int, int]:
    """Of one sequence: the packs of heads, and the tiles of queries."""
    key_heads = call.k_cache.shape[2]
    packs = key_heads * math.ceil(call.q.shape[-2] // key_heads / plan.pack)
    return packs, math.ceil(call.longest_q / (plan.tiling.own // plan.pack))


def make_plan(call: CacheCall) -> Plan:
    """Heads with different block masks read different keys, so they share no tile."""
    q, keep, card = call.q, call.keep, card_of(call.q.device)
    mask_per_head = keep is not None and keep.shape[1] > 1 and keep.stride(1) != 0
    plan = _tile(
        card.sm,
        (q.shape[-1], call.v_cache.shape[-1]),
        q.dtype == torch.float32 or call.precision in ("ieee", "tf32"),
        call.precision == "tf32",
        call.block_table is not None,
        1 if mask_per_head else q.shape[-2] // call.k_cache.shape[2],
        min(_power_of_two(call.longest_q), 128),
        (call.block_q, call.block_k),
    )
    keys = call.capacity
    if call.left >= 0 and call.right >= 0 and call.sinks is None:
        keys = min(keys, call.sink_tokens + call.left + call.right + call.longest_q)
    wanted = card.multiprocessors * _PROGRAMS_PER_PROCESSOR
    programs = call.batch * math.prod(programs_per_split(call, plan))
    splits = max(1, min(wanted // programs, keys // _LEAST_KEYS_PER_SPLIT, MAX_SPLITS))
    tiling = plan.tiling
    if plan.short and call.block_table is not None:
        # Triton gives half of the stages to the page table's loads, so this keeps as many tiles in flight.
        tiling = tiling._replace(stages=2 * tiling.stages - 1)
    return Plan(tiling, plan.pack, plan.short, splits)
