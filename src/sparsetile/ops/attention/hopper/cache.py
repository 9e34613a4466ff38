"""Attention over a KV cache on Hopper: which kernels take a call. docs/design/cache-kernels.md explains them."""

from sparsetile.ops.attention import portable
from sparsetile.ops.attention.arguments import FEW_QUERIES
from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.hopper import cache_step, cache_tiles, plans
from sparsetile.runtime.plan import Plan

_EVEN_UP_TO = 8192
"""In a contiguous cache of this capacity, lengths differ too little for balancing them to pay."""


def _slower(spec: Call) -> str | None:
    """Where the portable back end is faster than tiles are, worded as a feature."""
    if spec.longest_q > FEW_QUERIES:
        return None
    if spec.q.shape[-2] > spec.k.shape[2] and (
        spec.mask.cuts_blocks or spec.lefts is not None or spec.sinks is not None
    ):
        return "one tile for a group's heads under ranges, bits or their own windows"
    if spec.block_table is None and not spec.fp8 and (spec.batch == 1 or spec.longest_k <= _EVEN_UP_TO):
        return f"skipping the plan, which one contiguous sequence or those of up to {_EVEN_UP_TO} tokens do not need"
    return None


def forward(spec: Call) -> Plan | str:
    if feature := plans.unsupported(spec) or (spec.new_k is not None and portable.unsupported(spec)):
        return feature
    if not spec.has_pairs or not spec.longest_k:
        return plans.without_pairs(spec)
    if spec.precision == "int8":
        return portable.forward_gathered(spec, plans.forward)
    if spec.q.numel() // spec.q.shape[-1] + 8 * (spec.batch + 2) * spec.q.shape[-2] >= 2**30:
        return "2**30 or more queries over all heads"
    if cache_step.takes(spec):
        return cache_step.plan(spec)
    if spec.backend != "hopper" and (feature := _slower(spec)) and not portable.unsupported(spec):
        return feature
    return cache_tiles.unsupported(spec) or cache_tiles.plan(spec)
